"""The locate command."""

from typing import Annotated

import typer

import cftokens
from cftokens.base.errors import Interrupted
from cftokens.cli import options as o
from cftokens.cli.output import check_outputs, note, show, show_json, write_page
from cftokens.cli.run import Prompts, Samples
from cftokens.options.names import DEFAULT_MODEL
from cftokens.options.settings import BATCH_SIZE
from cftokens.report.outlines import outline_of


def locate(
    prompts: Prompts,
    *,
    first: Annotated[
        str, typer.Option("--from", "--model", help=f"The model that writes the texts. {o.MODEL_HELP}")
    ] = DEFAULT_MODEL,
    to: Annotated[str | None, typer.Option(help="Its quantization, adapter or fine-tune.")] = None,
    to_steer: Annotated[str | None, typer.Option(help="Steering vectors for the second model alone.")] = None,
    by: Annotated[str, typer.Option(help="layer, or module for each module of each layer.")] = "layer",
    samples: Samples = 1,
    batch_size: o.BatchSize = BATCH_SIZE,
    html: o.Html = None,
    json: o.Json = False,
    columns: o.Columns,
    chat: o.ChatFlags,
    sampling: o.Sampling,
    loading: o.Loading,
) -> None:
    """Find the layers that make a second model differ from a first."""
    check_outputs(html)
    options = columns | chat | sampling | loading
    options |= {"by": by, "to_steer": to_steer, "samples": samples, "batch_size": batch_size, "progress": True}
    interrupted = False
    try:
        result = cftokens.locate(prompts, first, to, **options)
    except Interrupted as stopped:
        if stopped.result is None:
            raise
        result = stopped.result
        interrupted = True
        note("Interrupted. This is what the texts so far show.")
    write_page(html, result)
    if json:
        show_json(result.to_dict())
    else:
        show(outline_of(result))
    if interrupted:
        raise KeyboardInterrupt
