"""What two arms' probabilities of each other's texts say. Arrays are [prompts, samples].

For one prompt, arm a has the distribution p and writes x, and arm b has the distribution q and writes y. A text t has
the weight w(t) = (q - p) / (q + p). Then w(x) (f(x) - c) + w(y) (f(y) - c) has the mean sum((q - p) f), the true
difference, for any c that does not depend on x and y and under any coupling. This is the balance heuristic of Veach
and Guibas.

Further leading axes stand for many studies at once, which is how the tests simulate them.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from cftokens.evaluation.intervals import Estimate

_STANDARD_ERRORS = 4
#: The KL's interval allows for texts that were not drawn, and that the second arm finds this many nats less likely.
UNSEEN_NATS = 5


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
    #: How much a text that was not drawn could add to `log_ratio`.
    unseen_nats: float = UNSEEN_NATS
    #: Whether the second arm would end each x where it ended. Another limit, context or stop string can prevent that.
    ends_alike: bool = True

    def of_prompts(self, prompts: list[int]) -> Self:
        return replace(
            self,
            weights=self.weights[:, prompts],
            log_ratio=None if self.log_ratio is None else self.log_ratio[prompts],
            control=None if self.control is None else self.control[prompts],
            flips=self.flips[prompts],
            tokens=self.tokens[prompts],
        )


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
    """c is the mean score of the prompt's earlier samples, with that of the other prompts counting as one more.

    Later samples must not count. The estimates of one prompt would then be correlated, and their spread too small.
    """
    prompts, samples = a.shape[-2:]
    both = (a + b) / 2
    earlier = both.cumsum(-1) - both
    elsewhere = _mean_of_other_prompts(both) if prompts > 1 else 0
    centre = (elsewhere + earlier) / np.arange(1, samples + 1)
    return weights[0] * (a - centre) + weights[1] * (b - centre)


def blend(a: np.ndarray, b: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each sample's estimate of the difference: partly cross-scored, and partly paired.

    A prompt's share of cross-scoring is the one that leaves the other prompts the least variance. So it does not depend
    on the prompt's own samples, which would bias the estimate.
    """
    prompts, samples = a.shape[-2:]
    paired = b - a
    gap = cross_differences(a, b, weights) - paired  # its mean is 0
    if prompts == 1:
        return paired + gap / 2

    def centred(values: np.ndarray) -> np.ndarray:
        return values - values.mean(-1, keepdims=True) if samples > 1 else values

    # Between close arms a score seldom changes, and pairing looks perfect until one does. So count one more change.
    one_change = 2 * _mean_of_other_prompts(centred(a) ** 2 + centred(b) ** 2)
    closeness = 1 - _mean_of_other_prompts(np.abs(weights).mean(0))
    unseen = one_change * closeness**2 / ((prompts - 1) * samples)
    gain = unseen - _mean_of_other_prompts(gap * centred(paired))
    cost = unseen + _mean_of_other_prompts(gap * centred(gap))
    is_known = cost > 1e-9 * cost.max(axis=-2, keepdims=True)
    share = np.divide(gain, cost, out=np.full_like(cost, 0.5), where=is_known).clip(0, 1)
    return paired + share * gap


def _mean_of_other_prompts(values: np.ndarray) -> np.ndarray:
    """[prompts, 1]"""
    means = values.mean(-1, keepdims=True)
    return (means.sum(-2, keepdims=True) - means) / (values.shape[-2] - 1)


def kl_estimate(likelihoods: Likelihoods) -> Estimate | None:
    """KL(p ‖ q) a token, as the mean of log(p / q).

    A text's KL has no upper bound. So the interval's guard goes by the range that was seen, or `unseen_nats` if that is
    more. The guard shrinks with the number of tokens, and keeps a gate undecided while they are few.
    """
    sums, tokens = likelihoods.log_ratio, likelihoods.tokens
    if sums is None or not np.isfinite(sums).all():
        return None
    kl = sums.sum(axis=(-2, -1), keepdims=True) / tokens.sum(axis=(-2, -1), keepdims=True)
    excess = sums - kl * tokens  # how much more each text holds than its length accounts for
    mean_length = tokens.mean(axis=(-2, -1))
    span = np.maximum(np.ptp(excess, axis=(-2, -1)), likelihoods.unseen_nats) / mean_length
    return Estimate.of(kl + excess / mean_length[..., None, None], span, (0, math.inf))


def sharper_kl(likelihoods: Likelihoods, estimate: Estimate) -> float:
    """Adding q / p - 1 (Schulman's k3) takes out most of the noise where the two arms are close.

    Its mean is 0 only if the study drew the tokens that p finds rare and q does not. Otherwise it hides nearly all of
    the KL. So it may move the figure no further than the noise reaches, and no interval or gate rests on it.
    """
    sums, control, kl = likelihoods.log_ratio, likelihoods.control, float(estimate.mean)
    noise = float(replace(estimate, span=0).margin(fixed=True))
    if sums is not None and control is not None and np.isfinite(control).all() and control.any() and noise > 0:
        share = np.clip(-(sums * control).sum() / (control**2).sum(), 0, 1)
        kl += float(np.clip(share * control.sum() / likelihoods.tokens.sum(), -noise, noise))
    return max(kl, 0)
