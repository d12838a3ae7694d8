"""How far each step of a text decided its score."""

from dataclasses import dataclass, field

from cftokens.base.results import Viewable
from cftokens.base.serialization import TRANSIENT
from cftokens.records.trace import Trace


@dataclass(frozen=True)
class ExplainedStep:
    """Had the step gone otherwise, and the later noise stayed. One that was not tried has nothing but its `doubt`."""

    step: int
    text: str
    #: Its probability of having gone otherwise.
    doubt: float
    #: The chance that the score then changes.
    necessity: float | None = None
    #: The trace's score minus the mean score then, and the 95% interval of that.
    effect: float | None = None
    ci: tuple[float, float] | None = None
    #: The token that adds most to the effect, and the whole text that it leads to.
    rival: str | None = None
    rival_id: int | None = None
    rival_text: str | None = None

    @property
    def weight(self) -> float:
        return self.doubt * abs(self.effect or 0)


@dataclass(frozen=True)
class Explanation(Viewable):
    score: float
    #: The most decisive first, and those that were not tried last.
    steps: tuple[ExplainedStep, ...]
    #: How many were generated.
    tokens: int
    trace: Trace = field(repr=False, metadata=TRANSIENT)
    #: What was asked: the scorer's name, and the right answer if one was given.
    scorer: str = ""
    answer: str | None = None

    def shades(self) -> dict[int, int]:
        """For each step that was tried, from -3 to 3: how far its token lowered the score, or raised it."""
        tried = [step for step in self.steps if step.effect is not None]
        most = max((abs(step.effect or 0) for step in tried), default=0) or 1
        return {step.step: round(3 * (step.effect or 0) / most) for step in tried}
