"""How far each part of a prompt decided a text."""

from dataclasses import dataclass, field

from cftokens.base.results import Viewable
from cftokens.base.serialization import TRANSIENT
from cftokens.records.trace import Trace


@dataclass(frozen=True)
class ExplainedPart:
    """What happens when this part is taken out of the prompt."""

    #: Its place among the parts, in the order of the prompt.
    part: int
    #: The number of the message in which it starts.
    message: int
    text: str
    #: How far the text's log probability falls, in nats. Below 0, the text is likelier without the part.
    logprob_drop: float
    #: What the model writes instead, under the same noise. None if Ctrl-C came first.
    counterfactual_text: str | None = None
    #: Whether the budget ended that text early. Then it is not scored.
    cut_off: bool = False
    #: The text's score minus that of the counterfactual text. None without a scorer.
    effect: float | None = None


@dataclass(frozen=True)
class PromptExplanation(Viewable):
    #: None without a scorer.
    score: float | None
    #: The largest drop first.
    parts: tuple[ExplainedPart, ...]
    #: How many sentences the prompt has. If there are fewer parts, some hold several sentences.
    sentences: int
    #: How many were generated.
    tokens: int
    trace: Trace = field(repr=False, metadata=TRANSIENT)
    #: How many parts the prompt was cut into. After Ctrl-C, `parts` may hold fewer.
    planned: int = field(repr=False, metadata=TRANSIENT)
    #: What gave the score, for a view to name.
    scorer: str = field(default="", metadata=TRANSIENT)
    answer: str | None = field(default=None, metadata=TRANSIENT)
