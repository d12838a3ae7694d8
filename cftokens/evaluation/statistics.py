"""Statistics of scores[prompts, samples], where sample k of two models shares its noise."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

Interval = tuple[float, float]

CONFIDENCE = 0.95
# Var(b - a) is at most 2 (Var a + Var b), which perfectly opposed scores reach.
LARGEST_RATIO = 2.0


def mean_interval(
    scores: ArrayLike, unseen: float | None = None, limits: Interval | None = None, always_widen: bool = False
) -> tuple[float, Interval | None]:
    """The mean and its t interval. Samples of one prompt are alike, so each prompt counts as one unit.

    Values that all agree do not show that none would differ. So where one could lie `unseen` away, the interval
    leaves room for three such (the rule of three): at the least, or on top of its own with `always_widen`.
    """
    table = np.asarray(scores, dtype=float)
    units = table.mean(axis=1) if len(table) > 1 else table[0]
    mean = float(units.mean())
    if len(units) < 2:
        return mean, None
    margin = _t_quantile(len(units)) * math.sqrt(_variance(units) / len(units))
    if unseen is not None:
        margin = (math.hypot if always_widen else max)(margin, 3 * unseen / table.size)
        if not margin:
            return mean, None
    low, high = limits or (-math.inf, math.inf)
    return mean, (min(max(mean - margin, low), high), max(min(mean + margin, high), low))


def difference_interval(a: np.ndarray, b: np.ndarray, span: float | None) -> tuple[float, Interval | None]:
    """Of b - a. `span` is the width of the scores' range, if they have one."""
    return mean_interval(b - a, spread(a, b, span), (-span, span) if span else None)


def limits_of(scores: np.ndarray) -> Interval | None:
    """The range that scores appear to have: 0 to 1, or anything that is not negative."""
    return None if scores.min() < 0 else (0, 1) if scores.max() <= 1 else (0, math.inf)


def spread(a: np.ndarray, b: np.ndarray, span: float | None) -> float:
    """How far apart two scores can be, as far as is known."""
    return span or float(np.ptp([a, b]))


def variance_ratio(
    a: ArrayLike, b: ArrayLike, estimates: np.ndarray | None = None
) -> tuple[float | None, Interval | None]:
    """Within-prompt variance of the coupled difference, or of other `estimates`, over that of the independent one.

    The interval is a jackknife over prompts (over samples, given a single prompt), on the log scale.
    """
    a, b = np.asarray(a, dtype=float), np.asarray(b, dtype=float)
    if a.shape[1] < 2:
        return None, None
    coupled, independent = _within_prompt_variances(a, b)
    coupled = coupled if estimates is None else _variance(estimates)
    if not independent.any():
        return None, None
    ratio = float(coupled.sum() / independent.sum())
    if len(a) == 1:
        return ratio, _interval_over_samples(ratio, a[0], b[0]) if estimates is None else None
    varying = independent > 0  # the other prompts say nothing about the ratio
    return ratio, _jackknife(ratio, _sums_without_each(coupled[varying]), _sums_without_each(independent[varying]))


def ranks(means: Sequence[float], differs: ArrayLike) -> list[int]:
    """One plus the number of models that are clearly better, so that models not told apart can share a rank.

    `differs[i][j]` says whether the interval for the difference of models i and j excludes zero.
    """
    values, clear = np.asarray(means), np.asarray(differs, dtype=bool)
    beaten_by = (values[None, :] > values[:, None]) & (clear | clear.T)
    return [1 + int(count) for count in beaten_by.sum(axis=1)]


def error_curve(a: ArrayLike, b: ArrayLike) -> list[tuple[int, float, float]]:
    """(samples per prompt, coupled error, independent error) of the mean difference on these prompts."""
    a, b = np.asarray(a, dtype=float), np.asarray(b, dtype=float)
    prompts, samples = a.shape
    if samples < 2:
        return []
    coupled, independent = (variances.mean() / prompts for variances in _within_prompt_variances(a, b))
    return [(n, math.sqrt(coupled / n), math.sqrt(independent / n)) for n in range(1, samples + 1)]


def excludes_zero(interval: Interval | None) -> bool:
    return interval is not None and (interval[0] > 0 or interval[1] < 0)


def _within_prompt_variances(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each prompt's variance of b[k] - a[k], and of b[j] - a[k] for j ≠ k.

    Different samples share no noise, so the second is Var a + Var b and needs no particular pairing.
    """
    return _variance(b - a), _variance(a) + _variance(b)


def _variance(values: np.ndarray) -> np.ndarray:
    """Along the last axis. The shift makes it exactly zero for equal values, which rounding would not."""
    return (values - values[..., :1]).var(axis=-1, ddof=1)


def _interval_over_samples(ratio: float, a: np.ndarray, b: np.ndarray) -> Interval | None:
    if len(a) < 3:
        return None
    left = [_within_prompt_variances(np.delete(a, k), np.delete(b, k)) for k in range(len(a))]
    coupled, independent = np.transpose(left)
    return _jackknife(ratio, coupled, independent)


def _sums_without_each(values: np.ndarray) -> np.ndarray:
    return values.sum() - values


def _jackknife(ratio: float, coupled: np.ndarray, independent: np.ndarray) -> Interval | None:
    """The interval for `ratio`, from its two parts with each unit left out in turn."""
    if not independent.all():
        return None
    if ratio == 0:
        return 0.0, 0.0
    units = len(coupled)
    error = math.sqrt((units - 1) * (coupled / independent).var())
    log_margin = _t_quantile(units) * error / ratio
    high = math.exp(min(math.log(ratio) + log_margin, math.log(LARGEST_RATIO)))
    return ratio * math.exp(-log_margin), max(ratio, high)


def _t_quantile(units: int) -> float:
    from scipy.special import stdtrit  # slow to import, and few commands need it

    return float(stdtrit(units - 1, (1 + CONFIDENCE) / 2))
