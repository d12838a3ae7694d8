"""The first places of a race on a CPU, with clocks computed only for the entries that can take one.

Call an entry lucky if its clock is among the shortest 1 in 128, which a part of the mixer tells. Any other entry
loses to every lucky one that is at least as likely. So it is out once there are as many of those as places.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from cftokens.sampling.noise import ROUNDS

_FIRST, _SECOND, _LAST = (np.uint64(shift) for shift, _ in ROUNDS)
_FACTORS = [np.uint64(multiplier % 2**64) for _, multiplier in ROUNDS if multiplier]
_LUCKY = np.uint64(2**64 - 2**64 // 128)
_ROWS_KEPT = 256


class Shortlist:
    def __init__(self, keys: torch.Tensor) -> None:
        self._keys = _folded(keys.numpy())
        # A constraint races twice with one row of noise, with its mask and without. So does a draft with its target.
        self._lucky = functools.lru_cache(_ROWS_KEPT)(functools.partial(_lucky_columns, self._keys))

    def leaders(self, p: torch.Tensor, rows: Sequence[int], places: int) -> tuple[torch.Tensor, torch.Tensor]:
        """[rows, places] twice: the columns with the highest p / r in order, and their r."""
        found = [self._race(*pair, places) for pair in zip(p.numpy(), _folded(np.array(rows)), strict=True)]
        columns, clocks = zip(*found, strict=True)
        return torch.from_numpy(np.array(columns)), torch.from_numpy(np.array(clocks))

    def _race(self, p: np.ndarray, row: np.uint64, places: int) -> tuple[np.ndarray, np.ndarray]:
        lucky = self._lucky(row)
        chances = p[lucky]
        chances.sort()
        listed = p > (chances[-places] if len(chances) >= places else 0)
        listed[lucky] = True
        listed[:places] = True  # someone has to fill the places that a filter left empty

        (columns,) = listed.nonzero()
        words = _mixed(self._keys[columns], row)
        clocks = -np.log((((words ^ words >> _LAST) >> np.uint64(12)) + 0.5) / 2**52)
        order = (p[columns] / clocks).argsort()[: -places - 1 : -1]
        return columns[order], clocks[order]


def _lucky_columns(keys: np.ndarray, row: np.uint64) -> np.ndarray:
    return np.flatnonzero(_mixed(keys, row) >= _LUCKY)  # the last round leaves the top bits as they are


def _mixed(keys: np.ndarray, row: np.uint64) -> np.ndarray:
    """The mixer, between its first shift and its last."""
    words = keys ^ row
    words *= _FACTORS[0]
    words ^= words >> _SECOND
    words *= _FACTORS[1]
    return words


def _folded(keys: np.ndarray) -> np.ndarray:
    """The mixer's first shift. It distributes over xor, so entries and rows can each have it beforehand."""
    words = keys.view(np.uint64)
    return words ^ words >> _FIRST
