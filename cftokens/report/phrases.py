"""The words and figures that describe tokens and traces, at a terminal and on a page."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from cftokens.base.spelling import flag
from cftokens.options.names import SERVER
from cftokens.options.settings import Settings
from cftokens.records.changes import constraint_text, quoted, setting_text
from cftokens.records.trace import NO_ID, Rival, Step, Trace
from cftokens.text import constraints

UNKNOWN = "–"
ENDINGS = {
    "stop": "ended by itself",
    "stop_string": "reached a stop string",
    "length": "reached the length limit",
    "context": "filled the context",
    "interrupted": "was interrupted",
    "filtered": "was filtered by the server",
    "cut_short": "was cut short by the server",
}
STEPS = "A step writes one token, and steps count from 0."
RACE = (
    "Each step picks the token with the highest total: the natural log of its probability, plus its noise."
    " The noise is a random number that the seed fixes."
)

#: Anything smaller is what rounding leaves of a difference between equal numbers.
_ROUNDING_ERROR = 1e-12
_QUOTATION = re.compile(r"(?<=“)(.*?)(?=”(?:[ ,;:.)]|$))", re.DOTALL)
_LIMITS = {
    "length": "the length limit. Raise --max-new-tokens to let the model finish.",
    "context": "the model's context limit. A shorter prompt leaves more room.",
    "filtered": "the server's content filter.",
    "cut_short": "a limit of the server's own. Give the server a longer context.",
}
#: A summary gives these in its own way.
_SUMMARISED = ("seed", "temperature", "coupling", "decoder", *constraints.OPTIONS)


def token(step: Step | Rival) -> str:
    if step.text:
        return quoted(step.text)
    if isinstance(step, Step) and step.partial:
        return "part of a character"
    return "a token with no text"


def split_at_quotations(sentence: str) -> list[str]:
    """Our words and the quoted text in turn, beginning with ours. A page keeps each quotation's direction to itself."""
    return _QUOTATION.split(sentence)


def probability(logprob: float | None) -> str:
    if logprob is None:
        return UNKNOWN
    chance = math.exp(min(logprob, 0))
    return share(max(chance, 1e-9))


def number(value: float, digits: int = 4) -> str:
    """With no exponent, and with more digits where fewer would make a whole number of one that is not."""
    if abs(value) < _ROUNDING_ERROR:
        return "0"
    if abs(value) >= 1000:
        return f"{value:,.1f}".removesuffix(".0").replace("-", "−")
    is_whole = abs(value - round(value)) < 1e-9
    for precision in range(digits, max(digits, 8) + 1):
        text = format(Decimal(f"{value:.{precision}g}"), "f")
        if is_whole or "." in text:
            break
    return text.replace("-", "−")


def difference(value: float) -> str:
    if value >= _ROUNDING_ERROR:
        return "+" + number(value)
    return number(value)


def signed(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:+z.2f}".replace("-", "−")


def total(step: Step | Rival) -> str:
    """What the race is decided by."""
    if step.logprob is None or step.noise is None:
        return UNKNOWN
    return signed(step.logprob + step.noise)


def interval(bounds: tuple[float, float] | None) -> str:
    return " to ".join(number(end, 3) for end in bounds) if bounds else "no interval"


def share(value: float | None) -> str:
    """Only all is 100%, and only none is 0%."""
    if value is None:
        return UNKNOWN
    if value in (0, 1):
        return f"{value:.0%}"
    if value > 0.999:
        return ">99.9%"
    if value < 0.001:
        return "<0.1%"
    return f"{value:.1%}"


def effect_interval(bounds: tuple[float, float] | None) -> str:
    return " to ".join(map(effect, bounds)) if bounds else "no interval"


def effect(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:+.3f}".replace("-", "−") if round(value, 3) else "0"


def count(amount: int, noun: str) -> str:
    return f"1 {noun}" if amount == 1 else f"{amount:,} {noun}s"


def token_details(token: Any, notes: dict[int, str]) -> str:
    """For a laid-out token, which may stand for several steps. `notes` says more of some steps."""
    paragraphs = []
    for at, step in enumerate((*token.begun_by, token.step), token.number):
        lines = details(step, at)
        if at in notes:
            lines.append(notes[at])
        paragraphs.append("\n".join(lines))
    return "\n\n".join(paragraphs)


