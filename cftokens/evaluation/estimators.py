"""What two arms' probabilities of each other's texts say. Arrays are [prompts, samples].

For one prompt, arm a has the distribution p and writes x, and arm b has the distribution q and writes y. A text t has
the weight w(t) = (q - p) / (q + p). Then w(x) (f(x) - c) + w(y) (f(y) - c) has the mean sum((q - p) f), the true
difference, for any c that does not depend on x and y and under any coupling. This is the balance heuristic of Veach
and Guibas.
"""

import math
from dataclasses import dataclass

import numpy as np

from cftokens.evaluation import statistics
from cftokens.evaluation.statistics import Interval

_STANDARD_ERRORS = 4


@dataclass(frozen=True)
class Likelihoods:
    #: [2, prompts, samples]: w(x) and w(y).
    weights: np.ndarray
    #: Sums over the tokens of each x: of log(p / q), and of q / p - 1. That has mean 0, unless p is filtered.
    log_ratio: np.ndarray | None
    control: np.ndarray | None
    #: In each x: the positions at which the arms pick different tokens, and all positions.
    flips: np.ndarray
    tokens: np.ndarray
    #: How far rounding alone can move a weight.
    rounding: float
    #: The share of the x that their arm could hardly help writing. Agreement on those says little of the distributions.
    certain: float = 0


@dataclass(frozen=True)
class Cross:
    difference: float
    ci: Interval | None
    variance_ratio: float | None


def imbalance(likelihoods: Likelihoods) -> str | None:
    """w(x) + w(y) has mean 0, if the probabilities are those that wrote the texts."""
    sums = likelihoods.weights.sum(0)
    mean = float(sums.mean())
    # Rows are independent. A few of them can agree by chance, so their own spread is not trusted to be small.
    error = math.sqrt(max(float(sums.var()), float((likelihoods.weights**2).sum(0).mean()) / 2) / sums.size)
    if abs(mean) <= max(_STANDARD_ERRORS * error, likelihoods.rounding):
        return None
    return (
        f"the weights average {mean:+.3g} and not 0, which is {abs(mean) / error:.1f} standard errors off, so the"
        " probabilities are not those that wrote the texts"
    )


def cross_differences(a: np.ndarray, b: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """c is the mean score of the prompt's other samples, from both arms."""
    both, samples = a + b, a.shape[1]
    centre = (both.sum(1, keepdims=True) - both) / (2 * samples - 2) if samples > 1 else 0
    return weights[0] * (a - centre) + weights[1] * (b - centre)


def blend(a: np.ndarray, b: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's estimate, and each prompt's share of cross-scoring in it.

    The share is the one that leaves the other prompts the least variance, so it does not depend on the prompt's own.
    """
    paired = b - a
    gap = cross_differences(a, b, weights) - paired  # its mean is 0
    if len(a) == 1:
        return paired + gap / 2, np.array([0.5])

    def centred(values: np.ndarray) -> np.ndarray:
        return values - values.mean(1, keepdims=True) if a.shape[1] > 1 else values

    def others(values: np.ndarray) -> np.ndarray:
        return values.sum() - values.sum(1)

    # Between close arms a score seldom changes, and pairing looks perfect until one does. So count one more change.
    change = 2 * others(centred(a) ** 2 + centred(b) ** 2) / (a.size - a.shape[1])
    unseen = change * (1 - others(np.abs(weights).mean(0)) / (a.size - a.shape[1])) ** 2
    gain, cost = unseen - others(gap * centred(paired)), unseen + others(gap * centred(gap))
    known = cost > 1e-9 * cost.max()
    share = np.where(known, gain / np.where(known, cost, 1), 0.5).clip(0, 1)
    return paired + share[:, None] * gap, share


def cross_estimate(a: np.ndarray, b: np.ndarray, weights: np.ndarray, span: float | None, certain: float = 0) -> Cross:
    """`span` is the width of the scores' range, if they have one."""
    estimates, share = blend(a, b, weights)
    # What a text that no sample has shown could add: its whole score when paired, and its weight's worth when crossed.
    reach = float(np.mean(1 - share) + np.mean(share) * min(2 * math.sqrt((weights**2).mean()), 1))
    unseen = statistics.spread(a, b, span) * max(reach, certain)
    difference, ci = statistics.mean_interval(estimates, unseen, (-span, span) if span else None, always_widen=True)
    return Cross(difference, ci, statistics.variance_ratio(a, b, estimates)[0])


def kl_estimate(likelihoods: Likelihoods) -> tuple[float | None, Interval | None]:
    """KL(p ‖ q) a token. Adding q / p - 1 (Schulman's k3) takes out most of the noise where the two are close."""
    sums, control = likelihoods.log_ratio, likelihoods.control
    if sums is None or not np.isfinite(sums).all():
        return None, None
    if control is not None and np.isfinite(control).all() and (size := (control**2).sum()):
        sums = sums + control * np.clip(-(sums * control).sum() / size, 0, 1)
    kl, tokens = float(sums.sum() / likelihoods.tokens.sum()), likelihoods.tokens
    _, ci = statistics.mean_interval(kl + (sums - kl * tokens) / tokens.mean())
    return max(kl, 0), ci and (max(ci[0], 0), max(ci[1], 0))
