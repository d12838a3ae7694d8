"""What was done differently for a second text, in words."""

import re

from rapidfuzz.distance import Postfix, Prefix

from cftokens.options.settings import Settings
from cftokens.records.trace import ModelInfo, Trace
from cftokens.text import constraints
from cftokens.text.prompt import Prompt

_VISIBLE = str.maketrans({"\n": "↵", "\r": "␍", "\t": "⇥"})
_WORDS = re.compile(r"\s+|\S+")
_ARROW = re.compile(r"“(.*)” → “(.*)”")
_LONGEST = 80
_MOST_CHOICES = 5


def quoted(text: str) -> str:
    return f"“{text.translate(_VISIBLE)}”"


def changes_of(before: Trace, after: Trace) -> tuple[str, ...]:
    """For any two traces."""
    edit = None
    if not have_same_edit(before, after):
        edit = _fitting_edit(before, after) or _inferred_edit(before, after)
    return changes_between(before, after.model, after.prompt, after.settings, edit)


def have_same_edit(a: Trace, b: Trace) -> bool:
    """Whether two texts were forced to begin alike, and go on from there with the same step's noise."""
    return (_forced_text(a), a.start) == (_forced_text(b), b.start)


def recorded_edit(trace: Trace) -> str | None:
    """The edit that made a counterfactual, in words, if it was made by one."""
    if trace.changes and _ARROW.fullmatch(trace.changes[0]):
        return trace.changes[0]
    return None


def _forced_text(trace: Trace) -> str:
    return "".join(step.text for step in trace.steps if step.forced)


def _fitting_edit(before: Trace, after: Trace) -> tuple[str, str] | None:
    """The old and new words that `after` records, if they fit. It may have been made from another text."""
    found = _ARROW.fullmatch(recorded_edit(after) or "")
    if not found:
        return None
    old, new = (words[:_LONGEST] for words in found.groups())
    a, b = before.text.translate(_VISIBLE), after.text.translate(_VISIBLE)
    if any(a.startswith(old, at) and b.startswith(new, at) for at in range(Prefix.similarity(a, b) + 1)):
        return found[1], found[2]
    return None


def _inferred_edit(before: Trace, after: Trace) -> tuple[str, str] | None:
    """The old and new words, told from what the two texts force."""
    if after.forced or after.start:
        old, new = _text_before_noise(before, after.start), _forced_text(after)
    else:
        old, new = _forced_text(before), _text_before_noise(after, before.start)
    return differing_words(old, new) if old != new else None


def _text_before_noise(trace: Trace, index: int) -> str:
    """An edited text goes on with the noise that followed the old words. This is where those words ended."""
    return "".join(step.text for step in trace.steps if step.index < index)


def changes_between(
    before: Trace, model: ModelInfo, prompt: Prompt, settings: Settings, edit: tuple[str, str] | None
) -> tuple[str, ...]:
    old: dict[str, object] = {"model": before.model.label}
    new: dict[str, object] = {"model": model.label}
    for name in Settings.declared():
        if name not in constraints.OPTIONS:
            old[name], new[name] = getattr(before.settings, name), getattr(settings, name)
    for name in ("raw", "chat_options"):
        old[name], new[name] = getattr(before.prompt, name), getattr(prompt, name)
    old["tools"], new["tools"] = (len(one.tools or ()) for one in (before.prompt, prompt))
    found = [arrow(*edit)] if edit else []
    for name in old:
        if old[name] != new[name]:
            found.append(f"{name.replace('_', ' ')} {setting_text(old[name])} → {setting_text(new[name])}")
    if before.settings.constraint != settings.constraint:
        was, now = constraint_text(before.settings), constraint_text(settings)
        found.append("the constraint" if was == now else f"constraint {was} → {now}")
    if old["model"] == new["model"] and (before.model != model or before.model.has_other_content(model)):
        is_other_file = before.model.steering != model.steering
        found.append("the steering vectors" if is_other_file else "the model's weights or device")
    if old["tools"] == new["tools"] and before.prompt.tools != prompt.tools:
        found.append("the tools")
    texts = [
        {"system": one.system or "", "prompt": one.changed(system="").text, "prefill": one.prefill}
        for one in (before.prompt, prompt)
    ]
    found += [
        f"{name} {change_in_words(text, texts[1][name])}" for name, text in texts[0].items() if text != texts[1][name]
    ]
    if not found and not before.prompt.asks_the_same(prompt):
        found.append("the messages")
    return tuple(found)


def differing_words(a: str, b: str) -> tuple[str, str]:
    """Two texts without the words that both begin and end with."""
    x, y = _WORDS.findall(a), _WORDS.findall(b)
    start = Prefix.similarity(x, y)
    end = Postfix.similarity(x[start:], y[start:])
    return "".join(x[start : len(x) - end]), "".join(y[start : len(y) - end])


def change_in_words(old: str, new: str) -> str:
    return arrow(*differing_words(old, new))


def arrow(old: str, new: str) -> str:
    return f"{_short(old)} → {_short(new)}"


def _short(text: str) -> str:
    return quoted(text if len(text) <= _LONGEST else text[:_LONGEST] + "…")


def constraint_text(settings: Settings) -> str:
    """In a few words. A page shows the whole of it elsewhere."""
    if settings.schema:
        return "a JSON schema"
    if settings.pattern:
        return f"the pattern {_short(settings.pattern)}"
    if len(settings.one_of) > _MOST_CHOICES:
        return f"one of {len(settings.one_of):,} texts"
    if settings.one_of:
        return "one of " + ", ".join(map(_short, settings.one_of))
    return "a tool call" if settings.grammar else "none"


def setting_text(setting: object) -> str:
    if isinstance(setting, tuple):
        return ", ".join(map(quoted, setting)) or "none"
    if isinstance(setting, dict):
        return " ".join(f"{key}={value}" for key, value in setting.items())
    return "none" if setting is None else str(setting)
