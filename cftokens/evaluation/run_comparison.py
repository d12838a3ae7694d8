"""Two runs that exist already, row by row."""

import heapq
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace

from rapidfuzz.distance import Levenshtein, Prefix

from cftokens.base.errors import InputError, warn
from cftokens.base.files import PathLike
from cftokens.base.keys import key_of
from cftokens.base.results import Result
from cftokens.base.serialization import TRANSIENT, to_data
from cftokens.datasets.items import Item
from cftokens.evaluation.evidence import Doubt
from cftokens.evaluation.gates import GateOptions
from cftokens.evaluation.results import Evaluation, Gate, Group
from cftokens.evaluation.stored_scores import Place, Scored, StoredScores
from cftokens.options.settings import CHAT_LIMIT, RAW_LIMIT, SERVER_NOISE
from cftokens.records.changes import recorded_edit
from cftokens.records.stored import read_run
from cftokens.records.trace import CUT_OFF, ENDED_BY_SERVER, Trace
from cftokens.text.prompt import Prompt

_LISTED = 20
_OTHER_SEEDS = "The runs have different seeds, so their rows do not share noise."
_OTHER_COUPLINGS = "The runs have different couplings, so their rows do not share noise."
_SERVERS_NOISE = "A server sampled with its own noise, so the rows do not share noise."
_OTHER_PROMPTS = "The runs have different prompts under the same ids. That is part of what is being compared."
_GREEDY = "{} is greedy (temperature 0), so it shares no noise, and its samples of one prompt are copies."

Scores = tuple[float | None, float | None]
#: Takes a row, and then what one of the runs was asked there, its text and that text's reply.
Score = Callable[[Trace, str, str, str], float]


@dataclass(frozen=True)
class RowDifference:
    id: str | int | None
    sample: int | None
    prompt: str
    text_a: str
    text_b: str
    edit_distance: float
    score_a: float | None
    score_b: float | None
    first_divergence: int | None
    #: For a page, where the two runs asked differently: each one's whole prompt.
    prompts: tuple[Prompt, Prompt] | None = field(default=None, compare=False, repr=False, metadata=TRANSIENT)
    #: For a page: the edit that made the second text, in words.
    edit: str | None = field(default=None, compare=False, metadata=TRANSIENT)

    @classmethod
    def of(
        cls, id: str | int | None, sample: int | None, prompt: str, texts: tuple[str, str], scores: Scores
    ) -> "RowDifference":
        a, b = texts
        if a == b:
            return cls(id, sample, prompt, a, b, 0, *scores, None)
        return cls(id, sample, prompt, a, b, Levenshtein.normalized_distance(a, b), *scores, Prefix.similarity(a, b))

    @property
    def gap(self) -> tuple[float, float]:
        return abs((self.score_b or 0) - (self.score_a or 0)), self.edit_distance


