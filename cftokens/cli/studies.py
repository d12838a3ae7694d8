"""The commands for files of prompts: run and eval."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import cftokens
from cftokens.cli import options as o
from cftokens.cli.output import check_outputs, note, show, show_json, write_page
from cftokens.core.names import DEFAULT_MODEL
from cftokens.report.terminal import evaluation_view, line
from cftokens.study.plan import BATCH_SIZE

Prompts = Annotated[str, typer.Argument(help="A JSONL, JSON, CSV, TSV or text file, or - for standard input.")]
Samples = Annotated[int, typer.Option(help="Texts for each prompt.")]
BatchSize = Annotated[int, typer.Option(help="Rows at a time. It shrinks by itself if memory runs out.")]
Prune = Annotated[bool, typer.Option("--prune", help="Set aside the rows of prompts that have changed or gone.")]


def run(
    prompts: Prompts,
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="The JSONL file to write, or to resume.")],
    model: o.Model = DEFAULT_MODEL,
    variant: o.Variant,
    samples: Samples = 1,
    batch_size: BatchSize = BATCH_SIZE,
    prune: Prune = False,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Do one share of the job.")] = None,
    json: o.Json = False,
    columns: o.Columns,
    chat: o.Chat,
    sampling: o.Sampling,
    decoder: o.Decoder,
    loading: o.Loading,
) -> None:
    """Generate for every prompt of a file. The same command resumes."""
    options = variant | columns | chat | sampling | decoder | loading
    with _resumable():
        summary = cftokens.run(
            prompts,
            model,
            output=output,
            samples=samples,
            batch_size=batch_size,
            shard=shard,
            prune=prune,
            progress=_leads(),
            **options,
        )
    if json:
        show_json(summary.to_dict())
    else:
        made = f"{summary.generated:,} made now, in {summary.seconds:.0f} s"
        show(line(f"{output}: {summary.rows:,} of {summary.total:,} rows ({made})."))


def evaluate(
    prompts: Prompts,
    *,
    models: o.Models = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the runs and the results.")],
    arms: Annotated[Path | None, typer.Option(help="A TOML file with a [LABEL] table for each arm.")] = None,
    scorer: o.Scorer = None,
    judge: Annotated[str | None, typer.Option(help="A module:function that says which of two texts wins.")] = None,
    judge_model: Annotated[str | None, typer.Option(help="A model that judges each pair, in both orders.")] = None,
    samples: Samples = 10,
    no_cross: Annotated[bool, typer.Option("--no-cross", help="Skip cross-scoring, KL and the flip rate.")] = False,
    prune: Prune = False,
    gates: o.Gates,
    second: o.StudyArm,
    batch_size: BatchSize = BATCH_SIZE,
    html: o.Html = None,
    json: o.Json = False,
    columns: o.Columns,
    chat: o.Chat,
    sampling: o.Sampling,
    decoder: o.Decoder,
    loading: o.Loading,
) -> None:
    """Is B better than A, and how sure is that? Runs the models on shared noise and scores them."""
    check_outputs(html, inputs=[prompts, arms, scorer, judge, decoder.get("draft")])
    options: o.Given = columns | chat | sampling | decoder | loading | {"samples": samples, "batch_size": batch_size}
    options |= gates | second | {"arms": arms, "judge_model": judge_model, "no_cross": no_cross, "prune": prune}
    with _resumable():
        result = cftokens.evaluate(
            prompts, models or [], output=output, scorer=scorer, judge=judge, progress=_leads(), **options
        )
    if not _leads():
        return
    if json:
        show_json(result.to_dict())
    else:
        show(evaluation_view(result))
    note(f"Results: eval.json, scores.csv and error.png in {output}")
    write_page(html, result)
    if not result.passed:
        raise typer.Exit(3)


def _leads() -> bool:
    """Among a launcher's workers, the first one speaks."""
    return os.environ.get("RANK", "0") == "0"


@contextlib.contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note("Interrupted. Finished rows are kept, and the same command resumes.")
        raise
