"""The command line. It parses, calls and prints, and imports torch only when a model is needed."""

import importlib.metadata
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from cftokens.cli import counterfactual, explain, explore, generate, studies, traces, vocabulary
from cftokens.cli.options import spread_models, with_groups
from cftokens.cli.output import note, show_warning
from cftokens.core.errors import Error, InputError, brief

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    generate.generate,
    counterfactual.counterfactual,
    traces.replay,
    explain.explain,
    traces.compare,
    traces.noise,
    studies.run,
    studies.evaluate,
    explore.explore,
    vocabulary.build_vocab,
):
    app.command("eval" if command is studies.evaluate else None)(with_groups(command))


def _version(asked: bool) -> None:
    if asked:
        print(importlib.metadata.version("cftokens"))
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version and exit.")] = False,
) -> None:
    """Hold a language model's sampling noise fixed, and ask what it would have written otherwise."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for stream in (sys.stdout, sys.stderr):  # a narrow locale must not lose a result
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)  # it keeps what Ctrl-C keeps
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            app(spread_models(sys.argv[1:] if arguments is None else arguments), prog_name="cftokens")
    except Error as error:
        note(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if os.environ.get("CFTOKENS_DEBUG"):
            raise
        note(f"Error: {type(error).__name__}: {brief(error)}. Set CFTOKENS_DEBUG=1 to see where it came from.")
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, terminate)
    sys.exit(0)
