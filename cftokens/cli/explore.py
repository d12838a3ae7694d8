"""The explore command."""

from typing import Annotated

import typer

from cftokens.cli import options as o


def explore(
    traces: Annotated[list[str] | None, typer.Argument(help="Traces, runs or episodes to open.")] = None,
    *,
    models: Annotated[
        list[str] | None, typer.Option(help="The models that it may load: A B C. By default, those of the traces.")
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8765,
    loading: o.Loading,
) -> None:
    """Branch and compare generations in a local web page."""
    from cftokens.explore.server import serve

    serve(models or [], port, traces or (), **loading)
