"""What an audit found."""

from dataclasses import dataclass, field

from cftokens.base.results import Viewable
from cftokens.base.serialization import TRANSIENT


@dataclass(frozen=True)
class Misfit:
    """A token of a text that the model found unlikely."""

    #: The record's id, and the token's number in its text.
    record: str | int
    step: int
    token: str
    #: Under the sampling settings. For greedy texts it is at temperature 1.
    probability: float
    #: The token that the model found likeliest there.
    expected: str
    #: For a view: the end of the text before it.
    before: str = field(default="", metadata=TRANSIENT)


@dataclass(frozen=True)
class Audit(Viewable):
    model: str
    #: The verdict at 5%.
    consistent: bool
    p_value: float
    #: What the verdict rests on.
    texts: int
    tokens: int
    #: The model, a rival, or the model with other settings, such as "temperature 0.88".
    best_fit: str
    #: The alternatives that these texts rule out.
    ruled_out: tuple[str, ...]
    #: Of sampled texts: a rival whose KL a token is this or more would probably have been told from the model.
    detectable_kl: float | None
    #: Of greedy texts: at how many steps the token was not the model's best, and how many would have failed the audit.
    strays: int | None
    detectable_strays: int | None
    #: If the file has logprobs: their mean absolute error, the KL a token, whether they were taken as `raw` or as
    #: `after_temperature`, and how many are off by more than rounding.
    logprob_error: float | None
    kl: float | None
    logprobs_taken_as: str | None
    logprob_strays: int | None
    #: The least likely first.
    worst: tuple[Misfit, ...]
    #: How many texts were left out, since their prompt had one already.
    repeats: int = 0
    #: How many texts came without their token ids.
    split_by_us: int = 0
