"""What an evaluation found: each model's mean, each pair's difference, and what coupling bought."""

import datetime
import math
from dataclasses import dataclass, field
from typing import Any

import orjson

from cftokens.base.results import Viewable
from cftokens.base.serialization import SPARSE, TRANSIENT, to_data
from cftokens.datasets.text_table import TextTable
from cftokens.evaluation.evidence import Evidence
from cftokens.evaluation.history import ArmEntry, ChangeEntry, Entry
from cftokens.evaluation.intervals import ALPHA, Estimate, Interval, excludes_zero
from cftokens.records.trace import Trace

FORMAT = 1


@dataclass(frozen=True)
class ModelScore:
    name: str
    mean: float
    ci: Interval | None
    rank: int
    #: The shares of outputs that were cut off, and in which the scorer found no answer.
    truncated: float = 0
    unanswered: float | None = None
    #: How it differs from the first arm, in words.
    changes: tuple[str, ...] = ()
    #: With a judge: the share of its comparisons with the other arms that it won. A tie counts as half.
    win_rate: float | None = None
    #: Of a program's episodes: the share in which it failed.
    failed: float | None = field(default=None, metadata=SPARSE)
    #: The share of its rows that are no fair measurement, and so count against a pass.
    unknown: float = 0
    #: The share of its tool calls that parse, name a tool and fit its schema. None if it made none.
    valid_calls: float | None = None
    #: For a page: the arm's first text, which tells its model, settings and prompt, and the seed of the whole arm.
    first_trace: Trace | None = field(default=None, metadata=TRANSIENT, repr=False, compare=False)
    seed: int | None = field(default=None, metadata=TRANSIENT, repr=False, compare=False)
    #: For the history: its model's.
    revision: str | None = field(default=None, metadata=TRANSIENT, repr=False, compare=False)
    #: For a page: the command of the arm's program, if it runs one.
    program: str | None = field(default=None, metadata=TRANSIENT, repr=False, compare=False)


@dataclass(frozen=True)
class ErrorPoint:
    """The standard error of the mean difference, given this many samples per prompt."""

    samples: int
    coupled: float
    independent: float


@dataclass(frozen=True)
class Example:
    """A prompt on which two models differ, and the sample that shows it best."""

    id: str | int
    prompt: str
    mean_a: float
    mean_b: float
    sample: int
    text_a: str
    text_b: str
    answer: str | None = None
    #: The arm whose text a judge preferred.
    winner: str | None = None
    #: For a page: the two texts without their thinking, where the texts themselves may not show where that ends.
    replies: tuple[str | None, ...] = field(default=(None, None), metadata=TRANSIENT, repr=False, compare=False)


@dataclass(frozen=True)
class CutOff:
    """An output that reached a limit before it ended."""

    arm: str
    id: str | int
    sample: int
    text: str


@dataclass(frozen=True)
class Judgement:
    """How often b wins, ties and loses against a. `ci` is the interval for win minus loss."""

    win: float
    tie: float
    loss: float
    ci: Interval | None


@dataclass(frozen=True)
class Cross:
    """The difference, estimated with the help of the probabilities that the arms give to each other's texts."""

    difference: float
    ci: Interval | None
    variance_ratio: float | None
    ci_fixed: Interval | None = None


@dataclass(frozen=True)
class LengthChange:
    """How many more tokens b writes than a, as a share of a's."""

    difference: float
    ci: Interval | None


