"""One text in the making."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cftokens.core.trace import Step
from cftokens.sampling.coupling import Coupling

#: Why a text cannot go on after these tokens, or None if it can.
Ending = Callable[[list[int]], str | None]


@dataclass(eq=False)
class Row:
    coupling: Coupling
    ending: Ending
    #: The most tokens that the row may hold.
    limit: int
    #: The index of the next step's noise, less the number of tokens. An edit makes it other than 0.
    offset: int = 0
    steps: list[Step] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    stats: dict[str, Any] = field(default_factory=dict)

    @property
    def index(self) -> int:
        return len(self.tokens) + self.offset

    @property
    def room(self) -> int:
        return self.limit - len(self.tokens)

    def push(self, step: Step) -> None:
        self.steps.append(step)
        self.tokens.append(step.token_id)
        self.finish_reason = self.ending(self.tokens)

    def count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self.stats[name] = self.stats.get(name, 0) + amount


def unfinished(rows: Sequence[Row]) -> dict[int, Row]:
    return {number: row for number, row in enumerate(rows) if not row.finish_reason}
