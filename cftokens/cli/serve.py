"""The serve command."""

from typing import Annotated

import typer

from cftokens.cli import options as o
from cftokens.options.names import DEFAULT_MODEL
from cftokens.options.program import UPSTREAM_HELP
from cftokens.options.settings import BATCH_SIZE
from cftokens.server import serve as server
from cftokens.server.loopback import LOOPBACK

Models = Annotated[
    list[str] | None, typer.Option("--model", help=f"{o.MODEL_HELP} May be repeated.", show_default=DEFAULT_MODEL)
]
ApiKey = Annotated[str | None, typer.Option(help="What clients must send.", envvar="CFTOKENS_API_KEY")]


def serve(
    *,
    model: Models = None,
    host: Annotated[str, typer.Option(help="An address other than loopback needs --api-key.")] = LOOPBACK,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: ApiKey = None,
    no_store: Annotated[bool, typer.Option("--no-store", help="Keep no trace of the replies.")] = False,
    upstream: Annotated[str | None, typer.Option(help=UPSTREAM_HELP)] = None,
    batch_size: o.BatchSize = BATCH_SIZE,
    variant: o.Variant,
    sampling: o.Sampling,
    decoder: o.Decoder,
    loading: o.Loading,
) -> None:
    """Serve models to any OpenAI or Anthropic client. The sampling options are the defaults for its requests.

    A request without a seed gets a random one, unless --seed is given.
    """
    options = sampling | decoder | variant | loading
    models = list(dict.fromkeys(model or [DEFAULT_MODEL]))
    server.serve(models, host, port, api_key, stores=not no_store, batch_size=batch_size, upstream=upstream, **options)
