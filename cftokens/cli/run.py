"""The run command: texts for a file of prompts."""

from pathlib import Path
from typing import Annotated

import typer

import cftokens
from cftokens.cli import options as o
from cftokens.cli.output import leads, resumable, show_dry_run, show_summary
from cftokens.options.names import DEFAULT_MODEL
from cftokens.options.settings import BATCH_SIZE
from cftokens.runs.dry_run import DryRun

Prompts = Annotated[str, typer.Argument(help="A JSONL, JSON, CSV, TSV, Parquet or text file, or - for standard input.")]
Samples = Annotated[int, typer.Option(help="Texts for each prompt.")]
Prune = Annotated[bool, typer.Option("--prune", help="Set aside the rows of prompts that have changed or gone.")]
DryRunFlag = Annotated[
    bool, typer.Option("--dry-run", help="Show how the file is read, and forecast the time. Nothing is stored.")
]


def run(
    prompts: Prompts,
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="The JSONL file to write, or to resume.")],
    model: o.ModelFlag = DEFAULT_MODEL,
    variant: o.Variant,
    samples: Samples = 1,
    batch_size: o.BatchSize = BATCH_SIZE,
    prune: Prune = False,
    dry_run: DryRunFlag = False,
    shard: o.Shard = None,
    json: o.Json = False,
    program: o.Programs,
    columns: o.Columns,
    chat: o.ChatFlags,
    sampling: o.Sampling,
    decoder: o.Decoder,
    loading: o.Loading,
) -> None:
    """Generate for every prompt of a file. The same command resumes."""
    options = variant | program | columns | chat | sampling | decoder | loading
    with resumable():
        summary = cftokens.run(
            prompts,
            model,
            output=output,
            samples=samples,
            batch_size=batch_size,
            shard=shard,
            prune=prune,
            dry_run=dry_run,
            progress=leads(),
            **options,
        )
    if isinstance(summary, DryRun):
        show_dry_run(summary, json)
    else:
        show_summary(summary, json)
