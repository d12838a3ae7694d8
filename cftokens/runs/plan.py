"""What a run is to hold. Each kind of run has a plan of its own, and one `Run` carries out any of them."""

import abc
from collections.abc import Callable, Generator, Iterator
from typing import Any

from cftokens.engine.generation import generate
from cftokens.records.record import Record
from cftokens.runs.provenance import Difference, Provenance

#: What makes one row: a `Request` for the engine, or the `Script` of a program's episode.
Work = Any
#: A `Trace`, or an `Episode`.
Made = Any


class StaleRow(Difference):
    """A row's own prompt has changed or gone. The other rows may still be good."""

    def __init__(self, difference: str) -> None:
        super().__init__(f"{difference} (--prune sets such rows aside, and keeps the others)")


class CutOffRow(Difference):
    """A row was cut off by a lower limit than it would have now. It is made again."""


class Plan(abc.ABC):
    """Each row has a position, counted from 0. A finished run lists its rows in that order."""

    #: How many rows are planned.
    size: int

    @abc.abstractmethod
    def position_of(self, row: Record) -> int | None:
        """None for a row that belongs to the run but is not wanted now. Any other row raises a `Difference`."""

    @abc.abstractmethod
    def requests(self, positions: list[int], is_missing: Callable[[int], bool]) -> Iterator[tuple[int, Work]]:
        """Load and check the model. Then give a request for each position that is still missing when its turn comes."""

    @abc.abstractmethod
    def provenance_of(self, row: Record) -> Provenance:
        """That of the model that is to have written this row. Most runs have one model."""

    @abc.abstractmethod
    def confirm_model(self) -> None:
        """Have each provenance confirm its model."""

    def make(self, requests: Iterator[Work], batch_size: int) -> Generator[tuple[int, Made], None, None]:
        """Each request's number and its row, as it finishes. The requests may be those of several plans of one kind."""
        yield from generate(requests, batch_size)

    def waves(self, positions: list[int]) -> list[list[int]]:
        """The rows of one wave are finished before the next wave's requests are asked for."""
        return [positions]

    def worker_of(self, position: int, workers: int) -> int:
        return position % workers

    def check_without_weights(self) -> None:  # noqa: B027
        """Raise a `Difference` for whatever shows before a model is loaded. All stored rows have been seen."""

    def to_store(self, position: int, made: Made, /) -> Made:
        """A new row, as the run is to hold it."""
        return made
