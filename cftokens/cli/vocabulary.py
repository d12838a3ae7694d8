"""The build-vocab command."""

from typing import Annotated

import typer

import cftokens
from cftokens.cli import options as o
from cftokens.cli.output import note, show, show_json
from cftokens.options.names import LoadOptions
from cftokens.report.vocabulary import outline as vocabulary_outline


def build_vocab(
    *,
    models: o.Models = None,
    match: Annotated[
        str | None, typer.Option(help="bytes (the default), or string as in the published script.")
    ] = None,
    json: o.Json = False,
    folders: o.Folders,
) -> None:
    """Write the joint vocabulary of some models' tokenizers, and show how they overlap."""
    info = cftokens.build_vocab(models, match=match, **folders)
    if json:
        show_json(info)
    else:
        show(vocabulary_outline(info))
    note(
        f"Wrote token2id.json, id2token.json and vocab_info.json in {LoadOptions.of(folders).vocab_dir}."
        " Only --coupling stream needs them. `cftokens noise` also numbers its columns by them."
    )
