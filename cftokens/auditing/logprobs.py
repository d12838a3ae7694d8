"""The evidence against a model, from the logprobs that came with the texts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cftokens.auditing import greedy
from cftokens.auditing.readings import Reading
from cftokens.auditing.texts import GivenTokens

#: In nats. Servers write minus infinity as -9999, which must not swamp a mean.
_FAR = 30
#: The share of logprobs that may be off by more than rounding all the same, as in a mixture of experts.
_USUAL_STRAYS = 0.05


@dataclass(frozen=True)
class LogprobFit:
    taken_as: str
    #: The mean absolute error, and Schulman's k3 from the given probabilities to the model's.
    error: float
    kl: float
    #: How many are off by more than rounding, and the chance of so many.
    strays: int
    p_value: float


def logprob_fit(texts: Sequence[GivenTokens], readings: Sequence[Reading]) -> LogprobFit | None:
    """The logprobs are taken as raw or as after the temperature, whichever fits better."""
    pairs = [(text, reading) for text, reading in zip(texts, readings, strict=True) if text.logprobs]
    given = np.array([logprob for text, _ in pairs for logprob in text.logprobs or ()])
    if not given.any():  # some servers give a 0 for every greedy token
        return None
    raw = np.concatenate([reading.raw for _, reading in pairs])
    sampled = np.concatenate([reading.sampled for _, reading in pairs])
    # A token at the edge of a filter has no probability after it, and then its raw one stands in.
    sampled = np.where(sampled > -math.inf, sampled, raw)
    temperature = min(text.settings.temperature or 1 for text, _ in pairs)
    as_raw = _fit("raw", raw - given, greedy.ROUNDING)
    as_sampled = _fit("after_temperature", sampled - given, greedy.ROUNDING / temperature)
    fit = min(as_raw, as_sampled, key=lambda fit: fit.error)
    # Our logits come after any penalty or constraint, and a server's may come before. Then a gap proves nothing.
    if any(text.settings.has_penalty or text.settings.constraint for text, _ in pairs):
        return replace(fit, p_value=1)
    return fit


def _fit(taken_as: str, gaps: np.ndarray, rounding: float) -> LogprobFit:
    gaps = gaps.clip(-_FAR, _FAR)
    strays = int((np.abs(gaps) > rounding).sum())
    p_value = greedy.p_value(strays, len(gaps), _USUAL_STRAYS)
    return LogprobFit(taken_as, float(np.abs(gaps).mean()), float((np.expm1(gaps) - gaps).mean()), strays, p_value)
