"""Clocks that keep running from step to step, so that shared noise survives a divergence.

This is the next-reaction method of Gibson and Bruck, and the recycled Gumbel noise of De Mijolla
et al. A loser's clock is known only to exceed p(v) t, so what is left of it is Exp(1) again.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch

from cftokens.sampling import noise
from cftokens.sampling.coupling import Coupling
from cftokens.sampling.hindsight import Evidence, Matrix, winning_time
from cftokens.sampling.logit_columns import LogitColumns, positions
from cftokens.text.joint_vocabulary import JointVocabulary

_DUE = 1e-100


class ClockCoupling(Coupling):
    """An entry's k-th clock is its draw at index k, so the first step is that of `StepCoupling`."""

    has_memory = True
    is_retracing = False

    def __init__(self, seed: int, keys: torch.Tensor, host_keys: np.ndarray | None = None) -> None:
        super().__init__(seed, keys)
        self._host_keys = keys.cpu().numpy() if host_keys is None else host_keys
        #: What is left of each clock. Keeping this, and not a growing total, bounds the rounding.
        self.remaining = noise.exponentials([noise.row_key(seed, noise.TOKENS, 0)], keys)[0]
        self.wins: dict[int, int] = {}
        #: Draws known in hindsight, by key and number of wins.
        self.known: dict[tuple[int, int], float] = {}
        # The clocks of entries that an earlier model had and this one lacks.
        self._spare = (keys[:0], self.remaining[:0])

    @classmethod
    def source(cls, columns: LogitColumns, joint: JointVocabulary | None, device: str) -> Callable[[int], Coupling]:
        host_keys = columns.keys.cpu().numpy()
        return lambda seed: cls(seed, columns.keys, host_keys)

    @classmethod
    def posterior(cls, seed: int, evidence: Evidence) -> Coupling:
        return HindsightClockCoupling(seed, evidence)

    def clocks(self, index: int) -> torch.Tensor:
        return self.remaining

    def draw(self, key: int, wins: int) -> float:
        return self.known.get((key, wins)) or -math.log(noise.uniform(self.seed, noise.TOKENS, wins, key))

    def advance(self, probabilities: torch.Tensor, winner: int, time: float) -> None:
        # Rounding can take a clock that all but won to 0, or just below. It stays all but due.
        self.remaining = self.remaining.sub(probabilities, alpha=time).abs_().clamp_(min=_DUE)
        self.remaining[winner].fill_(self._next_draw(winner))

    @classmethod
    def advance_all(cls, couplings: Sequence[Self], p: torch.Tensor, winners: list[int], times: list[float]) -> None:
        """On a GPU, each operator costs a launch. So there the rows share theirs."""
        if p.is_cpu or any(coupling.is_retracing for coupling in couplings):
            super().advance_all(couplings, p, winners, times)
            return
        draws = [coupling._next_draw(winner) for coupling, winner in zip(couplings, winners, strict=True)]
        columns, spent, fresh = torch.tensor([winners, times, draws], dtype=torch.float64).to(
            p.device, non_blocking=True
        )
        left = torch.stack([coupling.remaining for coupling in couplings]).sub_(p * spent[:, None])
        left.abs_().clamp_(min=_DUE).scatter_(1, columns.long()[:, None], fresh[:, None])
        for coupling, own in zip(couplings, left.unbind(), strict=True):
            coupling.remaining = own

    def _next_draw(self, winner: int) -> float:
        key = int(self._host_keys[winner])
        self.wins[key] = self.wins.get(key, 0) + 1
        return self.draw(key, self.wins[key])

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked.wins = dict(self.wins)
        return forked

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


class HindsightClockCoupling(ClockCoupling):
    """A clock that ran out was as long as what it used up. One still running is longer by its prior draw.

    Running such clocks down would lose an unlikely token's sliver of time in the rounding. So for as long as
    a text retraces the observed one, they are read from sums that were made backwards from its end.
    """

    def __init__(self, seed: int, evidence: Evidence) -> None:
        super().__init__(seed, evidence.keys)
        self._evidence, self.twin_ranges = evidence, evidence.twin_ranges
        self.is_retracing, self._retraced = True, 0
        left, wins = self.remaining, Counter(evidence.winners)
        for winner, count in wins.items():
            left[winner] = self.draw(int(self.keys[winner]), count)
        self._history = Matrix(len(evidence.winners) + 1, len(left))
        self._history[len(evidence.winners)] = left
        for index, winner in reversed(list(enumerate(evidence.winners))):
            self.known[int(self.keys[winner]), wins[winner]] = float(left[winner])
            wins[winner] -= 1
            left.add_(evidence.probabilities[index].double(), alpha=winning_time(seed, index))
            left[winner] = evidence.chances[index] * winning_time(seed, index)
            self._history[index] = left

    def advance(self, probabilities: torch.Tensor, winner: int, time: float) -> None:
        super().advance(probabilities, winner, time)
        at, evidence = self._retraced, self._evidence
        was_retracing, self.is_retracing = self.is_retracing, False
        if not was_retracing or evidence.winners[at : at + 1] != [winner]:
            return
        if torch.allclose(probabilities.float().cpu(), evidence.probabilities[at], rtol=1e-6, atol=1e-30):
            self._retraced = at = at + 1
            self.is_retracing = True
            left = self._history[at].double().clamp_(min=1e-38)
            if at < len(evidence.winners):
                left[evidence.winners[at]] = evidence.chances[at] * winning_time(self.seed, at)
            self.remaining = left.to(probabilities.device, non_blocking=True)

    def onto(self, keys: torch.Tensor) -> Coupling:
        if not torch.equal(keys.cpu(), self._evidence.keys):
            return super().onto(keys)
        moved = self.fork()
        moved.keys, moved.remaining = keys, self.remaining.to(keys.device)
        return moved


COUPLING = ClockCoupling
