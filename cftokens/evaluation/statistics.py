"""Statistics of scores[prompts, samples], where sample k of two models shares its noise."""

import math

import numpy as np
from numpy.typing import ArrayLike

from cftokens.evaluation.intervals import ALPHA, Interval, t_quantile, variance

# Var(b - a) is at most 2 (Var a + Var b), which perfectly opposed scores reach.
LARGEST_RATIO = 2.0


def variance_ratio(
    a: ArrayLike, b: ArrayLike, estimates: np.ndarray | None = None, alpha: float = ALPHA
) -> tuple[float | None, Interval | None]:
    """Within-prompt variance of the coupled difference, or of other `estimates`, over that of the independent one.

    The interval is a jackknife over prompts (over samples, given a single prompt), on the log scale.
    """
    a, b = np.asarray(a, dtype=float), np.asarray(b, dtype=float)
    if a.shape[1] < 2:
        return None, None
    coupled, independent = _within_prompt_variances(a, b)
    coupled = coupled if estimates is None else variance(estimates)
    if not independent.any():
        return None, None
    ratio = float(coupled.sum() / independent.sum())
    if len(a) == 1:
        return ratio, _interval_over_samples(ratio, a[0], b[0], alpha) if estimates is None else None
    varying = independent > 0  # the other prompts say nothing about the ratio
    coupled, independent = _sums_without_each(coupled[varying]), _sums_without_each(independent[varying])
    return ratio, _jackknife(ratio, coupled, independent, alpha)


def error_curve(a: ArrayLike, b: ArrayLike) -> list[tuple[int, float, float]]:
    """(samples per prompt, coupled error, independent error) of the mean difference on these prompts."""
    a, b = np.asarray(a, dtype=float), np.asarray(b, dtype=float)
    prompts, samples = a.shape
    if samples < 2:
        return []
    coupled, independent = (variances.mean() / prompts for variances in _within_prompt_variances(a, b))
    return [(n, math.sqrt(coupled / n), math.sqrt(independent / n)) for n in range(1, samples + 1)]


def _within_prompt_variances(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each prompt's variance of b[k] - a[k], and of b[j] - a[k] for j ≠ k.

    Different samples share no noise, so the second is Var a + Var b and needs no particular pairing.
    """
    return variance(b - a), variance(a) + variance(b)


def _interval_over_samples(ratio: float, a: np.ndarray, b: np.ndarray, alpha: float) -> Interval | None:
    if len(a) < 3:
        return None
    left = [_within_prompt_variances(np.delete(a, k), np.delete(b, k)) for k in range(len(a))]
    coupled, independent = np.transpose(left)
    return _jackknife(ratio, coupled, independent, alpha)


def _sums_without_each(values: np.ndarray) -> np.ndarray:
    return values.sum() - values


def _jackknife(ratio: float, coupled: np.ndarray, independent: np.ndarray, alpha: float) -> Interval | None:
    """The interval for `ratio`, from its two parts with each unit left out in turn."""
    if not independent.all():
        return None
    if ratio == 0:
        return 0.0, 0.0
    units = len(coupled)
    error = math.sqrt((units - 1) * (coupled / independent).var())
    log_margin = t_quantile(units - 1, alpha) * error / ratio
    high = math.exp(min(math.log(ratio) + log_margin, math.log(LARGEST_RATIO)))
    return ratio * math.exp(-log_margin), max(ratio, high)
