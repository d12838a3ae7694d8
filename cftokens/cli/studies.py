"""The commands for files of prompts: run and eval."""

from pathlib import Path
from typing import Annotated

import typer

import cftokens
from cftokens.cli import options as o
from cftokens.cli.output import check_outputs, leads, note, resumable, show, show_json, show_summary, write_page
from cftokens.core.names import DEFAULT_MODEL
from cftokens.core.settings import BATCH_SIZE
from cftokens.report.terminal import evaluation_view

Prompts = Annotated[str, typer.Argument(help="A JSONL, JSON, CSV, TSV, Parquet or text file, or - for standard input.")]
Samples = Annotated[int, typer.Option(help="Texts for each prompt.")]
Prune = Annotated[bool, typer.Option("--prune", help="Set aside the rows of prompts that have changed or gone.")]


def run(
    prompts: Prompts,
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="The JSONL file to write, or to resume.")],
    model: o.ModelFlag = DEFAULT_MODEL,
    variant: o.Variant,
    samples: Samples = 1,
    batch_size: o.BatchSize = BATCH_SIZE,
    prune: Prune = False,
    shard: o.Shard = None,
    json: o.Json = False,
    columns: o.Columns,
    chat: o.ChatFlags,
    sampling: o.Sampling,
    decoder: o.Decoder,
    loading: o.Loading,
) -> None:
    """Generate for every prompt of a file. The same command resumes."""
    options = variant | columns | chat | sampling | decoder | loading
    with resumable():
        summary = cftokens.run(
            prompts,
            model,
            output=output,
            samples=samples,
            batch_size=batch_size,
            shard=shard,
            prune=prune,
            progress=leads(),
            **options,
        )
    show_summary(summary, json)


def evaluate(
    prompts: Prompts,
    *,
    models: o.Models = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the runs and the results.")],
    arms: Annotated[Path | None, typer.Option(help="A TOML file with a [LABEL] table for each arm.")] = None,
    scorer: o.ScorerFlag = None,
    judge: Annotated[str | None, typer.Option(help="A module:function that says which of two texts wins.")] = None,
    judge_model: Annotated[str | None, typer.Option(help="A model that judges each pair, in both orders.")] = None,
    samples: Samples = 10,
    no_cross: Annotated[bool, typer.Option("--no-cross", help="Skip cross-scoring, KL and the flip rate.")] = False,
    prune: Prune = False,
    gates: o.Gates,
    second: o.StudyArm,
    batch_size: o.BatchSize = BATCH_SIZE,
    html: o.Html = None,
    json: o.Json = False,
    columns: o.Columns,
    chat: o.ChatFlags,
    sampling: o.Sampling,
    decoder: o.Decoder,
    loading: o.Loading,
) -> None:
    """Is B better than A, and how sure is that? Runs the models on shared noise and scores them."""
    check_outputs(
        html, inputs=[prompts, arms, scorer, judge, decoder.get("draft"), chat.get("tools"), columns.get("shots_from")]
    )
    options: o.Given = columns | chat | sampling | decoder | loading | {"samples": samples, "batch_size": batch_size}
    options |= gates | second | {"arms": arms, "judge_model": judge_model, "no_cross": no_cross, "prune": prune}
    with resumable():
        result = cftokens.evaluate(
            prompts, models or [], output=output, scorer=scorer, judge=judge, progress=leads(), **options
        )
    if not leads():
        return
    if json:
        show_json(result.to_dict())
    else:
        show(evaluation_view(result))
    note(f"Results: eval.json, scores.csv and error.png in {output}")
    write_page(html, result)
    if not result.passed:
        raise typer.Exit(3)