@dataclass(frozen=True)
class Pair:
    """Two arms. `difference` is the mean of b minus the mean of a.

    `ci` is its interval on prompts like these, and `ci_fixed` its interval on exactly these prompts.
    """

    a: str
    b: str
    difference: float
    ci: Interval | None
    variance_ratio: float | None
    variance_ratio_ci: Interval | None
    samples_saved: float | None
    identical: float
    error_curve: tuple[ErrorPoint, ...]
    most_different: tuple[Example, ...] = ()
    judge: Judgement | None = None
    #: The blend of cross-scoring and the paired difference, or why there is none.
    cross: Cross | None = None
    cross_reason: str | None = None
    kl: float | None = None
    kl_ci: Interval | None = None
    flip_rate: float | None = None
    ci_fixed: Interval | None = None
    #: Whether the difference stands after Holm's correction for the number of pairs, and of groups. Ranks follow this.
    clear: bool = False
    #: Whether both arms used our noise. If not, there are no figures of what that saved.
    shared_noise: bool = True
    length_change: LengthChange | None = None
    #: On how many prompts b is behind a, and ahead of it. None if there is neither a scorer nor a judge.
    worse: int | None = None
    better: int | None = None
    #: For a page: every prompt on which b is behind.
    worse_prompts: tuple[Example, ...] = field(default=(), metadata=TRANSIENT, repr=False, compare=False)
    #: What ranks go by: `best`, or wins minus losses where a judge ranks the arms.
    estimate: Estimate = field(metadata=TRANSIENT, repr=False, compare=False, kw_only=True)
    #: Against the first arm: what a gate on the score goes by.
    evidence: Evidence | None = field(default=None, metadata=TRANSIENT, repr=False, compare=False)
    kl_estimate: Estimate | None = field(default=None, metadata=TRANSIENT, repr=False, compare=False)
    ends_alike: bool = field(default=True, metadata=TRANSIENT, repr=False, compare=False)

    @property
    def best(self) -> tuple[float, Interval | None]:
        """The better-founded difference and its interval."""
        return (self.cross.difference, self.cross.ci) if self.cross and self.cross.ci else (self.difference, self.ci)

    def best_error(self, samples: int) -> float:
        """Its standard error on these prompts, given so many samples of each. 0 if that is not known."""
        ratio = self.cross.variance_ratio if self.cross else self.variance_ratio
        return self.error_curve[0].independent * math.sqrt(ratio / samples) if ratio and self.error_curve else 0

    @property
    def differs(self) -> bool:
        return excludes_zero(self.best[1])

    @property
    def saving_is_known(self) -> bool:
        return self.variance_ratio_ci is not None

    @property
    def verdict(self) -> str:
        """How many samples shared noise and cross-scoring saved together."""
        if not self.shared_noise:
            return "The arms did not share their noise. The intervals hold all the same, but may be wider."
        if self.variance_ratio is None or self.variance_ratio_ci is None:
            cause = "too few scores varied" if self.error_curve else "that takes 2 samples a prompt"
            return f"The saving over two independent runs cannot be measured: {cause}."
        if self.cross and self.cross.variance_ratio:
            ratio = self.cross.variance_ratio
            is_measurable = abs(ratio - 1) > 0.1
        else:
            ratio = self.variance_ratio
            is_measurable = not self.variance_ratio_ci[0] <= 1 <= self.variance_ratio_ci[1]
        if ratio == 0:
            return "The scores varied from sample to sample, but their difference never did."
        if not is_measurable:
            return "This study saved no measurable number of samples over two independent runs."
        if ratio > 1:
            return f"Two independent runs would need only {1 / ratio:.0%} of the samples for the same sampling error."
        times = "over 100" if ratio < 0.01 else f"{1 / ratio:.1f}"
        return f"Two independent runs would need {times} times as many samples for the same sampling error."


@dataclass(frozen=True)
class Gate:
    arm: str
    #: max_drop or max_kl.
    option: str
    limit: float
    #: passed, worse or undecided.
    outcome: str
    message: str
    #: Whether it is undecided for a reason that more rows would not mend.
    is_stuck: bool = field(default=False, metadata=TRANSIENT, repr=False, compare=False)


@dataclass(frozen=True)
class Figures:
    """The arms and their pairs, on some prompts and by one measure."""

    prompts: int
    models: tuple[ModelScore, ...]
    pairs: tuple[Pair, ...]


