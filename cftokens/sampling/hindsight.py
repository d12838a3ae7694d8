"""Noise drawn from its posterior, given that a model wrote a text (Ravfogel et al.).

In a race the winning time t is Exp(1) whoever wins. Given t, the winner's clock was exactly p(w) t,
and each loser's was p(v) t plus an Exp(1), for which its prior draw serves.
"""

import math
from collections import Counter
from dataclasses import dataclass

import torch

from cftokens.sampling import noise as function
from cftokens.sampling.coupling import Coupling, StepCoupling
from cftokens.sampling.couplings.clock import ClockCoupling
from cftokens.sampling.logit_columns import positions


@dataclass(frozen=True)
class Evidence:
    """What a model thought at each step of a text. It does not depend on the seed."""

    keys: torch.Tensor
    #: [steps, entries] on the CPU in float32, with twins merged.
    probabilities: torch.Tensor
    winners: list[int]
    #: The winners' probabilities, which may be too small for float32.
    chances: list[float]
    twin_ranges: dict[int, tuple[float, float]]


def winning_time(seed: int, index: int) -> float:
    return -math.log(function.uniform(seed, "hindsight", index))


class HindsightStepCoupling(StepCoupling):
    """Entries that the observed model lacks, and steps past the text's end, keep their prior noise."""

    def __init__(self, seed: int, keys: torch.Tensor, evidence: Evidence) -> None:
        super().__init__(seed, keys)
        self._evidence, self.twin_ranges = evidence, evidence.twin_ranges
        self._source = positions(keys, evidence.keys)

    def clocks(self, index: int) -> torch.Tensor:
        prior, evidence = super().clocks(index), self._evidence
        if index >= len(evidence.winners):
            return prior
        time = winning_time(self.seed, index)
        padded = torch.nn.functional.pad(evidence.probabilities[index], (0, 1)).to(prior.device)
        losers = prior.add_(padded[self._source].double(), alpha=time)
        return losers.masked_fill_(self._source == evidence.winners[index], evidence.chances[index] * time)

    def onto(self, keys: torch.Tensor) -> Coupling:
        return HindsightStepCoupling(self.seed, keys, self._evidence)


class HindsightClockCoupling(ClockCoupling):
    """A clock that ran out was as long as what it used up. One still running is longer by its prior draw.

    Running such clocks down would lose an unlikely token's sliver of time in the rounding. So for as long as
    a text retraces the observed one, they are read from sums that were made backwards from its end.
    """

    def __init__(self, seed: int, evidence: Evidence) -> None:
        super().__init__(seed, evidence.keys)
        self._evidence, self.twin_ranges = evidence, evidence.twin_ranges
        self._retraced: int | None = 0
        left, wins = self.remaining, Counter(evidence.winners)
        for winner, count in wins.items():
            left[winner] = self.draw(int(self.keys[winner]), count)
        self._history = torch.empty(len(evidence.winners) + 1, len(left))
        self._history[-1] = left
        for index, winner in reversed(list(enumerate(evidence.winners))):
            self.known[int(self.keys[winner]), wins[winner]] = float(left[winner])
            wins[winner] -= 1
            left.add_(evidence.probabilities[index].double(), alpha=winning_time(seed, index))
            left[winner] = evidence.chances[index] * winning_time(seed, index)
            self._history[index] = left

    def advance(self, probabilities: torch.Tensor, winner: int, time: float) -> None:
        super().advance(probabilities, winner, time)
        at, evidence = self._retraced, self._evidence
        self._retraced = None
        if at is None or evidence.winners[at : at + 1] != [winner]:
            return
        if torch.allclose(probabilities.float().cpu(), evidence.probabilities[at], rtol=1e-6, atol=1e-30):
            self._retraced = at = at + 1
            left = self._history[at].double().clamp_(min=1e-38)
            if at < len(evidence.winners):
                left[evidence.winners[at]] = evidence.chances[at] * winning_time(self.seed, at)
            self.remaining = left.to(probabilities.device)

    def onto(self, keys: torch.Tensor) -> Coupling:
        if not torch.equal(keys.cpu(), self._evidence.keys):
            return super().onto(keys)
        moved = self.fork()
        moved.keys, moved.remaining = keys, self.remaining.to(keys.device)
        return moved
