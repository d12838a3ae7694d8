"""Comparing what is stored. No model is loaded."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Unpack, overload

from cftokens.api.keywords import CompareKeywords
from cftokens.base import files
from cftokens.base.errors import InputError
from cftokens.base.files import PathLike
from cftokens.base.outputs import refuse_replacing
from cftokens.datasets.items import Item
from cftokens.datasets.prompts import read_prompts
from cftokens.evaluation.compare_options import CompareOptions
from cftokens.evaluation.log_comparison import compare_logs
from cftokens.evaluation.run_comparison import RunComparison, Scoring, compare_runs
from cftokens.options.prompt_file import FileOptions
from cftokens.records.comparison import Comparison
from cftokens.records.episode import Episode
from cftokens.records.episode_changes import episode_changes
from cftokens.records.episode_comparison import EpisodeComparison
from cftokens.records.stored import EpisodeLike, TraceLike, as_stored, is_foreign, is_run
from cftokens.records.trace import Trace
from cftokens.report.markdown import to_markdown
from cftokens.report.outlines import outline_of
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
    **options: Unpack[CompareKeywords],
) -> Comparison: ...


@overload
def compare(
    a: PathLike,
    b: TraceLike,
    *,
    scorer: str | Callable[..., Any] | None = None,
    prompts: PathLike | Iterable[Any] | None = None,
    **options: Unpack[CompareKeywords],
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
    **options: Unpack[CompareKeywords],
) -> list[Compared]: ...


def compare(
    a: TraceLike | Episode,
    b: TraceLike | Episode,
    *more: TraceLike,
    scorer: str | Callable[..., Any] | None = None,
    prompts: PathLike | Iterable[Any] | None = None,
    **options: Unpack[CompareKeywords],
) -> Compared | EpisodeComparison | Sequence[Compared | EpisodeComparison]:
    """Compare two traces, episodes, runs, logs or tables. More give a list, each against the first.

    Runs can be scored. `prompts` gives the scorer their answers, and the options of a prompt file say how to read it.
    Logs of lm-eval and Inspect, and tables with `id` and `score`, have scores already. `max_drop` makes it a gate.
    """
    given = CompareOptions.of(options, FileOptions)
    file = FileOptions(**FileOptions.among(options))
    if given.markdown is not None:
        refuse_replacing([given.markdown], [a, b, *more, scorer, prompts])
        files.check_writable(given.markdown)
    results: list[Any]
    if any(map(is_foreign, (a, b, *more))):
        results = [_logs_compared(a, other, scorer, prompts, file, given) for other in (b, *more)]
    else:
        scoring = _scoring(scorer, prompts, file, given)
        results = [_compared(a, other, scoring) for other in (b, *more)]
    if given.markdown is not None:
        files.write_atomically(given.markdown, "\n".join(to_markdown(outline_of(one)) for one in results).encode())
    return results if more else results[0]


def _logs_compared(
    a: Any, b: Any, scorer: Any, prompts: Any, file: FileOptions, given: CompareOptions
) -> RunComparison:
    foreign, other = (a, b) if is_foreign(a) else (b, a)
    if not is_foreign(other):
        if not is_run(other):
            as_stored(other)
        raise InputError(f"{foreign} is not a trace or a run, and the other one is. Compare two of one kind.")
    if scorer is not None or prompts is not None or file.limit:
        raise InputError("--scorer, --prompts and --limit are for runs. A log or a table has its scores: drop them.")
    return compare_logs(a, b, given.score_column, file, given.gates, given.by)


def _compared(a: TraceLike | Episode, b: TraceLike | Episode, scoring: Scoring | None) -> Compared | EpisodeComparison:
    runs = [one for one in (a, b) if not isinstance(one, Trace | Episode) and is_run(one)]
    if len(runs) == 2:
        return compare_runs(runs[0], runs[1], scoring)
    a, b = (one if one in runs else as_stored(one) for one in (a, b))  # a file that is neither is named first
    if scoring:
        raise InputError("--scorer compares runs, and these are single traces. Drop it.")
    a, b = as_stored(a), as_stored(b)
    if isinstance(a, Trace) and isinstance(b, Trace):
        return Comparison(a, b)
    if isinstance(a, Episode) and isinstance(b, Episode):
        return EpisodeComparison(a, replace(b, changes=episode_changes(a, b) or b.changes))
    raise InputError("An episode cannot be compared with one text. Name one of its calls, as in episode.json#0.")


def _scoring(scorer: Any, prompts: Any, file: FileOptions, given: CompareOptions) -> Scoring | None:
    if given.score_column is not None:
        raise InputError("--score-column picks one of a log's scores. For runs, give a --scorer.")
    if scorer is None:
        if prompts is not None or file != FileOptions():
            raise InputError("--prompts and its options give a scorer the answers. Add a --scorer, or drop them.")
        if given != CompareOptions(markdown=given.markdown):
            raise InputError("--max-drop, --by and their like are about scores. Compare runs with a --scorer, or logs.")
        return None
    if prompts is None and (given.by or given.cluster):
        raise InputError("--by and --cluster name a column of the prompts. Give their file with --prompts.")
    every = [] if prompts is None else read_prompts(prompts, file)
    items = {str(item.id): item for item in every}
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

    name = scorer if isinstance(scorer, str) else getattr(scorer, "__name__", type(scorer).__name__)
    return Scoring(name, scored, {str(item.id): item for item in every[: file.limit]}, given.gates, given.by)


def _is_prompt_of(item: Item, asked: str) -> bool:
    """A run may have put a template around the file's prompt, or have left out the options that follow it."""
    question = Prompt.of(item.messages).question
    if item.letter:
        question = question.partition("\nA. ")[0]
    return bool(re.search(rf"(?<!\w){re.escape(' '.join(question.split()))}(?!\w)", " ".join(asked.split())))