@dataclass(frozen=True)
class Group(Figures):
    """The figures of the prompts that share a value in one column."""

    metrics: dict[str, Figures] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Evaluation(Viewable):
    scorer: str
    coupling: str
    prompts: int
    samples: int
    models: tuple[ModelScore, ...]
    pairs: tuple[Pair, ...]
    gates: tuple[Gate, ...] = ()
    #: The first few of each arm's.
    cut_off: tuple[CutOff, ...] = ()
    #: The level of every interval.
    confidence: float = 1 - ALPHA
    #: Whether the gates went by the intervals for exactly these prompts.
    fixed_prompts: bool = False
    #: scorer, or judge if there is no scorer, or kl if there is neither.
    ranked_by: str = "scorer"
    #: Why a sequential study ended: decided, margin, needs_prompts, undecidable, exhausted or interrupted.
    stopped: str | None = None
    #: The same in words, with how many rows it took.
    stop_message: str | None = field(default=None, metadata=TRANSIENT, repr=False)
    #: Whether the scores' range is known. If not, the intervals go by the range that was seen.
    has_known_range: bool = field(default=True, metadata=TRANSIENT, repr=False)
    #: The column whose values `groups` goes by.
    by: str | None = None
    groups: dict[str, Group] = field(default_factory=dict, hash=False)
    #: For a study that stopped early: how many prompts the file has, and the groups of which none was run.
    planned_prompts: int = field(default=0, metadata=TRANSIENT, repr=False, compare=False)
    groups_not_run: tuple[str, ...] = field(default=(), metadata=TRANSIENT, repr=False, compare=False)
    metrics: dict[str, Figures] = field(default_factory=dict, hash=False)
    table: TextTable | None = field(default=None, metadata=TRANSIENT, repr=False, compare=False)
    #: For a page: the folder's finished evaluations, this one last.
    history: tuple[Entry, ...] = field(default=(), metadata=TRANSIENT, repr=False, compare=False)

    @property
    def passed(self) -> bool:
        return all(gate.outcome == "passed" for gate in self.gates)

    @property
    def alpha(self) -> float:
        return round(1 - self.confidence, 15)

    @property
    def baseline_pairs(self) -> tuple[Pair, ...]:
        """Each arm against the first."""
        return self.pairs[: len(self.models) - 1]

    @property
    def shown_pairs(self) -> tuple[Pair, ...]:
        """What views show: with more than three arms, each against the first."""
        return self.pairs if len(self.models) <= 3 else self.baseline_pairs

    @property
    def gates_by_outcome(self) -> list[Gate]:
        """The worst first."""
        return sorted(self.gates, key=lambda gate: ("worse", "undecided", "passed").index(gate.outcome))

    @property
    def leading_pairs(self) -> list[Pair]:
        """The pairs that views show, those of the arms that failed first."""
        failed = [gate.arm for gate in self.gates_by_outcome if gate.outcome != "passed"]
        first = [next(pair for pair in self.baseline_pairs if pair.b == arm) for arm in dict.fromkeys(failed)]
        return first + [pair for pair in self.shown_pairs if not any(pair is one for one in first)]

    def entry(self) -> Entry:
        """Its line of the folder's history."""
        arms = [ArmEntry(model.name, model.revision, self.mean_of(model)) for model in self.models]
        changes = []
        for pair in self.baseline_pairs:
            if self.ranked_by == "kl":
                changes.append(ChangeEntry(pair.b, None, None, pair.kl, pair.kl_ci))
            else:
                changes.append(
                    ChangeEntry(pair.b, float(pair.estimate.mean), self.interval_of(pair), pair.kl, pair.kl_ci)
                )
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        scorer = self.scorer if self.ranked_by == "scorer" else self.ranked_by
        verdict = self.gates_by_outcome[0].outcome if self.gates else None
        return Entry(now, scorer, self.prompts, self.samples, arms, changes, verdict, self.passed)

    def mean_of(self, model: ModelScore) -> float | None:
        return model.mean if self.ranked_by == "scorer" else None

    def interval_of(self, pair: Pair) -> Interval | None:
        """The interval that gates go by."""
        return pair.estimate.interval(self.alpha, self.fixed_prompts)

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each text, as in scores.csv."""
        assert self.table, "`evaluate` gives every result a table"
        return self.table.to_pandas()

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, in which a figure that cannot be had is None."""
        data = {"format": FORMAT, **to_data(self), "passed": self.passed}
        for pair, pair_data in zip(self.pairs, data["pairs"], strict=True):
            pair_data["verdict"] = pair.verdict
        return orjson.loads(orjson.dumps(data))
