"""The explain command."""

from typing import Annotated

import typer

import cftokens
from cftokens.base.errors import Interrupted
from cftokens.cli import options as o
from cftokens.cli.output import check_outputs, note, show, show_json, write_page
from cftokens.records.stored import as_stored
from cftokens.report.outlines import outline_of


def explain(
    trace: o.TraceArgument,
    *,
    of: Annotated[str, typer.Option(help="tokens, or prompt to rank the prompt's sentences instead.")] = "tokens",
    scorer: o.ScorerFlag = None,
    answer: Annotated[str | None, typer.Option(help="The right answer, for a scorer that needs one.")] = None,
    samples: Annotated[int, typer.Option(help="The most other tokens to try at a step, or fresh draws of a call.")] = 8,
    budget: Annotated[
        int | None,
        typer.Option(help="For one text: the most tokens to generate in all tries. By default it is chosen for you."),
    ] = None,
    html: o.Html = None,
    json: o.Json = False,
    model: Annotated[str | None, typer.Option(help="The trace's model, if it has moved.")] = None,
    program: o.Programs,
    loading: o.Loading,
) -> None:
    """Find what decided an outcome: the tokens of a text, the parts of its prompt, or the calls of an episode."""
    check_outputs(html)
    options: o.Given = {"of": of, "scorer": scorer, "answer": answer, "samples": samples, "budget": budget}
    source, interrupted = as_stored(trace), False
    try:
        result = cftokens.explain(source, model, progress=True, **options, **program, **loading)
    except Interrupted as stopped:
        result, interrupted = stopped.result, True
        note("Interrupted. This is what was found so far.")
    write_page(html, result)
    if json:
        show_json(result.to_dict())
    else:
        show(outline_of(result))
    if interrupted:
        raise KeyboardInterrupt
