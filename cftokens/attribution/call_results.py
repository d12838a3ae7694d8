"""Which call of an episode decided its score."""

from dataclasses import dataclass, field
from typing import Any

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
    #: False if, in some try, a later call could not be matched with a recorded one, and so got fresh noise.
    kept_noise: bool = True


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
    #: As in a counterfactual's episode.
    recorded_words: tuple[tuple[str, str], ...] = ()

    @property
    def culprit(self) -> int | None:
        """The call that did most to decide the score. None if no call moved it, or if something else varied too."""
        if self.unrepeatable or not (self.calls and self.calls[0].effect and self.calls[0].kept_noise):
            return None
        return self.calls[0].call

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"culprit": self.culprit}
