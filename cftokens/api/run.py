"""Generating for a file of prompts."""

import os
import time
from collections.abc import Iterable
from contextlib import closing
from typing import Any, Unpack

from cftokens.api._dry_run import with_dry_run
from cftokens.api.keywords import RunKeywords
from cftokens.backends.pool import ModelLike, paired
from cftokens.base.files import PathLike
from cftokens.base.option import check_count, check_path
from cftokens.base.outputs import refuse_replacing
from cftokens.datasets.prompts import read_prompts
from cftokens.engine.session import session
from cftokens.episodes.folder import WorkingFolder
from cftokens.options.chat import ChatOptions
from cftokens.options.names import DEFAULT_MODEL
from cftokens.options.option_set import OptionSet
from cftokens.options.program import ProgramOptions
from cftokens.options.prompt_file import FileOptions
from cftokens.options.settings import BATCH_SIZE, Settings
from cftokens.records.stored import coupling_of_runs
from cftokens.runs.dry_run import DryRun
from cftokens.runs.opening import tell_of_unused
from cftokens.runs.preview import preview, try_arm
from cftokens.runs.program_plan import plan_for
from cftokens.runs.run import Run, fill
from cftokens.runs.shards import Shard
from cftokens.runs.summary import RunSummary
from cftokens.runs.table import RunTable


@with_dry_run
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
    dry_run: bool = False,
    progress: bool = False,
    **options: Unpack[RunKeywords],
) -> RunSummary | DryRun:
    """Append to `output` a trace for each prompt and sample that it lacks.

    A row's seed comes from the base seed, the prompt's id and the sample number, and from nothing else.
    With a `program`, each prompt goes to that, and the rows are its episodes.
    `dry_run` stores nothing, and returns how the prompts were read and a forecast of the time.
    """
    started = time.perf_counter()
    own_share = Shard.of(shard)
    path = check_path(output, "output")
    check_count(batch_size, "batch_size")
    given = OptionSet.parse(options, Settings, ChatOptions, FileOptions, ProgramOptions)
    given = given.with_usual(coupling=coupling_of_runs([output]))
    setup = session.setup(given)  # a bad option is named first

    inputs = [prompts] if isinstance(prompts, str | os.PathLike) else []
    refuse_replacing([output], inputs)
    session.pool.forget_commits()
    items = read_prompts(prompts, given.file)
    folder = WorkingFolder([output], [*inputs, session.pool.place(model, setup.load)])
    job = Run(plan_for(session, paired(model, tokenizer), items, samples, given, folder, path), output, prune)
    tell_of_unused(job)
    if dry_run:
        job.plan.check_prompts()
        return preview([try_arm(job.plan.label, job, own_share, batch_size, progress)])

    job.prune()
    if job.file.done < job.plan.size:
        job.plan.check_prompts(shows_first=progress or bool(job.plan.notes))
    with closing(folder):
        generated = fill([(job, job.missing(shard=own_share))], batch_size, job.plan.label, progress)
    job.finish()
    job.plan.warn_of_failures(str(output))
    seconds = round(time.perf_counter() - started, 3)
    table = RunTable(job.file.path.absolute(), list(job.plan.items), job.plan.samples)
    return RunSummary(str(output), job.plan.size, job.file.done, generated, seconds, table=table)
