"""What lies between the routes and whoever answers their calls."""

import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from cftokens.records.trace import Trace
from cftokens.server.api.calls import Call
from cftokens.server.api.refusals import Refusal

if TYPE_CHECKING:
    from cftokens.backends.remote.connection import Connection


@dataclass(frozen=True)
class Piece:
    """More of a choice's text."""

    choice: int
    reasoning: str = ""
    content: str = ""


@dataclass(frozen=True)
class Finished:
    choice: int
    trace: Trace
    #: If they were asked for: an entry for each token, in the form of the chat route.
    logprobs: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Answer:
    id: str
    model: str
    #: It ends once every choice has finished. Whatever a choice's pieces leave out is taken from its trace.
    events: AsyncIterator[Piece | Finished]
    #: In seconds since 1970.
    created: int = field(default_factory=lambda: int(time.time()))


class Service(Protocol):
    #: The server that gets the routes that we lack.
    upstream: "Connection | None"

    def model_names(self) -> list[str]: ...

    def coupling_of(self, name: str) -> str | None:
        """That of a model's texts, if a request's seed gives our noise."""

    def note_refusal(self, refusal: Refusal) -> None:
        """A call has been refused, perhaps before it reached the service."""

    def answering(self, call: Call) -> AbstractAsyncContextManager[Answer]:
        """A bad call raises on entry. The block is left early if the client hangs up."""
