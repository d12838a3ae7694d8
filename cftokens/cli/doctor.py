"""The doctor command."""

import typer

import cftokens
from cftokens.cli import options as o
from cftokens.cli.output import show, show_json
from cftokens.report.diagnosis import outline as diagnosis_outline


def doctor(*, json: o.Json = False) -> None:
    """Check that this machine's CPU and GPUs write the right tokens. It exits with 1 if a check fails."""
    diagnosis = cftokens.doctor()
    if json:
        show_json(diagnosis.to_dict())
    else:
        show(diagnosis_outline(diagnosis))
    if not diagnosis.passed:
        raise typer.Exit(1)
