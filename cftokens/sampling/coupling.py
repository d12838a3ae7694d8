"""A coupling decides which draw each entry uses at each step.

A step is a race. Every entry v has a clock r(v) ~ Exp(1), and the winner is argmin r(v) / p(v).
With g = -log r that is the Gumbel-max trick, argmax log p(v) + g(v). Any coupling whose clocks are
independent Exp(1), given the past, samples p exactly.
"""

from collections.abc import Sequence
from typing import Self

import torch

from cftokens.sampling import noise as function


class Coupling:
    """The noise of one text, over the entries whose `keys` it is given."""

    #: Whether ids that share an entry share a clock.
    merges_twins = True
    stream = function.TOKENS

    def __init__(self, seed: int, keys: torch.Tensor) -> None:
        self.seed, self.keys = seed, keys
        #: Where the draw among twins must lie, at the steps whose token is known in hindsight.
        self.twin_ranges: dict[int, tuple[float, float]] = {}

    def twin_draw(self, index: int) -> float:
        """The uniform that picks among the ids of a winning entry."""
        low, high = self.twin_ranges.get(index, (0, 1))
        return low + (high - low) * function.uniform(self.seed, f"{self.stream}/twin", index)

    def clocks(self, index: int) -> torch.Tensor:
        """[entries]: the clocks of the next step, which is step `index`. Callers must not alter them."""
        raise NotImplementedError

    def advance(self, probabilities: torch.Tensor, winner: int, time: float) -> None:
        """Take note that column `winner` won a step, at `time` = r / p."""

    def fork(self) -> Self:
        """A copy that can advance without moving this one."""
        return self

    def onto(self, keys: torch.Tensor) -> "Coupling":
        """The same noise, for another model's entries."""
        raise NotImplementedError


class StepCoupling(Coupling):
    """Fresh clocks for every step index: the causal model of Chatzi et al."""

    def __init__(self, seed: int, keys: torch.Tensor, stream: str = function.TOKENS) -> None:
        super().__init__(seed, keys)
        self.stream = stream

    def row(self, index: int) -> int:
        return function.row_key(self.seed, self.stream, index)

    def clocks(self, index: int) -> torch.Tensor:
        return function.exponentials([self.row(index)], self.keys)[0]

    def onto(self, keys: torch.Tensor) -> Coupling:
        return StepCoupling(self.seed, keys, self.stream)


def fresh_rows(couplings: Sequence[Coupling], indices: Sequence[int]) -> list[int] | None:
    """The rows of the noise function that these steps' clocks are, if they are nothing else."""
    steps = [coupling for coupling in couplings if type(coupling) is StepCoupling]
    return list(map(StepCoupling.row, steps, indices)) if len(steps) == len(couplings) else None
