"""The commands that take stored traces: replay, compare and noise."""

from pathlib import Path
from typing import Annotated

import typer

import cftokens
from cftokens.base.errors import InputError
from cftokens.cli import options as o
from cftokens.cli.output import check_outputs, show, show_json, show_text, write_page
from cftokens.records.episode import Episode
from cftokens.records.stored import as_stored, as_trace, is_run
from cftokens.report.outlines import outline_of
from cftokens.report.replay import outline as replay_outline
from cftokens.report.terminal import harmless
from cftokens.report.vocabulary import noise_outline

Audited = Annotated[str | None, typer.Option("--model", help="Audit whether this model wrote it.")]


def replay(
    trace: Annotated[str, typer.Argument(help="A trace's file or id, `last`, an episode, or a run.")],
    *,
    model: Audited = None,
    variant: o.Variant,
    json: o.Json = False,
    loading: o.Loading,
) -> None:
    """Check that a model, under a trace's noise, writes the trace's tokens. Exits with 3 if not."""
    if variant and not model:
        raise InputError("--quantize and --dtype describe --model. Give that too.")
    source = trace if is_run(trace) else as_stored(trace)
    result = cftokens.replay(source, model, **variant, **loading)
    if json:
        show_json(result.to_dict())
    else:
        show(replay_outline(result, isinstance(source, Episode)))
    if result.first_mismatch is not None:
        raise typer.Exit(3)


def compare(
    traces: Annotated[
        list[str], typer.Argument(help="Traces, episodes, runs, logs of lm-eval or Inspect, or tables of scores.")
    ],
    *,
    scorer: o.ScorerFlag = None,
    prompts: Annotated[str | None, typer.Option(help="The file that made the runs, for its answers.")] = None,
    html: o.Html = None,
    json: o.Json = False,
    scores: o.CompareFlags,
    columns: o.Columns,
) -> None:
    """Compare stored traces, runs or logs, each with the first. No model is loaded."""
    if len(traces) < 2:
        raise InputError("There is nothing to compare with. Give two or more traces, or two or more runs.")
    check_outputs(html, scores.get("markdown"))
    found = cftokens.compare(*traces, scorer=scorer, prompts=prompts, **scores, **columns)
    results = found if isinstance(found, list) else [found]
    for number, (other, result) in enumerate(zip(traces[1:], results, strict=True)):
        if json:
            show_json(result.to_dict())
            continue
        if number > 0:
            show_text("\n")
        if len(results) > 1:
            show_text(harmless(f"{traces[0]} against {other}\n"))
        show(outline_of(result))
    write_page(html, *results)
    if not all(getattr(result, "passed", True) for result in results):
        raise typer.Exit(3)


def noise(
    trace: o.TraceArgument,
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="A safetensors file.")] = Path("noise.safetensors"),
    json: o.Json = False,
    loading: o.Loading,
) -> None:
    """Export a trace's noise, the random numbers that picked its tokens, as a matrix of steps by tokens."""
    check_outputs(output)
    source = as_trace(trace)
    steps, entries = cftokens.export_noise(source, output, **loading)[0].shape
    if json:
        show_json({"path": str(output), "steps": steps, "entries": entries})
    else:
        show(noise_outline(output, steps, entries))
