"""The mean of values[prompts, samples], and its two confidence intervals.

One interval is for prompts like these, and the other for exactly these prompts. Each is a t interval with a guard on
top. The guard is there because a few prompts, or a few rare texts, can break entirely while all the others stay as they
were. A small study often draws none of them, and then its own spread looks far too small. Among n draws, something that
has the chance c is missed with probability exp(-c n) at most. That is alpha / 2 when c is ln(2 / alpha) / n, so the
guard allows for so large a share of values that are wrong by the whole range of the scores.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

Interval = tuple[float, float]
#: A number. Values with leading axes stand for many studies at once, and then it is an array with those axes.
Figure = Any

#: How often an interval may miss the truth.
ALPHA = 0.05
UNLIMITED = (-math.inf, math.inf)


@dataclass(frozen=True)
class Estimate:
    """A mean, and all that is needed to give its interval at any level."""

    mean: Figure
    prompts: int
    samples: int
    #: The variance among the prompts' means.
    between: Figure
    #: The variance among the samples of one prompt, averaged over prompts.
    within: Figure
    #: How far from the others a value could lie that the study did not draw.
    span: Figure
    #: What the mean cannot lie outside of.
    limits: Interval = UNLIMITED
    #: Whether a prompt's samples are copies of each other, as they are under greedy decoding.
    has_copies: bool = False
    #: Whether the mean is known without looking at any sample.
    is_exact: bool = False

    @classmethod
    def of(cls, values: np.ndarray, span: Figure, limits: Interval = UNLIMITED, has_copies: bool = False) -> Self:
        if has_copies:
            values = values.mean(axis=-1, keepdims=True)
        prompts, samples = values.shape[-2:]
        between = variance(values.mean(axis=-1)) if prompts > 1 else math.nan
        within = variance(values).mean(axis=-1) if samples > 1 else math.nan
        # Where one of the two cannot be measured, all of the spread is put down to sampling.
        if samples == 1:
            within = between
        elif prompts == 1:
            between = within / samples
        return cls(values.mean(axis=(-2, -1)), prompts, samples, between, within, span, limits, has_copies)

    def margin(self, alpha: float = ALPHA, fixed: bool = False) -> Figure:
        """Half the width of the interval, or NaN. `fixed` asks about exactly these prompts."""
        if fixed:
            draws = self.prompts * self.samples
            error = np.sqrt(self.within / draws)
        else:
            draws = self.prompts
            error = np.sqrt(self.between / draws)
        guard = math.log(2 / alpha) * self.span / draws
        return np.hypot(t_quantile(self._degrees_of_freedom(fixed), alpha) * error, guard)

    def interval(self, alpha: float = ALPHA, fixed: bool = False) -> Interval | None:
        """It is None for a single value, and for scores that never varied and have no known range."""
        mean = float(self.mean)
        if self.is_exact:
            return mean, mean
        margin = float(self.margin(alpha, fixed))
        if math.isnan(margin) or margin == 0:
            return None
        low, high = np.clip([mean - margin, mean + margin], *self.limits).tolist()
        return low, high

    def resized(self, prompts: int, samples: int) -> Self:
        """What to expect of a study of another size. More samples do not shrink the true spread between prompts."""
        if self.has_copies or samples == self.samples:
            return replace(self, prompts=prompts)
        lasting = max(self.between - self.within / self.samples, 0)
        return replace(self, prompts=prompts, samples=samples, between=lasting + self.within / samples)

    def _degrees_of_freedom(self, fixed: bool) -> int:
        if self.samples > 1 and (fixed or self.prompts == 1):
            return self.prompts * (self.samples - 1)
        return self.prompts - 1


class Scale:
    """The range of a study's scores. If all of them lie between 0 and 1, that is taken to be the scorer's range."""

    def __init__(self, scores: np.ndarray) -> None:
        """`scores` has a row for each arm."""
        self._lowest = np.array([own.min() for own in scores])
        self._highest = np.array([own.max() for own in scores])
        self._is_signed = bool(self._lowest.min() < 0)
        self.is_bounded = not self._is_signed and bool(self._highest.max() <= 1)

    def mean(self, values: np.ndarray, arm: int) -> Estimate:
        if self.is_bounded:
            return Estimate.of(values, 1, (0, 1))
        limits = UNLIMITED if self._is_signed else (0, math.inf)
        return Estimate.of(values, self._observed_range([arm]), limits)

    def difference(self, values: np.ndarray, arms: tuple[int, int], has_copies: bool = False) -> Estimate:
        if self.is_bounded:
            return Estimate.of(values, 1, (-1, 1), has_copies)
        return Estimate.of(values, self._observed_range(list(arms)), UNLIMITED, has_copies)

    def _observed_range(self, arms: list[int]) -> float:
        return float(self._highest[arms].max() - self._lowest[arms].min())


def excludes_zero(interval: Interval | None) -> bool:
    return interval is not None and (interval[0] > 0 or interval[1] < 0)


def variance(values: np.ndarray) -> np.ndarray:
    """Along the last axis. The shift makes it exactly zero for equal values, which rounding would not."""
    return (values - values[..., :1]).var(axis=-1, ddof=1)


def t_quantile(degrees_of_freedom: int, alpha: float = ALPHA) -> float:
    """NaN without a degree of freedom."""
    from scipy.special import stdtrit  # slow to import, and few commands need it

    return float(stdtrit(degrees_of_freedom, 1 - alpha / 2))
