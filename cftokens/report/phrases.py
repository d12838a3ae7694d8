"""The words and figures that describe tokens and traces on a page."""

import math
from typing import Any

from cftokens.core.changes import quoted
from cftokens.core.comparison import Comparison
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


def token(step: Step | Rival) -> str:
    if step.text:
        return quoted(step.text)
    return "part of a character" if isinstance(step, Step) and step.partial else "a token with no text"


def probability(logprob: float | None) -> str:
    if logprob is None:
        return UNKNOWN
    chance = math.exp(min(logprob, 0))
    return share(max(chance, 1e-9))


def number(value: float, digits: int = 4) -> str:
    """With more digits where fewer would make a whole number of one that is not."""
    if abs(value) >= 1000:
        return f"{value:,.1f}".removesuffix(".0").replace("-", "−")
    forms = (f"{value:z.{count}g}" for count in range(digits, 8))
    is_whole = abs(value - round(value)) < 1e-9
    return next((form for form in forms if is_whole or not form.lstrip("-").isdecimal()), f"{value:.8g}").replace(
        "-", "−"
    )


def difference(value: float) -> str:
    return "+" * (value > 0) + number(value)


def signed(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:+z.2f}".replace("-", "−")


def score(step: Step | Rival) -> str:
    """What the race is decided by."""
    return UNKNOWN if step.logprob is None or step.noise is None else signed(step.logprob + step.noise)


def interval(bounds: tuple[float, float] | None) -> str:
    return " to ".join(number(end, 3) for end in bounds) if bounds else "no interval"


def share(value: float | None) -> str:
    """Only all is 100%, and only none is 0%."""
    if value is None:
        return UNKNOWN
    return (
        f"{value:.0%}"
        if value in (0, 1)
        else ">99.9%"
        if value > 0.999
        else "<0.1%"
        if value < 0.001
        else f"{value:.1%}"
    )


def explained(explanation: Explanation) -> str:
    tried = sum(step.effect is not None for step in explanation.steps)
    found = "" if not tried or any(step.effect for step in explanation.steps) else " None of them changed the score."
    return (
        f"The text scores {explanation.score:g}, and {tried:,} of {count(len(explanation.steps), 'step')} were tried,"
        f" with {count(explanation.tokens, 'generated token')}.{found}"
    )


def effect_interval(bounds: tuple[float, float] | None) -> str:
    return " to ".join(map(effect, bounds)) if bounds else "no interval"


def effect(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:+z.3f}".replace("-", "−")


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def token_details(token: Any, notes: dict[int, str]) -> str:
    """For a laid-out token, which may stand for several steps. `notes` says more of some steps."""
    steps = enumerate((*token.begun_by, token.step), token.number)
    return "\n\n".join(details(step) + (f"\n{notes[at]}" if at in notes else "") for at, step in steps)


def effects(explanation: Explanation) -> dict[int, str]:
    def tried(step: Any) -> str:
        return f"necessity {share(step.necessity)}, effect {effect(step.effect)}, rival {quoted(step.rival)}"

    return {
        s.step: f"doubt {share(s.doubt)}, {'not tried' if s.effect is None else tried(s)}" for s in explanation.steps
    }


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


def ending(trace: Trace) -> str:
    return f"{count(len(trace.steps), 'token')} · {ENDINGS.get(trace.finish_reason, trace.finish_reason)}"


def summary(trace: Trace) -> str:
    settings = trace.settings
    parts = [f"seed {trace.seed}", f"temperature {settings.temperature:g}", f"{settings.coupling} coupling"]
    if settings.decoder != "plain":
        parts.append(f"{settings.decoder} decoder")
    if trace.observed:
        parts.append("observed text")
    return " · ".join(parts)


def noise(comparison: Comparison) -> str:
    """Whether a difference between two texts can be put down to what was changed."""
    a, b = comparison.factual, comparison.counterfactual
    if not (a.settings.temperature and b.settings.temperature):
        return "No noise in common"
    if _source(a) != _source(b):
        return "Different noise"
    if not (a.settings.follows_noise and b.settings.follows_noise):
        return "Same seed"
    return "Same seed, with steps out of line" if out_of_line(comparison) else "Same noise"


def out_of_line(comparison: Comparison) -> bool:
    """Whether the texts part in races with different noise, since their tokenizers took different steps there."""
    traces, sides = (comparison.factual, comparison.counterfactual), comparison.rivals
    if not sides or not all(side.own for side in sides):
        return False
    (*before_a, x), (*before_b, y) = (trace.steps[: side.step + 1] for trace, side in zip(traces, sides, strict=True))
    if x.forced or y.forced:
        return False
    sampled = [[step.text for step in steps if not step.forced] for steps in (before_a, before_b)]
    return sampled[0] != sampled[1] if traces[0].settings.coupling == "clock" else x.index != y.index


def _source(trace: Trace) -> tuple:
    """What a trace's noise comes from."""
    root = trace
    while root.origin and not root.observed:
        root = root.origin
    observation = root.observed and (root.model.name, root.prompt_token_ids, root.token_ids, root.settings.temperature)
    return (
        trace.seed,
        trace.settings.coupling,
        observation,
        trace.joint_vocabulary and (trace.joint_vocabulary, trace.model.device),
    )


def _odds(step: Step | Rival) -> str:
    return f"probability {probability(step.logprob)}, noise {signed(step.noise)}"
