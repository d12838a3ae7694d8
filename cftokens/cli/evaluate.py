"""The eval command."""

from pathlib import Path
from typing import Annotated

import typer

import cftokens
from cftokens.base.errors import Interrupted
from cftokens.base.outputs import refuse_study_file
from cftokens.cli import options as o
from cftokens.cli.output import check_outputs, leads, note, resumable, show, show_dry_run, show_json, write_page
from cftokens.cli.run import DryRunFlag, Prompts, Prune, Samples
from cftokens.options.settings import BATCH_SIZE
from cftokens.report.outlines import outline_of
from cftokens.runs.dry_run import DryRun

_METRIC_HELP = "A further figure: pass@K, pass^K, maj@K or any scorer. May be repeated."


def evaluate(
    prompts: Prompts,
    *,
    models: o.Models = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the runs and the results.")],
    arms: Annotated[Path | None, typer.Option(help="A TOML file with a [LABEL] table for each arm.")] = None,
    scorer: o.ScorerFlag = None,
    judge: Annotated[str | None, typer.Option(help="A module:function that says which of two texts wins.")] = None,
    judge_model: Annotated[str | None, typer.Option(help="A model that judges each pair, in both orders.")] = None,
    rubric: Annotated[str | None, typer.Option(help="What the judge model is to look for.")] = None,
    metric: Annotated[list[str] | None, typer.Option(help=_METRIC_HELP)] = None,
    by: Annotated[str | None, typer.Option(help="Repeat the figures for each value of this column.")] = None,
    markdown: Annotated[Path | None, typer.Option(help="Also write a summary for a pull request.")] = None,
    samples: Samples = 10,
    no_cross: Annotated[bool, typer.Option("--no-cross", help="Skip cross-scoring, KL and the flip rate.")] = False,
    prune: Prune = False,
    dry_run: DryRunFlag = False,
    rescore: Annotated[bool, typer.Option("--rescore", help="Make stored scores and verdicts again.")] = False,
    gates: o.Gates,
    second: o.StudyArm,
    program: o.Programs,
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
    check_outputs(html, markdown)
    if html:
        refuse_study_file(html, output)
    options: o.Given = columns | chat | sampling | decoder | loading | {"samples": samples, "batch_size": batch_size}
    options |= gates | second | program | {"arms": arms, "no_cross": no_cross, "prune": prune}
    options |= {"judge_model": judge_model, "rubric": rubric}
    options |= {"rescore": rescore, "dry_run": dry_run}
    options |= {"metric": metric, "by": by, "markdown": markdown}
    with resumable():
        try:
            result = cftokens.evaluate(
                prompts, models or [], output=output, scorer=scorer, judge=judge, progress=leads(), **options
            )
        except Interrupted as interrupted:
            if interrupted.result is None:
                raise
            result = interrupted.result  # of a sequential study's last finished round
    if not leads():
        return
    if isinstance(result, DryRun):
        show_dry_run(result, json)
        return
    if json:
        show_json(result.to_dict())
    else:
        show(outline_of(result))
    note(f"Results in {output}: eval.json, scores.csv, and error.png, a plot of the standard error")
    if markdown:
        note(f"Summary: {markdown}")
    write_page(html, result)
    if result.stopped == "interrupted":
        raise KeyboardInterrupt
    if not result.passed:
        raise typer.Exit(3)
