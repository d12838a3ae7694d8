"""Which call of an episode decided its score."""

from dataclasses import dataclass, field

from cftokens.base.results import Viewable
from cftokens.base.serialization import TRANSIENT
from cftokens.records.episode import Episode


@dataclass(frozen=True)
class ExplainedCall:
    """Had this call met other noise, with the calls before it and the noise after it kept."""

    call: int
    #: The episode's score minus the mean score then, and the 95% interval of that.
    effect: float
    ci: tuple[float, float] | None
    #: The share of the tries in which the call's reply was another.
    changed: float
    #: The other reply that moved the score furthest, and what the program then printed. None if no score moved.
    rival_reply: str | None = None
    rival_text: str | None = None


@dataclass(frozen=True)
class EpisodeExplanation(Viewable):
    score: float
    #: The most decisive first.
    calls: tuple[ExplainedCall, ...]
    scorer: str
    answer: str | None
    #: How often each call was drawn afresh.
    samples: int
    #: How often the program ran.
    executions: int
    episode: Episode = field(repr=False, metadata=TRANSIENT)
    unrepeatable: str | None = None
