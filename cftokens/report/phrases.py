"""The words and figures that describe tokens and traces on a page."""

import math
from typing import Any

from cftokens.core.explanation import Explanation
from cftokens.core.trace import Rival, Step, Trace

UNKNOWN = "–"
ENDINGS = {
    "stop": "ended by itself",
    "stop_string": "reached a stop string",
    "length": "reached the length limit",
    "context": "filled the context",
    "interrupted": "interrupted",
}
_VISIBLE = str.maketrans({"\n": "↵", "\r": "␍", "\t": "⇥"})


def quoted(text: str) -> str:
    return f"“{text.translate(_VISIBLE)}”"


def token(step: Step | Rival) -> str:
    if step.text:
        return quoted(step.text)
    return "part of a character" if isinstance(step, Step) and step.partial else "a token with no text"


def probability(logprob: float | None) -> str:
    if logprob is None:
        return UNKNOWN
    chance = math.exp(min(logprob, 0))
    return f"{chance:.1%}" if chance >= 0.001 else "<0.1%"


def signed(value: float | None, form: str = ".2f") -> str:
    return UNKNOWN if value is None else f"{value:+z{form}}".replace("-", "−")


def score(step: Step | Rival) -> str:
    """What the race is decided by."""
    return UNKNOWN if step.logprob is None or step.noise is None else signed(step.logprob + step.noise)


def interval(bounds: tuple[float, float] | None, form: str = ".4g") -> str:
    return " to ".join(f"{end:{form}}".replace("-", "−") for end in bounds) if bounds else UNKNOWN


def share(value: float | None) -> str:
    """Only all is 100%, and only none is 0%."""
    if value is None:
        return UNKNOWN
    return f"{value:.0%}" if value in (0, 1) or 0.005 < value < 0.995 else f"{min(max(value, 0.001), 0.999):.1%}"


def method(pair: Any) -> str:
    """How a pair's leading figure was found, and what else those passes gave."""
    if not pair.cross:
        return f"That is the paired difference. There is no cross-scored one: {pair.cross_reason.rstrip('.')}."
    kl = "" if pair.kl is None else f"KL is {pair.kl:.3g} a token ({interval(pair.kl_ci, '.3g')}). "
    paired = f"{signed(pair.difference, '.4g')} ({interval(pair.ci, '.3g')})"
    return f"That is cross-scored; paired, it is {paired}. {kl}The pick flips at {pair.flip_rate:.1%} of positions."


def explained(explanation: Explanation) -> str:
    tried = sum(step.effect is not None for step in explanation.steps)
    found = "" if not tried or any(step.effect for step in explanation.steps) else " None of them changed the score."
    return (
        f"The text scores {explanation.score:g}. {tried:,} of {count(len(explanation.steps), 'step')} were tried,"
        f" with {count(explanation.tokens, 'generated token')}.{found}"
    )


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def details(step: Step) -> str:
    """How a token came to be, a fact on each line."""
    lines = [token(step), _odds(step)]
    if step.forced:
        lines.append("forced, not sampled")
    elif step.margin is not None:
        lines.append(f"won by {step.margin:.2f}")
    if rival := step.runner_up:
        lines += [f"{'likeliest other' if step.forced else 'runner-up'} {token(rival)}", _odds(rival)]
    return "\n".join(lines)


def summary(trace: Trace) -> str:
    settings = trace.settings
    parts = [f"seed {trace.seed}", f"temperature {settings.temperature:g}", f"{settings.coupling} coupling"]
    if settings.decoder != "plain":
        parts.append(f"{settings.decoder} decoder")
    if trace.observed:
        parts.append("observed text")
    return " · ".join(parts)


def changes(before: Trace, after: Trace) -> list[str]:
    """What was done differently the second time."""
    old, new = ({"model": trace.model.label, **vars(trace.settings)} for trace in (before, after))
    found = [
        f"{name.replace('_', ' ')} {_value(old[name])} → {_value(new[name])}" for name in old if old[name] != new[name]
    ]
    if old["model"] == new["model"] and before.model != after.model:
        found.append("the model's weights or device")
    if not before.prompt.asks_the_same(after.prompt):
        found.append("the prompt")
    if _forced_text(before) != _forced_text(after):
        found.append("the forced text")
    return found


def noise(before: Trace, after: Trace) -> str:
    """Whether a difference between two texts can be put down to what was changed."""
    if (before.seed, before.settings.coupling) != (after.seed, after.settings.coupling):
        return "Different noise"
    return "Same noise" if before.settings.follows_noise and after.settings.follows_noise else "Same seed"


def _odds(step: Step | Rival) -> str:
    return f"probability {probability(step.logprob)}, noise {signed(step.noise)}"


def _value(setting: object) -> str:
    if isinstance(setting, tuple):
        return ", ".join(map(quoted, setting)) or "none"
    return "none" if setting is None else str(setting)


def _forced_text(trace: Trace) -> str:
    return trace.text[: trace.offsets[trace.forced]]
