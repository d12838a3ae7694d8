"""The evidence against a model, from sampled texts: a bet on each token.

Under the model, an alternative's probability of a token over the model's own has a mean of 1 at most. So the product of
such ratios, averaged over alternatives, ever exceeds 20 at most 5% of the time (Ville's inequality).
"""

import math
from dataclasses import dataclass

import numpy as np

ALPHA = 0.05
#: The most that one token can multiply a product by. It is less for a token that we split off, which may be no token
#: that the model wrote.
MOST_RATIO, MOST_RATIO_IF_SPLIT = 50, 8
#: Whoever names a rival suspects it, so the rivals get most of the stake.
RIVALS_SHARE = 0.8
#: This share of each bet is held back, so that one token cannot ruin it.
_KEPT_BACK = 0.02


def log_ratios(own: np.ndarray, others: np.ndarray, is_split_by_us: bool) -> np.ndarray:
    """[tokens, alternatives], from each token's probability under the model, and under each alternative."""
    most = MOST_RATIO_IF_SPLIT if is_split_by_us else MOST_RATIO
    ratios = np.divide(others, own[:, None], out=np.full(others.shape, np.inf), where=own[:, None] > 1e-300)
    return np.log(_KEPT_BACK + (1 - _KEPT_BACK) * ratios.clip(max=most))


@dataclass(frozen=True)
class Bets:
    #: [tokens, alternatives], in the order of the file.
    gains: np.ndarray
    #: Each alternative's share of the stake.
    weights: np.ndarray
    #: Whether the highest value on the way counts, and not only the last. In texts that we split, a few wrong splits
    #: close together can make a peak.
    counts_peak: bool = True

    @property
    def _logs_of_average(self) -> np.ndarray:
        return np.logaddexp.reduce(self.gains.cumsum(0) + np.log(self.weights), axis=1)

    @property
    def p_value(self) -> float:
        logs = self._logs_of_average if self.counts_peak else self._logs_of_average[-1:]
        return math.exp(-float(logs.max(initial=0)))

    @property
    def best(self) -> int | None:
        """The alternative that explains the texts best. None if its stake has not grown beyond the whole stake."""
        totals = self.gains.sum(0) + np.log(self.weights)
        return int(totals.argmax()) if totals.max() > 0 else None

    @property
    def ruled_out(self) -> list[int]:
        return np.flatnonzero(self.gains.sum(0) < math.log(ALPHA)).tolist()


def weights_for(settings: int, rivals: int) -> np.ndarray:
    if not rivals:
        return np.full(settings, 1 / settings)
    return np.concatenate([np.full(settings, (1 - RIVALS_SHARE) / settings), np.full(rivals, RIVALS_SHARE / rivals)])
