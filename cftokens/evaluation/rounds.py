"""The rounds of a sequential study. They depend on the command alone, so a resumed study stops at the same place."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cftokens.base.keys import key_of
from cftokens.evaluation.intervals import ALPHA
from cftokens.evaluation.selection import Selection

_FIRST_PROMPTS = 32


@dataclass(frozen=True)
class Round:
    #: All rows so far, those of the earlier rounds included.
    selection: Selection
    #: This round's share of the chance of error. The shares of all rounds add up to ALPHA.
    alpha: float
    has_every_prompt: bool

    @property
    def rows(self) -> int:
        """For each arm."""
        return len(self.selection.prompts) * self.selection.samples


def planned_rounds(
    ids: Sequence[str | int], seed: int, fewest_samples: int, most_samples: int, clusters: np.ndarray | None = None
) -> list[Round]:
    """The prompts double until all of them are in, and then the samples do.

    `clusters` gives each prompt the number of the first prompt of its cluster. A cluster is drawn whole.
    """
    labels = np.arange(len(ids)) if clusters is None else clusters
    leaders = set(labels.tolist())
    order = [number for number in _shuffled(ids, seed) if number in leaders]
    selections = []
    for count in _doubling(_FIRST_PROMPTS, len(order))[:-1]:
        drawn = np.flatnonzero(np.isin(labels, order[:count]))
        selections.append(Selection(tuple(drawn.tolist()), fewest_samples))
    selections += [Selection(range(len(ids)), samples) for samples in _doubling(fewest_samples, most_samples)]
    return [
        Round(selection, alpha, has_every_prompt=len(selection.prompts) == len(ids))
        for selection, alpha in zip(selections, _shares_of_error(len(selections)), strict=True)
    ]


def _shuffled(ids: Sequence[str | int], seed: int) -> list[int]:
    """The prompts' numbers. Each prompt's place comes from its id, so adding prompts keeps the others in order."""
    return sorted(range(len(ids)), key=lambda number: key_of("order", seed, str(ids[number])))


def _doubling(first: int, last: int) -> list[int]:
    sizes = []
    size = first
    while size < last:
        sizes.append(size)
        size *= 2
    return [*sizes, last]


def _shares_of_error(rounds: int) -> list[float]:
    """The last round gets half, so a study that runs to its end is nearly as sharp as one that never looked."""
    if rounds == 1:
        return [ALPHA]
    early = rounds - 1
    return [ALPHA / 2 / early] * early + [ALPHA / 2]
