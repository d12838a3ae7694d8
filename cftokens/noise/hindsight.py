"""Noise drawn from its posterior, given that a model wrote a text (Ravfogel et al.).

In a race the winning time t is Exp(1) whoever wins. Given t, the winner's clock was exactly p(w) t,
and each loser's was p(v) t plus an Exp(1), for which its prior draw serves.
"""

import math
from dataclasses import dataclass

import torch

from cftokens.noise import function
from cftokens.noise.clock import ClockCoupling
from cftokens.noise.columns import positions
from cftokens.noise.coupling import Coupling, StepCoupling


@dataclass(frozen=True)
class Evidence:
    """What a model thought at each step of a text. It does not depend on the seed."""

    keys: torch.Tensor
    #: [steps, entries] on the CPU in float32, with twins merged.
    probabilities: torch.Tensor
    winners: list[int]
    #: The winners' probabilities, which may be too small for float32.
    chances: list[float]


def winning_time(seed: int, index: int) -> float:
    return -math.log(function.uniform(seed, "hindsight", index))


class HindsightStepCoupling(StepCoupling):
    """Entries that the observed model lacks, and steps past the text's end, keep their prior noise."""

    def __init__(self, seed: int, keys: torch.Tensor, evidence: Evidence) -> None:
        super().__init__(seed, keys)
        self._evidence = evidence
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


def hindsight_clocks(seed: int, evidence: Evidence) -> ClockCoupling:
    """A clock that ran out was as long as what it used up. One still running is longer by its prior draw."""
    coupling = ClockCoupling(seed, evidence.keys)
    used = torch.zeros_like(coupling.remaining)
    ended: dict[int, list[float]] = {}
    for index, (winner, chance) in enumerate(zip(evidence.winners, evidence.chances, strict=True)):
        time = winning_time(seed, index)
        ended.setdefault(winner, []).append(float(used[winner]) + chance * time)
        used.add_(evidence.probabilities[index].double(), alpha=time)
        used[winner] = 0
    coupling.remaining += used
    for winner, lengths in ended.items():
        key = int(evidence.keys[winner])
        lengths.append(float(used[winner]) + coupling.draw(key, len(lengths)))
        coupling.known.update({(key, wins): length for wins, length in enumerate(lengths)})
        coupling.remaining[winner] = lengths[0]
    return coupling