@dataclass(frozen=True)
class RunComparison(Result):
    """Two runs, logs or tables, over the rows that both have."""

    rows: int
    unmatched: int
    #: The share of rows with equal texts. This and the next two are None if there are no texts.
    identical: float | None
    #: The mean over rows.
    edit_distance: float | None
    #: The median over the rows that differ.
    first_divergence: int | None
    most_different: tuple[RowDifference, ...] = ()
    #: With a scorer: the second run's mean score minus the first's, and its 95% interval.
    difference: float | None = None
    ci: tuple[float, float] | None = None
    #: Ways in which the runs are not alike enough to be compared so.
    warnings: tuple[str, ...] = ()
    #: With a scorer: each run's mean score. Each prompt counts once.
    mean_a: float | None = None
    mean_b: float | None = None
    #: With a scorer, as in an evaluation.
    ci_fixed: tuple[float, float] | None = None
    worse: int | None = None
    better: int | None = None
    gates: tuple[Gate, ...] = ()
    passed: bool = True
    groups: dict[str, Group] = field(default_factory=dict, hash=False)
    evaluation: Evaluation | None = field(default=None, compare=False, repr=False, metadata=TRANSIENT)
    #: For a view: the two files, all the rows, the first row of each run, and the second run's edits, commonest first.
    names: tuple[str, str] = field(default=("first", "second"), compare=False, metadata=TRANSIENT)
    every_row: tuple[RowDifference, ...] = field(default=(), compare=False, repr=False, metadata=TRANSIENT)
    first_rows: tuple[Trace, Trace] | None = field(default=None, compare=False, repr=False, metadata=TRANSIENT)
    edits: tuple[str, ...] = field(default=(), compare=False, metadata=TRANSIENT)

    @classmethod
    def of(cls, names: tuple[str, str], rows: list[RowDifference], unmatched: int) -> "RunComparison":
        divergences = [row.first_divergence for row in rows if row.first_divergence is not None]
        differing = (row for row in rows if any(row.gap))
        return cls(
            rows=len(rows),
            unmatched=unmatched,
            identical=1 - len(divergences) / len(rows),
            edit_distance=statistics.fmean(row.edit_distance for row in rows),
            first_divergence=statistics.median_low(divergences) if divergences else None,
            most_different=tuple(heapq.nlargest(_LISTED, differing, key=lambda row: row.gap)),
            names=names,
            every_row=tuple(rows),
        )

    def with_figures(self, evaluation: Evaluation) -> "RunComparison":
        (pair,), (a, b) = evaluation.pairs, evaluation.models
        figures = {name: getattr(pair, name) for name in ("difference", "ci", "ci_fixed", "worse", "better")}
        verdict = {name: getattr(evaluation, name) for name in ("gates", "passed", "groups")}
        return replace(self, mean_a=a.mean, mean_b=b.mean, evaluation=evaluation, **figures, **verdict)


@dataclass(frozen=True)
class _Kept:
    """What a comparison needs of a row. Whole traces would fill the memory."""

    seed: int
    coupling: str
    is_greedy: bool
    prompt: Prompt
    #: Stands for all that was asked, without the model's own earlier replies.
    asked: str
    #: The user's message in the first turn.
    question: str
    text: str
    reply: str
    edit: str | None
    #: Why its score would be no fair measurement.
    doubt: Doubt | None

    @classmethod
    def of(cls, trace: Trace) -> "_Kept":
        first_turn = trace.calls[0]
        messages = [message.content for message in trace.prompt.messages if message.role != "assistant"]
        return cls(
            seed=trace.seed,
            coupling=trace.settings.coupling,
            is_greedy=trace.settings.temperature == 0,
            prompt=trace.prompt,
            asked=key_of(to_data(first_turn.prompt) | {"date": None}, messages),
            question=first_turn.prompt.question,
            text=trace.text,
            reply=trace.reply,
            edit=recorded_edit(trace),
            doubt=next(filter(None, map(_doubt_of, trace.calls)), None),
        )


@dataclass(frozen=True)
class Scoring:
    """How runs are scored, and what is to be decided."""

    name: str
    score: Score
    #: Those of --prompts, by id.
    items: dict[str, Item]
    gates: GateOptions
    by: str | None

    def item(self, id: str) -> Item | None:
        return self.items.get(id) or self.items.get(id.rpartition("/")[2])  # a harness's ids are TASK/ID


def compare_runs(a: PathLike, b: PathLike, scoring: Scoring | None) -> RunComparison:
    of_a = {_place(trace): _Kept.of(trace) for trace in read_run(a)}
    of_b: dict[Place, _Kept] = {}
    rows: list[RowDifference] = []
    found_warnings: set[str] = set()
    first_of_b = None
    for trace in read_run(b):
        place = _place(trace)
        if place in of_b:
            continue
        row_b = of_b[place] = _Kept.of(trace)
        if place in of_a:
            first_of_b = first_of_b or trace
            found_warnings.update(_warnings(of_a[place], row_b, str(a), str(b)))
            rows.append(_row_difference(of_a[place], row_b, trace, scoring.score if scoring else None))
    if first_of_b is None:
        raise InputError(f"{a} and {b} have no prompt id and sample in common. Compare runs of one prompt file.")
    first_of_a = next(trace for trace in read_run(a) if _place(trace) == _place(first_of_b))
    warnings = tuple(sorted(found_warnings))
    for message in warnings:
        warn(message)

    comparison = RunComparison.of((str(a), str(b)), rows, len(of_a) + len(of_b) - 2 * len(rows))
    edits = tuple(edit for edit, _ in Counter(row.edit for row in rows if row.edit).most_common())
    comparison = replace(comparison, warnings=warnings, first_rows=(first_of_a, first_of_b), edits=edits)
    if scoring is None:
        return comparison
    return comparison.with_figures(
        _stored_scores(comparison, (of_a, of_b), scoring).evaluation(scoring.gates, scoring.by)
    )


