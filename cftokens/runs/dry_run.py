"""What a run or an evaluation would do."""

from dataclasses import dataclass

from cftokens.base.results import Result


@dataclass(frozen=True)
class ArmPreview:
    name: str
    #: The first prompt, as this arm's model will see it.
    prompt: str
    #: The rows that it has still to make, and the forecast for them.
    missing: int
    seconds: float
    #: How many rows were tried, and how many of them reached the limit of their length.
    trial_rows: int
    cut_off: int
    #: Of a server: the forecast of its requests for these rows, and of the tokens that it reads and writes.
    #: The tokens are None if it does not count them.
    requests: int | None = None
    prompt_tokens: int | None = None
    tokens: int | None = None


@dataclass(frozen=True)
class Limits:
    """The values of --max-drop that a study of this size can decide."""

    #: How many independent prompts the file has.
    clusters: int
    #: Below this no arm can pass, even if no score changes.
    smallest: float
    #: At this an equally good arm passes four times in five, if a tenth of the scores change.
    usual: float


@dataclass(frozen=True)
class DryRun(Result):
    prompts: int
    #: Of the first prompt: its id, the user's further turns, and its answer.
    id: str | int
    later: tuple[str, ...]
    answer: str | None
    #: What was inferred about the file's layout.
    notes: tuple[str, ...]
    unused_columns: tuple[str, ...]
    #: Over all arms: the rows of the whole job, those still to make, and the forecast for them.
    total: int
    missing: int
    seconds: float
    #: Whether a trial was ended early. The forecast then has its unfinished texts run to the limit.
    assumes_limit: bool
    arms: tuple[ArmPreview, ...]
    #: Of an evaluation.
    limits: Limits | None = None
