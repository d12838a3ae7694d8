"""Generating for a file of prompts."""

import time
from collections.abc import Iterable
from typing import Any

from cftokens.api._progress import fill_with_progress
from cftokens.api._session import session
from cftokens.backends.pool import ModelLike, paired
from cftokens.core.files import PathLike
from cftokens.core.names import DEFAULT_MODEL
from cftokens.core.prompt import ChatOptions
from cftokens.core.results import RunSummary
from cftokens.core.stored import coupling_of_runs
from cftokens.datasets.items import FileOptions
from cftokens.runs.plan import BATCH_SIZE, Plan, Shard
from cftokens.runs.readings import Reader, runners_for
from cftokens.runs.runner import Runner


def run(
    prompts: PathLike | Iterable[Any],
    model: ModelLike = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    output: PathLike,
    samples: int = 1,
    batch_size: int = BATCH_SIZE,
    shard: str | None = None,
    prune: bool = False,
    progress: bool = False,
    **options: Any,
) -> RunSummary:
    """Append to `output` a trace for each prompt and sample that it lacks.

    A row's seed comes from the base seed, the prompt's id and the sample number, and from nothing else.
    """
    started, share = time.perf_counter(), Shard.of(shard)
    options["coupling"] = options.get("coupling") or coupling_of_runs([output])
    setup = session.setup(options, ChatOptions, FileOptions)

    def make(read: Reader, prune: bool) -> list[Runner]:
        plan = Plan(read(options), samples, setup.settings, options)
        return [Runner(session, plan, paired(model, tokenizer), setup, output, batch_size, prune)]

    (runner,) = runners_for(prompts, make, prune)
    plan = runner.plan
    if runner.file.done < plan.rows:
        runner.check_prompts(shows_first=progress or bool(plan.notes))
    generated = fill_with_progress([runner], share, progress)
    return RunSummary(str(output), plan.rows, runner.file.done, generated, round(time.perf_counter() - started, 3))
