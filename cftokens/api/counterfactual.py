"""Counterfactuals: the same noise, where something else has changed."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Unpack, overload

from cftokens.api._episodes import episode_counterfactual
from cftokens.api._progress import check_log, generate_with_progress
from cftokens.api.keywords import CounterfactualKeywords, RerunKeywords
from cftokens.backends.pool import ModelLike, paired
from cftokens.base.errors import InputError
from cftokens.base.files import PathLike
from cftokens.base.option import check_count
from cftokens.base.outputs import refuse_replacing
from cftokens.engine.change import Change
from cftokens.engine.counterfactuals import Rewrite
from cftokens.engine.session import session
from cftokens.options.program import Command
from cftokens.options.settings import BATCH_SIZE
from cftokens.records.comparison import Comparison
from cftokens.records.episode import Episode
from cftokens.records.episode_comparison import EpisodeComparison
from cftokens.records.stored import EpisodeLike, TraceLike, as_stored, is_run, read_run
from cftokens.records.trace import Trace
from cftokens.runs.edit_plan import EditPlan
from cftokens.runs.run import Run, fill
from cftokens.runs.shards import Shard
from cftokens.runs.summary import RunSummary
from cftokens.runs.table import RunTable
from cftokens.text.prompt import PromptLike


@overload
def counterfactual(
    factual: TraceLike,
    model: ModelLike = None,
    tokenizer: Any = None,
    *,
    prompt: PromptLike | None = None,
    system: str | None = None,
    raw: bool | None = None,
    replace: tuple[str, str] | None = None,
    replace_at: int | None = None,
    hold_until: str | None = None,
    output: None = None,
    batch_size: int = BATCH_SIZE,
    shard: str | None = None,
    on_text: Callable[[str], object] | None = None,
    log: PathLike | None = None,
    progress: bool = False,
    **options: Unpack[CounterfactualKeywords],
) -> Comparison: ...


@overload
def counterfactual(
    factual: TraceLike,
    model: ModelLike = None,
    tokenizer: Any = None,
    *,
    prompt: PromptLike | None = None,
    system: str | None = None,
    raw: bool | None = None,
    replace: tuple[str, str] | None = None,
    replace_at: int | None = None,
    hold_until: str | None = None,
    output: PathLike,
    batch_size: int = BATCH_SIZE,
    shard: str | None = None,
    on_text: Callable[[str], object] | None = None,
    log: PathLike | None = None,
    progress: bool = False,
    **options: Unpack[CounterfactualKeywords],
) -> RunSummary: ...


@overload
def counterfactual(
    factual: EpisodeLike,
    model: ModelLike = None,
    tokenizer: Any = None,
    *,
    program: Command,
    to_program: Command | None = None,
    prompt: str | None = None,
    system: str | None = None,
    replace: tuple[str, str] | None = None,
    hold_until: str | None = None,
    output: PathLike | None = None,
    batch_size: int = BATCH_SIZE,
    progress: bool = False,
    **options: Unpack[RerunKeywords],
) -> EpisodeComparison: ...


def counterfactual(
    factual: TraceLike | Episode,
    model: ModelLike = None,
    tokenizer: Any = None,
    *,
    program: Command | None = None,
    to_program: Command | None = None,
    prompt: PromptLike | None = None,
    system: str | None = None,
    raw: bool | None = None,
    replace: tuple[str, str] | None = None,
    replace_at: int | None = None,
    hold_until: str | None = None,
    output: PathLike | None = None,
    batch_size: int = BATCH_SIZE,
    shard: str | None = None,
    on_text: Callable[[str], object] | None = None,
    log: PathLike | None = None,
    progress: bool = False,
    **options: Unpack[RerunKeywords],
) -> Comparison | RunSummary | EpisodeComparison:
    """A `Comparison` of `factual` with what it would have been, under its own noise, with the given things changed.

    Whatever is left out stays as it was, so with no change the text is the factual's. `replace` forces
    (old, new) into the text, and `hold_until` keeps the factual from there to the end of that text.
    Another `seed` gives fresh noise: the control. With a run and an `output`, this writes a run, as `run` does.

    For an episode, `program` runs again, and so do its tools. `from_call` and `only_call` say where the change applies.
    """
    named = {"system": system, "raw": raw, "replace": replace, "replace_at": replace_at, "hold_until": hold_until}
    programs = {"program": program, "to_program": to_program}
    model = paired(model, tokenizer)
    check_count(batch_size, "batch_size")
    change = Change.parse(model, {**options, **named, **programs, "prompt": prompt})
    if output is not None and not isinstance(factual, Trace | Episode) and is_run(factual):
        next(read_run(factual), None)  # a run of episodes is refused
        rewrite = Rewrite(session, change)
        if log or on_text:
            raise InputError("--log and `on_text` follow one text, so they cannot go with a run. Drop them.")
        return _of_run(factual, rewrite, output, batch_size, Shard.of(shard), progress)

    refuse_replacing([output, log], [factual, model, programs, options])
    factual = as_stored(factual)
    if isinstance(factual, Episode):
        if log or on_text or shard is not None:
            raise InputError("--log, --shard and `on_text` cannot go with an episode. Drop them.")
        return episode_counterfactual(factual, change, output, batch_size)

    if output is not None or shard is not None:
        raise InputError("`output` and --shard go with a run. A single trace's counterfactual is returned: drop them.")
    ((_, trace),) = counterfactual_each([factual], change, on_text, log, progress)
    return Comparison(factual, trace)


def counterfactual_each(
    factuals: Sequence[Trace],
    change: Change,
    on_text: Callable[[str], object] | None = None,
    log: PathLike | None = None,
    progress: bool = False,
) -> Iterator[tuple[int, Trace]]:
    """One batch for factuals of one arm: each one's number and its counterfactual, as that finishes.

    The change's `seed` is the first one's, and the others' seeds move with it.
    """
    rewrite = Rewrite(session, change)
    rewrite.check_match(factuals[0])
    settings = rewrite.setup(factuals[0]).settings
    check_log(settings, log)
    seeds = [factual.seed + settings.seed - factuals[0].seed for factual in factuals]
    return generate_with_progress(rewrite.requests(factuals, seeds), on_text, log, progress)


def _of_run(run: PathLike, rewrite: Rewrite, output: PathLike, size: int, shard: Shard, progress: bool) -> RunSummary:
    started = time.perf_counter()
    job = Run(EditPlan(run, rewrite), output)
    generated = fill([(job, job.missing(shard=shard))], size, "Counterfactuals", progress)
    job.finish()
    seconds = round(time.perf_counter() - started, 3)
    table = RunTable(job.file.path.absolute())
    return RunSummary(str(output), job.plan.size, job.file.done, generated, seconds, job.plan.left_out, table)
