"""Comparing what is stored. No model is loaded."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Unpack, overload

from cftokens.api.keywords import FileKeywords
from cftokens.base.errors import InputError
from cftokens.base.files import PathLike
from cftokens.datasets.items import Item
from cftokens.datasets.prompts import read_prompts
from cftokens.evaluation.run_comparison import RunComparison, Score, compare_runs
from cftokens.options.prompt_file import FileOptions
from cftokens.records.comparison import Comparison
from cftokens.records.episode import Episode
from cftokens.records.episode_changes import episode_changes
from cftokens.records.episode_comparison import EpisodeComparison
from cftokens.records.stored import EpisodeLike, TraceLike, as_stored, is_run
from cftokens.records.trace import Trace
from cftokens.scoring.scorers import make_scorer
from cftokens.scoring.trial import try_scorer
from cftokens.text.prompt import Prompt

Compared = Comparison | RunComparison


@overload
def compare(a: Episode, b: EpisodeLike) -> EpisodeComparison: ...


@overload
def compare(
    a: Trace,
    b: TraceLike,
    *,
    scorer: str | Callable[..., Any] | None = None,
    prompts: PathLike | Iterable[Any] | None = None,
    **options: Unpack[FileKeywords],
) -> Comparison: ...


@overload
def compare(
    a: PathLike,
    b: TraceLike,
    *,
    scorer: str | Callable[..., Any] | None = None,
    prompts: PathLike | Iterable[Any] | None = None,
    **options: Unpack[FileKeywords],
) -> Compared: ...


@overload
def compare(
    a: TraceLike,
    b: TraceLike,
    third: TraceLike,
    /,
    *more: TraceLike,
    scorer: str | Callable[..., Any] | None = None,
    prompts: PathLike | Iterable[Any] | None = None,
    **options: Unpack[FileKeywords],
) -> list[Compared]: ...


def compare(
    a: TraceLike | Episode,
    b: TraceLike | Episode,
    *more: TraceLike,
    scorer: str | Callable[..., Any] | None = None,
    prompts: PathLike | Iterable[Any] | None = None,
    **options: Unpack[FileKeywords],
) -> Compared | EpisodeComparison | Sequence[Compared | EpisodeComparison]:
    """Compare two traces, two episodes, or two whole runs row by row. More give a list, each against the first.

    Runs can be scored. `prompts` gives the scorer their answers, and `options` say how to read it.
    """
    if scorer is None and (prompts is not None or options):
        raise InputError("--prompts and its options give a scorer the answers. Add a --scorer, or drop them.")
    score = None if scorer is None else _scoring(scorer, prompts, options)
    results = [_compared(a, other, score) for other in (b, *more)]
    return results if more else results[0]


def _compared(a: TraceLike | Episode, b: TraceLike | Episode, score: Score | None) -> Compared | EpisodeComparison:
    runs = [one for one in (a, b) if not isinstance(one, Trace | Episode) and is_run(one)]
    if len(runs) == 2:
        return compare_runs(runs[0], runs[1], score)
    a, b = (one if one in runs else as_stored(one) for one in (a, b))  # a file that is neither is named first
    if score:
        raise InputError("--scorer compares runs, and these are single traces. Drop it.")
    a, b = as_stored(a), as_stored(b)
    if isinstance(a, Trace) and isinstance(b, Trace):
        return Comparison(a, b)
    if isinstance(a, Episode) and isinstance(b, Episode):
        return EpisodeComparison(a, replace(b, changes=episode_changes(a, b) or b.changes))
    raise InputError("An episode cannot be compared with one text. Name one of its calls, as in episode.json#0.")


def _scoring(scorer: Any, prompts: Any, options: FileKeywords) -> Score:
    items = {} if prompts is None else {str(item.id): item for item in read_prompts(prompts, FileOptions.of(options))}
    score = make_scorer(scorer, list(items.values()))
    try_scorer(scorer if isinstance(scorer, str) else None, list(items.values()))

    def scored(row: Trace, asked: str, text: str, reply: str) -> float:
        item = items.get(str(row.id)) or items.get(str(row.id).rpartition("/")[2])  # a harness's ids are TASK/ID
        if items and not item:
            raise InputError(f"--prompts has no prompt with the id {row.id!r}. Give the file that made the runs.")
        if item and not _is_prompt_of(item, asked):
            raise InputError(
                f"The prompt with the id {row.id!r} in --prompts is not the one that the runs answered."
                " Give the file as it was when they were made, with the same options."
            )
        try:
            return score(
                text, replace(item or Item(row.id or 0, row.prompt.text, row.stats.get("answer")), reply=reply)
            )
        except InputError:
            raise InputError("A run holds no answers, and this scorer needs them. Add --prompts FILE.") from None

    return scored


def _is_prompt_of(item: Item, asked: str) -> bool:
    """A run may have put a template around the file's prompt, or have left out the options that follow it."""
    question = Prompt.of(item.messages).question
    if item.letter:
        question = question.partition("\nA. ")[0]
    return bool(re.search(rf"(?<!\w){re.escape(' '.join(question.split()))}(?!\w)", " ".join(asked.split())))
