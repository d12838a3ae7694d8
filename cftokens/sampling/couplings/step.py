"""Fresh clocks for every step index: the causal model of Chatzi et al."""

from collections.abc import Sequence

import torch

from cftokens.sampling import noise
from cftokens.sampling.coupling import Coupling
from cftokens.sampling.hindsight import Evidence, winning_time
from cftokens.sampling.logit_columns import positions


class StepCoupling(Coupling):
    def __init__(self, seed: int, keys: torch.Tensor, stream: str = noise.TOKENS) -> None:
        super().__init__(seed, keys)
        self.stream = stream

    @classmethod
    def posterior(cls, seed: int, evidence: Evidence) -> Coupling:
        return HindsightStepCoupling(seed, evidence.keys, evidence)

    def row(self, index: int) -> int:
        return noise.row_key(self.seed, self.stream, index)

    def clocks(self, index: int) -> torch.Tensor:
        return noise.exponentials([self.row(index)], self.keys)[0]

    def onto(self, keys: torch.Tensor) -> Coupling:
        return StepCoupling(self.seed, keys, self.stream)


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
        padded = torch.nn.functional.pad(evidence.probabilities[index], (0, 1)).to(prior.device, non_blocking=True)
        losers = prior.add_(padded[self._source].double(), alpha=time)
        return losers.masked_fill_(self._source == evidence.winners[index], evidence.chances[index] * time)

    def onto(self, keys: torch.Tensor) -> Coupling:
        return HindsightStepCoupling(self.seed, keys, self._evidence)


def fresh_rows(couplings: Sequence[Coupling], indices: Sequence[int]) -> list[int] | None:
    """The rows of the noise function that these steps' clocks are, if they are nothing else."""
    steps = [coupling for coupling in couplings if type(coupling) is StepCoupling]
    return list(map(StepCoupling.row, steps, indices)) if len(steps) == len(couplings) else None


COUPLING = StepCoupling
