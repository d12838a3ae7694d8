"""What a run is to hold. Each kind of run has a plan of its own, and one `Run` carries out any of them."""

import abc
from collections.abc import Callable, Iterator

from cftokens.core.trace import Trace
from cftokens.engine.arm import Request
from cftokens.runs.provenance import Difference, Provenance
from cftokens.runs.rows import StoredRow


class StaleRow(Difference):
    """A row's own prompt has changed or gone. The other rows may still be good."""

    def __init__(self, difference: str) -> None:
        super().__init__(f"{difference} (--prune sets such rows aside, and keeps the others)")


class Plan(abc.ABC):
    """Each row has a position, counted from 0. A finished run lists its rows in that order."""

    #: How many rows are planned.
    size: int

    @abc.abstractmethod
    def position_of(self, row: StoredRow) -> int | None:
        """None for a row that belongs to the run but is not wanted now. Any other row raises a `Difference`."""

    @abc.abstractmethod
    def requests(self, positions: list[int], is_missing: Callable[[int], bool]) -> Iterator[tuple[int, Request]]:
        """Load and check the model. Then give a request for each position that is still missing when its turn comes."""

    @abc.abstractmethod
    def provenance_of(self, row: StoredRow) -> Provenance:
        """That of the model that is to have written this row. Most runs have one model."""

    @abc.abstractmethod
    def confirm_model(self) -> None:
        """Have each provenance confirm its model."""

    def waves(self, positions: list[int]) -> list[list[int]]:
        """The rows of one wave are finished before the next wave's requests are asked for."""
        return [positions]

    def worker_of(self, position: int, workers: int) -> int:
        return position % workers

    def check_without_weights(self) -> None:  # noqa: B027
        """Raise a `Difference` for whatever shows before a model is loaded. All stored rows have been seen."""

    def to_store(self, position: int, trace: Trace) -> Trace:
        """A new trace, as the run is to hold it."""
        return trace
