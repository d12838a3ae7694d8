"""What a command did to a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cftokens.base.results import Result
from cftokens.base.serialization import TRANSIENT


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
