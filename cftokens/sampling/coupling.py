"""A coupling decides which draw each entry uses at each step.

A step is a race. Every entry v has a clock r(v) ~ Exp(1), and the winner is argmin r(v) / p(v).
With g = -log r that is the Gumbel-max trick, argmax log p(v) + g(v). Any coupling whose clocks are
independent Exp(1), given the past, samples p exactly.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Self

import torch

from cftokens.base.errors import InputError
from cftokens.options.settings import SERVER_NOISE
from cftokens.sampling import noise
from cftokens.sampling.hindsight import Evidence
from cftokens.sampling.logit_columns import LogitColumns
from cftokens.text.joint_vocabulary import JointVocabulary


class Coupling:
    """The noise of one text, over the entries whose `keys` it is given."""

    #: Whether ids that share an entry share a clock.
    merges_twins = True
    #: Whether its clocks depend on the steps before. Then it magnifies rounding, and an edit needs the factual's model.
    has_memory = False
    #: Whether it draws over a joint vocabulary that was built.
    needs_vocabulary = False
    stream = noise.TOKENS

    def __init__(self, seed: int, keys: torch.Tensor) -> None:
        self.seed, self.keys = seed, keys
        #: Where the draw among twins must lie, at the steps whose token is known in hindsight.
        self.twin_ranges: dict[int, tuple[float, float]] = {}

    @classmethod
    def source(cls, columns: LogitColumns, joint: JointVocabulary | None, device: str) -> Callable[[int], "Coupling"]:
        """A function from a seed to that seed's noise, for a model that runs on `device`."""
        return lambda seed: cls(seed, columns.keys)

    @classmethod
    def posterior(cls, seed: int, evidence: Evidence) -> "Coupling":
        """A draw of the noise, given that it wrote the text of `evidence`."""
        raise InputError("--observed cannot go with this --coupling. Use step or clock.")

    def twin_draw(self, index: int) -> float:
        """The uniform that picks among the ids of a winning entry."""
        low, high = self.twin_ranges.get(index, (0, 1))
        return low + (high - low) * noise.uniform(self.seed, f"{self.stream}/twin", index)

    def clocks(self, index: int) -> torch.Tensor:
        """[entries]: the clocks of the next step, which is step `index`. Callers must not alter them."""
        raise NotImplementedError

    def advance(self, probabilities: torch.Tensor, winner: int, time: float) -> None:
        """Take note that column `winner` won a step, at `time` = r / p."""

    @classmethod
    def advance_all(cls, couplings: Sequence[Self], p: torch.Tensor, winners: list[int], times: list[float]) -> None:
        """A step of each of several texts, whose probabilities are the rows of `p`."""
        for row, (coupling, winner, time) in enumerate(zip(couplings, winners, times, strict=True)):
            if coupling.has_memory:
                coupling.advance(p[row], winner, time)

    def fork(self) -> Self:
        """A copy that can advance without moving this one."""
        return self

    def onto(self, keys: torch.Tensor) -> "Coupling":
        """The same noise, for another model's entries."""
        raise NotImplementedError


def coupling_named(name: str) -> type[Coupling]:
    if name == SERVER_NOISE:  # a model that is behind no server then gets the usual noise
        name = "step"
    return importlib.import_module(f"cftokens.sampling.couplings.{name}").COUPLING
