"""The audit command."""

from typing import Annotated

import typer

import cftokens
from cftokens.cli import options as o
from cftokens.cli.output import check_outputs, show, show_json, write_page
from cftokens.options.names import DEFAULT_MODEL
from cftokens.report.outlines import outline_of


def audit(
    texts: Annotated[str, typer.Argument(help="A run, or a file of prompts with their responses or token ids.")],
    *,
    model: o.ModelFlag = DEFAULT_MODEL,
    rival: Annotated[
        list[str] | None, typer.Option(help="A model that may have written them. May be repeated.")
    ] = None,
    html: o.Html = None,
    json: o.Json = False,
    columns: o.AuditColumns,
    chat: o.ChatFlags,
    sampling: o.AuditSampling,
    variant: o.Variant,
    loading: o.Loading,
) -> None:
    """Could this model, sampled like this, have written these texts? Exits with 3 if not."""
    check_outputs(html)
    options = columns | chat | sampling | variant | loading
    result = cftokens.audit(texts, model, rival=rival, progress=True, **options)
    write_page(html, result)
    if json:
        show_json(result.to_dict())
    else:
        show(outline_of(result))
    if not result.consistent:
        raise typer.Exit(3)
