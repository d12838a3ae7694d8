"""What every result can do, and the results that need no model to be read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from cftokens.core.serialization import SPARSE, TRANSIENT, to_data


class Result:
    def to_dict(self) -> dict[str, Any]:
        """What --json prints."""
        return to_data(self)


class Viewable(Result):
    """A result that a notebook can show. Views lie above results, so the package hands this class its own."""

    view: ClassVar[Callable[[Any], str]]

    def _repr_html_(self) -> str:
        return Viewable.view(self)


@dataclass(frozen=True)
class RunSummary(Result):
    path: str
    #: How many rows the whole run has, how many the file holds, and how many this call made.
    total: int
    rows: int
    generated: int
    seconds: float
    #: Of a run's counterfactual: the rows that the edit does not match.
    left_out: int = 0
    #: Given a scorer or None, it reads the run into a DataFrame.
    table: Callable[[Any], Any] | None = field(default=None, metadata=TRANSIENT, repr=False, compare=False)

    def to_pandas(self, scorer: str | Callable[..., Any] | None = None) -> Any:
        """A DataFrame with a row for each text. A `scorer` fills in its score and its extracted answer."""
        assert self.table, "`run` and `counterfactual` give every result a table"
        return self.table(scorer)


@dataclass(frozen=True)
class Mismatch:
    step: int
    recorded: str
    chosen: str
    #: How far the recorded token's score fell short. None if it has no score here.
    gap: float | None
    #: Whether rounding can account for it.
    near_tie: bool
    id: str | int | None = None
    sample: int | None = None
    #: In an episode: the number of the call.
    call: int | None = field(default=None, metadata=SPARSE)


@dataclass(frozen=True)
class Replay(Result):
    #: How many tokens were checked. Forced ones are not.
    tokens: int
    #: The share of them that the model chose again.
    agreement: float
    #: The step of the first mismatch that rounding cannot account for.
    first_mismatch: int | None
    near_ties: int
    #: Of the tokens that were chosen again.
    median_margin: float | None
    traces: int
    traces_differing: int
    #: The first thousand.
    mismatches: tuple[Mismatch, ...]
    #: Observed texts that agreed. That shows nothing, since their noise was drawn to fit them.
    unchecked: int = 0
