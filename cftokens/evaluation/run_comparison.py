"""Two runs that exist already, row by row."""

import heapq
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein, Prefix

from cftokens.core.comparison import RowDifference, RunComparison
from cftokens.core.errors import InputError, warn
from cftokens.core.files import PathLike
from cftokens.core.keys import key_of
from cftokens.core.serialization import to_data
from cftokens.core.stored import read_run
from cftokens.core.trace import Trace
from cftokens.evaluation.statistics import Interval, difference_interval, limits_of

_LISTED = 20
_UNLIKE = (
    "The runs have different seeds, so their rows do not share noise.",
    "The runs have different couplings, so their rows do not share noise.",
    "The runs have different prompts under the same ids. That is part of what is being compared.",
)


def compare_runs(a: PathLike, b: PathLike, score: Callable[[Trace, str, str], float] | None) -> RunComparison:
    """`score` takes a row, and a text for its prompt with that text's reply."""
    first = {(str(trace.id), trace.sample): (_setting(trace), trace.text, trace.reply) for trace in read_run(a)}
    rows, unmatched, unlike = [], 0, set[str]()
    for trace in read_run(b):
        if (found := first.pop((str(trace.id), trace.sample), None)) is None:
            unmatched += 1
            continue
        setting, text, reply = found
        unlike.update(message for message, x, y in zip(_UNLIKE, setting, _setting(trace), strict=True) if x != y)
        score_a, score_b = (score(trace, text, reply), score(trace, trace.text, trace.reply)) if score else (None, None)
        distance = Levenshtein.normalized_distance(text, trace.text)
        parting = None if text == trace.text else Prefix.similarity(text, trace.text)
        texts = trace.prompt.question, text, trace.text
        rows.append(RowDifference(trace.id, trace.sample, *texts, distance, score_a, score_b, parting))
    if not rows:
        raise InputError(f"{a} and {b} have no prompt id and sample in common. Compare runs of one prompt file.")
    for message in (warnings := tuple(sorted(unlike))):
        warn(message)
    differing = [row for row in rows if row.text_a != row.text_b]
    divergences = [row.first_divergence or 0 for row in differing]
    difference, ci = _difference(rows) if score else (None, None)
    return RunComparison(
        rows=len(rows),
        unmatched=unmatched + len(first),
        identical=1 - len(differing) / len(rows),
        edit_distance=statistics.fmean(row.edit_distance for row in rows),
        first_divergence=statistics.median_low(divergences) if divergences else None,
        most_different=tuple(heapq.nlargest(_LISTED, differing, key=lambda row: row.gap)),
        difference=difference,
        ci=ci,
        warnings=warnings,
        names=(str(a), str(b)),
        every_row=tuple(rows),
    )


def _setting(trace: Trace) -> tuple[Any, ...]:
    first = (*trace.earlier, trace)[0]
    asked = [message.content for message in trace.prompt.messages if message.role != "assistant"]
    return trace.seed, trace.settings.coupling, key_of(to_data(first.prompt) | {"date": None}, asked)


def _difference(rows: list[RowDifference]) -> tuple[float, Interval | None]:
    by_prompt = defaultdict(list)
    for row in rows:
        by_prompt[row.id].append((row.score_a, row.score_b))
    tables = [np.array(pairs, dtype=float) for pairs in by_prompt.values()]
    span = 1 if limits_of(np.concatenate(tables)) == (0, 1) else None
    if len(set(map(len, tables))) > 1:  # an unfinished run: each prompt still counts once
        tables = [table.mean(0, keepdims=True) for table in tables]
    a, b = np.moveaxis(np.stack(tables), -1, 0)
    return difference_interval(a, b, span)
