"""What was done differently for a second text, in words."""

import re

from rapidfuzz.distance import Postfix, Prefix

from cftokens.core.prompt import Prompt
from cftokens.core.settings import Settings
from cftokens.core.trace import ModelInfo, Trace

_VISIBLE = str.maketrans({"\n": "↵", "\r": "␍", "\t": "⇥"})
_WORDS = re.compile(r"\s+|\S+")
_LONGEST = 80


def quoted(text: str) -> str:
    return f"“{text.translate(_VISIBLE)}”"


def changes_of(before: Trace, after: Trace) -> tuple[str, ...]:
    """For any two traces. Their edits are told from what they force."""
    edit = None
    if (before.forced, before.token_ids[: before.forced]) != (after.forced, after.token_ids[: after.forced]):
        edited, other = (after, before) if after.forced else (before, after)
        # The old words end at the step whose noise the edited text goes on with.
        end = other.forced + max(edited.start - other.start, 0)
        pair = other.text[: other.offsets[min(end, len(other.steps))]], edited.text[: edited.offsets[edited.forced]]
        edit = differing_words(*pair if edited is after else pair[::-1]) if pair[0] != pair[1] else None
    return changes_between(before, after.model, after.prompt, after.settings, edit)


def changes_between(
    before: Trace, model: ModelInfo, prompt: Prompt, settings: Settings, edit: tuple[str, str] | None
) -> tuple[str, ...]:
    old, new = {"model": before.model.label, **vars(before.settings)}, {"model": model.label, **vars(settings)}
    for name in ("raw", "chat_options"):
        old[name], new[name] = getattr(before.prompt, name), getattr(prompt, name)
    old["tools"], new["tools"] = (len(one.tools or ()) for one in (before.prompt, prompt))
    found = [_arrow(*edit)] if edit else []
    found += [
        f"{name.replace('_', ' ')} {_value(old[name])} → {_value(new[name])}" for name in old if old[name] != new[name]
    ]
    if old["model"] == new["model"] and before.model != model:
        found.append("the model's weights or device")
    if old["tools"] == new["tools"] and before.prompt.tools != prompt.tools:
        found.append("the tools")
    texts = [
        {"system": one.system or "", "prompt": one.changed(system="").text, "prefill": one.prefill}
        for one in (before.prompt, prompt)
    ]
    found += [
        f"{name} {_arrow(*differing_words(text, texts[1][name]))}"
        for name, text in texts[0].items()
        if text != texts[1][name]
    ]
    return tuple(found or ["the messages"] * (not before.prompt.asks_the_same(prompt)))


def differing_words(a: str, b: str) -> tuple[str, str]:
    """Two texts without the words that both begin and end with."""
    x, y = _WORDS.findall(a), _WORDS.findall(b)
    start = Prefix.similarity(x, y)
    end = Postfix.similarity(x[start:], y[start:])
    return "".join(x[start : len(x) - end]), "".join(y[start : len(y) - end])


def _arrow(old: str, new: str) -> str:
    return " → ".join(quoted(text if len(text) <= _LONGEST else text[:_LONGEST] + "…") for text in (old, new))


def _value(setting: object) -> str:
    if isinstance(setting, tuple):
        return ", ".join(map(quoted, setting)) or "none"
    if isinstance(setting, dict):
        return " ".join(f"{key}={value}" for key, value in setting.items())
    return "none" if setting is None else str(setting)