def details(step: Step, at: int) -> list[str]:
    """How a token came to be, a fact on each line."""
    if step.token_id == NO_ID:
        return ["as the server gave it" if step.logprob is None else f"raw probability {probability(step.logprob)}"]
    lines = [f"Step {at}: {token(step)}", _odds(step)]
    if step.forced:
        lines.append("forced by an edit, not sampled")
    elif step.margin is not None:
        lines.append(f"its total was {step.margin:.2f} above the runner-up's")
    if step.allowed is not None:
        lines.append(f"the constraint allowed {share(step.allowed)} of the probability")
    if step.overruled:
        lines.append(f"without the constraint, {token(step.overruled)} would have won")
    if step.runner_up:
        role = "likeliest other token" if step.forced else "runner-up"
        lines += [f"{role} {token(step.runner_up)}", _odds(step.runner_up)]
    return lines


def how_it_ended(trace: Trace) -> str:
    if trace.observed:
        return "was given, not generated"
    return ENDINGS.get(trace.finish_reason, trace.finish_reason)


def length(trace: Trace) -> str:
    _, tokens = trace.token_counts
    return count(len(trace.text), "character") if trace.text and not tokens else count(tokens, "token")


def ending(trace: Trace) -> str:
    return f"{length(trace)} · {how_it_ended(trace)}"


def written(trace: Trace) -> str:
    """The sentence that leads a single trace."""
    tokens = length(trace)
    if trace.observed:
        return f"This text of {tokens} was given, as something that {trace.model.label} is supposed to have written."
    return f"{trace.model.label} wrote {tokens}, and the text {how_it_ended(trace)}."


def overruling(trace: Trace) -> str | None:
    """Where a constraint made the model write what it would not have. None where the trace cannot tell."""
    is_noted = trace.settings.follows_noise and trace.model.backend != SERVER
    if not trace.settings.constraint or trace.observed or not is_noted:
        return None
    overruled = [(at, step, step.overruled) for at, step in enumerate(trace.steps) if step.overruled]
    if not overruled:
        return "The constraint never overruled the model."
    at, step, wanted = overruled[0]
    written = token(step) if step.text or step.partial else "the end of the text"
    place = f"step {at} only" if len(overruled) == 1 else f"{len(overruled):,} steps. The first was step {at}"
    return (
        f"The constraint overruled the model at {place},"
        f" where {token(wanted)} would have won, and {written} took its place."
        f" The tokens that the constraint allowed there had {share(step.allowed)} of the model's probability."
    )


def cut_off_notices(traces: Sequence[Trace]) -> list[str]:
    """For texts that stopped at a limit, and not because the model had finished."""
    notices = []
    for reason, notice in _LIMITS.items():
        cut_off = sum(trace.finish_reason == reason and not trace.observed for trace in traces)
        if cut_off:
            notices.append(f"{_some_texts(cut_off, len(traces))} cut off at {notice}")
    unfit = [trace.settings.constraint for trace in traces if trace.stats.get("incomplete")]
    if unfit and unfit[0]:
        subject = _some_texts(len(unfit), len(traces))
        wanted = "a whole tool call" if unfit[0].option == "grammar" else flag(unfit[0].option)
        notices.append(f"{subject} cut off too early to fit {wanted}. Such a reply is not valid.")
    return notices


def _some_texts(some: int, total: int) -> str:
    if total == 1:
        return "The text was"
    return f"{some:,} of {total:,} texts {'was' if some == 1 else 'were'}"


def summary(trace: Trace) -> str:
    return " · ".join([f"seed {trace.seed}", *settings_of(trace)])


def settings_of(trace: Trace) -> list[str]:
    """The temperature, and then every setting that does not have its default."""
    settings, defaults = trace.settings, vars(Settings())
    parts = [f"temperature {settings.temperature:g}"]
    if settings.coupling != defaults["coupling"]:
        parts.append(f"{settings.coupling} coupling")
    if settings.decoder != "plain":
        parts.append(f"{settings.decoder} decoder")
    for name, value in vars(settings).items():
        if name not in _SUMMARISED and value != defaults[name]:
            parts.append(f"{name.replace('_', ' ')} {setting_text(value)}")
    if settings.constraint:
        parts.append(f"constraint: {constraint_text(settings)}")
    if trace.prompt.raw:
        parts.append("no chat template")
    return parts


def _odds(step: Step | Rival) -> str:
    return f"probability {probability(step.logprob)}, noise {signed(step.noise)}, total {total(step)}"
