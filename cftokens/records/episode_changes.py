"""What was done differently for a second episode, in words."""

import shlex
from typing import Any

from cftokens.records.changes import arrow, change_in_words, setting_text
from cftokens.records.episode import Episode

_MOST_FILES = 5


def episode_changes(before: Episode, after: Episode) -> tuple[str, ...]:
    changes = []
    if before.model.label != after.model.label:
        changes.append(f"model {before.model.label} → {after.model.label}")
    elif before.model != after.model or before.model.has_other_content(after.model):
        changes.append("the model's weights or device")

    old, new = _settings(before), _settings(after)
    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            changes.append(f"{name.replace('_', ' ')} {_setting_change(old.get(name), new.get(name))}")
    if before.overrides.system != after.overrides.system:
        changes.append(f"system {_system_change(before.overrides.system, after.overrides.system)}")
    for words in after.overrides.replacements[len(before.overrides.replacements) :]:
        changes.append(f"the model's input {arrow(*words)}")

    if before.prompt != after.prompt:
        changes.append(f"prompt {change_in_words(before.prompt, after.prompt)}")
    if before.program.command != after.program.command:
        changes.append(f"program {arrow(shlex.join(before.program.command), shlex.join(after.program.command))}")
    else:
        changed = before.program.changed_files(after.program)
        changes += [f"the file {name}" for name in changed[:_MOST_FILES]]
        if len(changed) > _MOST_FILES:
            changes.append(f"{len(changed) - _MOST_FILES:,} more files")
    return tuple(changes)


def _settings(episode: Episode) -> dict[str, Any]:
    overrides = episode.overrides
    return {"seed": overrides.seed, **overrides.settings, "chat_options": overrides.chat_options}


def _setting_change(old: Any, new: Any) -> str:
    """None stands for the program's own choice."""
    if old is None:
        return f"set to {_setting_text(new)}"
    if new is None:
        return f"left to the program, instead of {_setting_text(old)}"
    return f"{_setting_text(old)} → {_setting_text(new)}"


def _setting_text(value: Any) -> str:
    return setting_text(tuple(value) if isinstance(value, list) else value)


def _system_change(old: str | None, new: str | None) -> str:
    if old is not None and new is not None:
        return change_in_words(old, new)
    return _setting_change(*(None if text is None else (text,) for text in (old, new)))
