"""Two runs that exist already, row by row."""

import heapq
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from rapidfuzz.distance import Levenshtein, Prefix

from cftokens.base.errors import InputError, warn
from cftokens.base.files import PathLike
from cftokens.base.keys import key_of
from cftokens.base.results import Result
from cftokens.base.serialization import TRANSIENT, to_data
from cftokens.evaluation.intervals import Scale
from cftokens.options.settings import SERVER_NOISE
from cftokens.records.changes import recorded_edit
from cftokens.records.stored import read_run
from cftokens.records.trace import Trace
from cftokens.text.prompt import Prompt

_LISTED = 20
_OTHER_SEEDS = "The runs have different seeds, so their rows do not share noise."
_OTHER_COUPLINGS = "The runs have different couplings, so their rows do not share noise."
_SERVERS_NOISE = "A server sampled with its own noise, so the rows do not share noise."
_OTHER_PROMPTS = "The runs have different prompts under the same ids. That is part of what is being compared."
_GREEDY = "{} is greedy (temperature 0), so it shares no noise, and its samples of one prompt are copies."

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

    @property
    def gap(self) -> tuple[float, float]:
        return abs((self.score_b or 0) - (self.score_a or 0)), self.edit_distance


@dataclass(frozen=True)
class RunComparison(Result):
    """Two runs, over the rows that both have."""

    rows: int
    unmatched: int
    #: The share of rows with equal texts.
    identical: float
    #: The mean over rows.
    edit_distance: float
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
    #: For a view: the two files, all the rows, the first row of each run, and the second run's edits, commonest first.
    names: tuple[str, str] = field(default=("first", "second"), compare=False, metadata=TRANSIENT)
    every_row: tuple[RowDifference, ...] = field(default=(), compare=False, repr=False, metadata=TRANSIENT)
    first_rows: tuple[Trace, Trace] | None = field(default=None, compare=False, repr=False, metadata=TRANSIENT)
    edits: tuple[str, ...] = field(default=(), compare=False, metadata=TRANSIENT)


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
        )


def compare_runs(a: PathLike, b: PathLike, score: Score | None) -> RunComparison:
    waiting = {_place(trace): _Kept.of(trace) for trace in read_run(a)}
    rows: list[RowDifference] = []
    found_warnings: set[str] = set()
    only_in_b = 0
    first_of_b = None
    for trace in read_run(b):
        row_a = waiting.pop(_place(trace), None)
        if row_a is None:
            only_in_b += 1
            continue
        first_of_b = first_of_b or trace
        row_b = _Kept.of(trace)
        found_warnings.update(_warnings(row_a, row_b, str(a), str(b)))
        rows.append(_row_difference(row_a, row_b, trace, score))
    if first_of_b is None:
        raise InputError(f"{a} and {b} have no prompt id and sample in common. Compare runs of one prompt file.")
    first_of_a = next(trace for trace in read_run(a) if _place(trace) == _place(first_of_b))
    warnings = tuple(sorted(found_warnings))
    for message in warnings:
        warn(message)

    differing = [row for row in rows if row.text_a != row.text_b]
    divergences = [row.first_divergence or 0 for row in differing]
    edits = Counter(row.edit for row in rows if row.edit)
    comparison = RunComparison(
        rows=len(rows),
        unmatched=only_in_b + len(waiting),
        identical=1 - len(differing) / len(rows),
        edit_distance=statistics.fmean(row.edit_distance for row in rows),
        first_divergence=statistics.median_low(divergences) if divergences else None,
        most_different=tuple(heapq.nlargest(_LISTED, differing, key=lambda row: row.gap)),
        warnings=warnings,
        names=(str(a), str(b)),
        every_row=tuple(rows),
        first_rows=(first_of_a, first_of_b),
        edits=tuple(edit for edit, _ in edits.most_common()),
    )
    return _with_scores(comparison) if score else comparison


def _place(trace: Trace) -> tuple[str, int | None]:
    return str(trace.id), trace.sample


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
    return RowDifference(
        id=trace.id,
        sample=trace.sample,
        prompt=trace.prompt.question,
        text_a=a.text,
        text_b=b.text,
        edit_distance=Levenshtein.normalized_distance(a.text, b.text),
        score_a=score(trace, a.question, a.text, a.reply) if score else None,
        score_b=score(trace, b.question, b.text, b.reply) if score else None,
        first_divergence=None if a.text == b.text else Prefix.similarity(a.text, b.text),
        prompts=None if a.prompt.asks_the_same(b.prompt) else (a.prompt, b.prompt),
        edit=None if b.edit == a.edit else b.edit,
    )


def _with_scores(comparison: RunComparison) -> RunComparison:
    by_prompt = defaultdict(list)
    for row in comparison.every_row:
        by_prompt[row.id].append((row.score_a, row.score_b))
    tables = [np.array(pairs, dtype=float) for pairs in by_prompt.values()]
    scale = Scale(np.concatenate(tables).T)
    if len(set(map(len, tables))) > 1:  # an unfinished run: each prompt still counts once
        tables = [table.mean(0, keepdims=True) for table in tables]
    a, b = np.moveaxis(np.stack(tables), -1, 0)
    change = scale.difference(b - a, (0, 1))
    difference, ci = float(change.mean), change.interval()
    return replace(comparison, difference=difference, ci=ci, mean_a=float(a.mean()), mean_b=float(b.mean()))
