"""Counterfactuals: the same noise, where something else has changed."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Unpack, overload

from cftokens.api._progress import check_log, generate_with_progress
from cftokens.api._session import session
from cftokens.api.keywords import CounterfactualKeywords
from cftokens.backends.pool import ModelLike, paired
from cftokens.core.comparison import Comparison
from cftokens.core.errors import InputError
from cftokens.core.files import PathLike
from cftokens.core.options import check_count
from cftokens.core.prompt import PromptLike
from cftokens.core.results import RunSummary
from cftokens.core.settings import BATCH_SIZE
from cftokens.core.stored import TraceLike, as_trace, is_run
from cftokens.core.trace import Trace
from cftokens.engine.counterfactuals import Change
from cftokens.runs.edit_plan import EditPlan
from cftokens.runs.run import Run, fill
from cftokens.runs.shards import Shard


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
    output: PathLike | None = None,
    batch_size: int = BATCH_SIZE,
    shard: str | None = None,
    on_text: Callable[[str], object] | None = None,
    log: PathLike | None = None,
    progress: bool = False,
    **options: Unpack[CounterfactualKeywords],
) -> Comparison | RunSummary:
    """A `Comparison` of `factual` with what it would have been, under its own noise, with the given things changed.

    Whatever is left out stays as it was, so with no change the text is the factual's. `replace` forces
    (old, new) into the text, and `hold_until` keeps the factual from there to the end of that text.
    Another `seed` gives fresh noise: the control. With a run and an `output`, this writes a run, as `run` does.
    """
    named = {"system": system, "raw": raw, "replace": replace, "replace_at": replace_at, "hold_until": hold_until}
    change = Change(session, paired(model, tokenizer), prompt, {**options, **named})
    if output is not None and not isinstance(factual, Trace) and is_run(factual):
        if log or on_text:
            raise InputError("--log and `on_text` follow one text, so they cannot go with a run. Drop them.")
        return _of_run(factual, change, output, check_count(batch_size, "batch_size"), Shard.of(shard), progress)
    if output is not None or shard is not None:
        raise InputError("`output` and --shard go with a run. A single trace's counterfactual is returned: drop them.")
    factual = as_trace(factual)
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
    change.check_match(factuals[0])
    settings = change.setup(factuals[0]).settings
    check_log(settings, log)
    seeds = [factual.seed + settings.seed - factuals[0].seed for factual in factuals]
    return generate_with_progress(change.requests(factuals, seeds), on_text, log, progress)


def _of_run(run: PathLike, change: Change, output: PathLike, size: int, shard: Shard, progress: bool) -> RunSummary:
    started = time.perf_counter()
    job = Run(EditPlan(run, change), output)
    generated = fill([(job, job.missing(shard=shard))], size, "Counterfactuals", progress)
    job.finish()
    seconds = round(time.perf_counter() - started, 3)
    return RunSummary(str(output), job.plan.size, job.file.done, generated, seconds, job.plan.left_out)