def _stored_scores(comparison: RunComparison, runs: tuple[dict[Place, _Kept], ...], scoring: Scoring) -> StoredScores:
    """A row that only one run has is not scored, so it is in doubt for both."""
    of_a, of_b = runs
    scores: tuple[dict[Place, Scored], dict[Place, Scored]] = {}, {}
    for row in comparison.every_row:
        place = str(row.id), row.sample or 0
        if scoring.gates.has_gates and not scoring.items and of_a[place].question != of_b[place].question:
            raise InputError(
                f"The runs ask different things under the id {row.id!r}, so their rows may not belong together."
                " Give the file that made both with --prompts."
            )
        scores[0][place] = Scored(row.score_a, of_a[place].doubt)
        scores[1][place] = Scored(row.score_b, of_b[place].doubt)
    items: dict[str, tuple[Item, Hashable]] = {}
    for (id, _), kept in (of_b | of_a).items():
        items[id] = scoring.item(id) or Item(id, kept.question), kept.asked
    planned = [*of_a, *of_b]
    if scoring.items.keys() & items.keys():  # both runs may have stopped short
        planned += [(id, 0) for id in scoring.items if id not in items]
        items = {id: (item, id) for id, item in scoring.items.items()} | items
    is_greedy = all(kept.is_greedy for run in runs for kept in run.values())
    shares_noise = not {_OTHER_SEEDS, _OTHER_COUPLINGS, _SERVERS_NOISE}.intersection(comparison.warnings)
    return StoredScores(comparison.names, scores, items, scoring.name, planned, is_greedy, shares_noise)


def _doubt_of(call: Trace) -> Doubt | None:
    """A trace holds its limit, and does not say who set it."""
    if call.finish_reason in ENDED_BY_SERVER:
        return Doubt.ENDED_BY_SERVER
    is_default = call.settings.max_new_tokens in (CHAT_LIMIT, RAW_LIMIT)
    return Doubt.PERHAPS_CUT_OFF if is_default and call.finish_reason in CUT_OFF else None


def _place(trace: Trace) -> Place:
    return str(trace.id), trace.sample or 0


def _warnings(a: _Kept, b: _Kept, name_a: str, name_b: str) -> Iterator[str]:
    if a.seed != b.seed:
        yield _OTHER_SEEDS
    if SERVER_NOISE in (a.coupling, b.coupling):
        yield _SERVERS_NOISE
    elif a.coupling != b.coupling:
        yield _OTHER_COUPLINGS
    if a.asked != b.asked:
        yield _OTHER_PROMPTS
    if a.is_greedy:
        yield _GREEDY.format(name_a)
    if b.is_greedy:
        yield _GREEDY.format(name_b)


def _row_difference(a: _Kept, b: _Kept, trace: Trace, score: Score | None) -> RowDifference:
    """`trace` is the second run's."""
    scores = (
        (score(trace, a.question, a.text, a.reply), score(trace, b.question, b.text, b.reply))
        if score
        else (None, None)
    )
    row = RowDifference.of(trace.id, trace.sample, trace.prompt.question, (a.text, b.text), scores)
    prompts = None if a.prompt.asks_the_same(b.prompt) else (a.prompt, b.prompt)
    return replace(row, prompts=prompts, edit=None if b.edit == a.edit else b.edit)
