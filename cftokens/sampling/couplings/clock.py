"""Clocks that keep running from step to step, so that shared noise survives a divergence.

This is the next-reaction method of Gibson and Bruck, and the recycled Gumbel noise of De Mijolla
et al. A loser's clock is known only to exceed p(v) t, so what is left of it is Exp(1) again.
"""

import copy
import math
from typing import Self

import numpy as np
import torch

from cftokens.sampling import noise as function
from cftokens.sampling.coupling import Coupling
from cftokens.sampling.logit_columns import positions


class ClockCoupling(Coupling):
    """An entry's k-th clock is its draw at index k, so the first step is that of `StepCoupling`."""

    def __init__(self, seed: int, keys: torch.Tensor, host_keys: np.ndarray | None = None) -> None:
        super().__init__(seed, keys)
        self._host_keys = keys.cpu().numpy() if host_keys is None else host_keys
        #: What is left of each clock. Keeping this, and not a growing total, bounds the rounding.
        self.remaining = function.exponentials([function.row_key(seed, function.TOKENS, 0)], keys)[0]
        self.wins: dict[int, int] = {}
        #: Draws known in hindsight, by key and number of wins.
        self.known: dict[tuple[int, int], float] = {}
        # The clocks of entries that an earlier model had and this one lacks.
        self._spare = (keys[:0], self.remaining[:0])

    def clocks(self, index: int) -> torch.Tensor:
        return self.remaining

    def draw(self, key: int, wins: int) -> float:
        return self.known.get((key, wins)) or -math.log(function.uniform(self.seed, function.TOKENS, wins, key))

    def advance(self, probabilities: torch.Tensor, winner: int, time: float) -> None:
        key = int(self._host_keys[winner])
        self.wins[key] = self.wins.get(key, 0) + 1
        # Rounding can take a clock that all but won to 0, or just below. It stays all but due.
        self.remaining = self.remaining.sub(probabilities, alpha=time).abs_().clamp_(min=1e-100)
        self.remaining[winner].fill_(self.draw(key, self.wins[key]))

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.wins = dict(self.wins)
        return twin

    def onto(self, keys: torch.Tensor) -> Coupling:
        moved = ClockCoupling(self.seed, keys)
        old_keys = torch.cat([part.to(keys.device) for part in (self.keys, self._spare[0])])
        old = torch.cat([part.to(keys.device) for part in (self.remaining, self._spare[1])])
        at = positions(keys, old_keys)
        moved.remaining = torch.where(at < len(old), old[at.clamp(max=len(old) - 1)], moved.remaining)
        left = positions(old_keys, keys) == len(keys)
        moved.wins, moved.known, moved._spare = dict(self.wins), self.known, (old_keys[left], old[left])
        moved.twin_ranges = self.twin_ranges
        return moved
