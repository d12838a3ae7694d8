"""The mean of values[prompts, samples], and its two confidence intervals.

One interval is for prompts like these, and the other for exactly these prompts. Each is a t interval with a guard on
top. The guard is there because a few prompts, or a few rare texts, can break entirely while all the others stay as they
were. A small study often draws none of them, and then its own spread looks far too small. Among n draws, something that
has the chance c is missed with probability exp(-c n) at most. That is alpha / 2 when c is ln(2 / alpha) / n, so the
guard allows for so large a share of values that are wrong by the whole range of the scores.

Where prompts come in clusters, the draws are the clusters, and those that were missed are taken to be the largest.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from cftokens.evaluation.clusters import Clusters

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
    #: None if each prompt is a draw of its own.
    clusters: Clusters | None = None

    @classmethod
    def of(
        cls,
        values: np.ndarray,
        span: Figure,
        limits: Interval = UNLIMITED,
        has_copies: bool = False,
        clusters: Clusters | None = None,
    ) -> Self:
        if has_copies:
            values = values.mean(axis=-1, keepdims=True)
        if clusters and clusters.sizes[0] == 1:
            clusters = None
        prompts, samples = values.shape[-2:]
        between = variance(values.mean(axis=-1)) if prompts > 1 else math.nan
        within = variance(values).mean(axis=-1) if samples > 1 else math.nan
        # Where one of the two cannot be measured, all of the spread is put down to sampling.
        if samples == 1:
            within = between
        elif prompts == 1:
            between = within / samples
        if clusters and clusters.count > 1:
            between = prompts * clusters.variance_of_mean(values.mean(axis=-1))
        mean = values.mean(axis=(-2, -1))
        return cls(mean, prompts, samples, between, within, span, limits, has_copies, clusters=clusters)

    def margin(self, alpha: float = ALPHA, fixed: bool = False) -> Figure:
        """Half the width of the interval, or NaN. `fixed` asks about exactly these prompts."""
        error = np.sqrt(self.within / self.samples if fixed else self.between) / math.sqrt(self.prompts)
        guard = self.span * self._share_missed(alpha, fixed)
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

    def exactly_zero(self) -> Self:
        return replace(self, mean=0.0, is_exact=True)

    def _share_missed(self, alpha: float, fixed: bool) -> float:
        """How large a share of the values may be unlike any that were drawn."""
        misses = math.log(2 / alpha)
        if fixed:
            return misses / (self.prompts * self.samples)
        if self.clusters is None:
            return misses / self.prompts
        return self.clusters.share_of_largest(misses / self._at_this_size(self.clusters.count))

    def _degrees_of_freedom(self, fixed: bool) -> float:
        if self.samples > 1 and (fixed or self.prompts == 1):
            return self.prompts * (self.samples - 1)
        if self.clusters and not fixed:
            return max(self._at_this_size(self.clusters.effective_count) - 1, 1)
        return self.prompts - 1

    def _at_this_size(self, clusters: float) -> float:
        """A study that is resized has more clusters of the same sizes."""
        assert self.clusters
        return clusters * self.prompts / len(self.clusters.labels)


class Scale:
    """The range of a study's scores. If none is given and all of them lie between 0 and 1, it is taken to be that."""

    def __init__(self, scores: np.ndarray, given: Interval | None = None) -> None:
        """`scores` has a row for each arm, with NaN where a text has no score."""
        seen = scores[~np.isnan(scores)]
        #: None if it is not known.
        self.range = given or ((0, 1) if seen.min(initial=0) >= 0 and seen.max(initial=0) <= 1 else None)
        #: What a text without a score gets.
        self.lowest = self.range[0] if self.range else float(seen.min(initial=0))
        self._scores = self.filled(scores)

    def filled(self, scores: np.ndarray) -> np.ndarray:
        return np.nan_to_num(scores, nan=self.lowest)

    def span(self, *arms: int) -> float:
        """The width of the range, or else of what these arms were seen to score."""
        return self.range[1] - self.range[0] if self.range else float(np.ptp(self._scores[list(arms)]))

    def mean(self, values: np.ndarray, arm: int, clusters: Clusters | None = None) -> Estimate:
        limits = self.range or (UNLIMITED if self.lowest < 0 else (0, math.inf))
        return Estimate.of(values, self.span(arm), limits, clusters=clusters)

    def difference(
        self, values: np.ndarray, arms: tuple[int, int], has_copies: bool = False, clusters: Clusters | None = None
    ) -> Estimate:
        span = self.span(*arms)
        return Estimate.of(values, span, (-span, span) if self.range else UNLIMITED, has_copies, clusters)


def excludes_zero(interval: Interval | None) -> bool:
    return interval is not None and (interval[0] > 0 or interval[1] < 0)


def variance(values: np.ndarray) -> np.ndarray:
    """Along the last axis. The shift makes it exactly zero for equal values, which rounding would not."""
    return (values - values[..., :1]).var(axis=-1, ddof=1)


def t_quantile(degrees_of_freedom: float, alpha: float = ALPHA) -> float:
    """NaN without a degree of freedom."""
    from scipy.special import stdtrit  # slow to import, and few commands need it

    return float(stdtrit(degrees_of_freedom, 1 - alpha / 2))
