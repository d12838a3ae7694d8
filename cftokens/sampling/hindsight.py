"""Noise drawn from its posterior, given that a model wrote a text (Ravfogel et al.).

In a race the winning time t is Exp(1) whoever wins. Given t, the winner's clock was exactly p(w) t,
and each loser's was p(v) t plus an Exp(1), for which its prior draw serves.
"""

import io
import math
import tempfile
import weakref
from dataclasses import dataclass

import torch

from cftokens.base.errors import Error, InputError
from cftokens.sampling import noise

_BYTES_IN_MEMORY = 2**24
_MOST_BYTES = 2**34


class Matrix:
    """[steps, entries] in float32. Only a row is needed at a time, so a large one is kept in a temporary file."""

    def __init__(self, steps: int, entries: int) -> None:
        self._row_bytes = 4 * entries
        if steps * self._row_bytes > _MOST_BYTES:
            raise InputError(
                f"The observed text has {steps:,} tokens, and with this vocabulary the limit is"
                f" {_MOST_BYTES // self._row_bytes:,}. Shorten it, or move its beginning into the prompt."
            )
        small = steps * self._row_bytes <= _BYTES_IN_MEMORY
        self._file = io.BytesIO() if small else tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __setitem__(self, step: int, row: torch.Tensor) -> None:
        try:
            self._file.seek(step * self._row_bytes)
            self._file.write(row.float().cpu().numpy().tobytes())
        except OSError as error:
            raise Error(f"Cannot keep the observed text's noise: {error.strerror}. Set TMPDIR elsewhere.") from None

    def __getitem__(self, step: int) -> torch.Tensor:
        self._file.seek(step * self._row_bytes)
        return torch.frombuffer(bytearray(self._file.read(self._row_bytes)), dtype=torch.float32)


@dataclass(frozen=True)
class Evidence:
    """What a model thought at each step of a text. It does not depend on the seed."""

    keys: torch.Tensor
    #: With twins merged.
    probabilities: Matrix
    winners: list[int]
    #: The winners' probabilities, which may be too small for float32.
    chances: list[float]
    twin_ranges: dict[int, tuple[float, float]]


def winning_time(seed: int, index: int) -> float:
    return -math.log(noise.uniform(seed, "hindsight", index))
