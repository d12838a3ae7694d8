"""What a replay found."""

from dataclasses import dataclass, field

from cftokens.base.results import Result
from cftokens.base.serialization import SPARSE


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
