"""The command line. It parses, calls and prints, and imports torch only when a model is needed."""

import atexit
import gc
import importlib.metadata
import inspect
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NoReturn

import typer

from cftokens.base.errors import Error, InputError, brief
from cftokens.cli import (
    audit,
    counterfactual,
    doctor,
    episodes,
    evaluate,
    explain,
    explore,
    generate,
    locate,
    run,
    serve,
    stored,
    traces,
    vocabulary,
)
from cftokens.cli.options import ShortHelp, refuse_repeats, spread_models, with_groups
from cftokens.cli.output import note, warning_printer

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
#: Each command, the options that its --help shows, and its example. It also needs a place in `_HEADINGS`.
_COMMANDS: dict[str, tuple[Callable[..., None], str, str]] = {
    "generate": (
        generate.generate,
        "model system temperature seed max_new_tokens output json",
        '"Tell me a story." --model smol-135m --seed 7',
    ),
    "counterfactual": (
        counterfactual.counterfactual,
        "first to trace replace program max_new_tokens output html",
        '"Why is the sky blue?" --from smol --to smol:4bit',
    ),
    "replay": (stored.replay, "model json", "last --model smol:8bit"),
    "explain": (
        explain.explain,
        "of scorer answer program samples budget html json",
        "last --scorer number --answer 42",
    ),
    "locate": (
        locate.locate,
        "first to by limit max_new_tokens html json",
        "prompts.jsonl --from smol --to smol:4bit --limit 16 --max-new-tokens 64",
    ),
    "traces": (traces.traces, "search limit before html json", "list --search sky"),
    "compare": (stored.compare, "scorer prompts max_drop score_column html json", "a.jsonl b.jsonl --html page.html"),
    "run": (run.run, "output model samples limit max_new_tokens dry_run", "prompts.jsonl --samples 4 -o run.jsonl"),
    "eval": (
        evaluate.evaluate,
        "models scorer output samples limit max_new_tokens max_drop sequential dry_run html",
        "task.jsonl --models smol smol:8bit --scorer number -o study",
    ),
    "audit": (
        audit.audit,
        "model rival temperature top_p html json",
        "replies.jsonl --model smol --temperature 0.7 --rival smol:4bit",
    ),
    "serve": (serve.serve, "model host port api_key no_store", "--model smol --port 8000"),
    "record": (
        episodes.record,
        "program model output seed temperature max_new_tokens html json",
        '"What is 7 times 14?" --program "python agent.py" -o episode.json',
    ),
    "explore": (explore.explore, "models port", "run.jsonl --models smol-135m"),
    "noise": (stored.noise, "output json", "last -o noise.safetensors"),
    "build-vocab": (vocabulary.build_vocab, "models match json", "--models smol gpt2"),
    "doctor": (doctor.doctor, "json", "--json"),
}
#: The headings under which `cftokens --help` lists the commands.
_HEADINGS = {
    "One text": "generate counterfactual explain replay",
    "Many prompts": "eval run audit locate",
    "Agents and other programs": "serve record",
    "Stored results": "explore compare traces noise",
    "Setup": "doctor build-vocab",
}


def _add_command(name: str, heading: str) -> None:
    command, common, arguments = _COMMANDS[name]
    about = f"{inspect.getdoc(command)}\n\nExample: cftokens {name} {arguments}"
    described = app.command(name, cls=ShortHelp, help=about, rich_help_panel=heading)
    described(with_groups(command, common.split()))


for _heading, _names in _HEADINGS.items():
    for _name in _names.split():
        _add_command(_name, _heading)


def _version(asked: bool) -> None:
    if asked:
        print(importlib.metadata.version("cftokens"))
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version and exit.")] = False,
) -> None:
    """Hold a language model's sampling noise fixed, and ask what it would have written otherwise.

    Example: cftokens counterfactual "Why is the sky blue?" --from smol --to smol:4bit
    """


def _show_log() -> None:
    """The library logs that a model is still loading. That goes to standard error."""
    logger = logging.getLogger("cftokens")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # it would report every object that is left as a leak
        gc.freeze()


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if arguments is None:  # the process is ours
        # torch and transformers make a million objects that live to the end. Looking through them for garbage again
        # and again, and once more at exit, takes longer than a short text.
        gc.set_threshold(100_000)
        atexit.register(_skip_last_collection)
        _show_log()
    for stream in (sys.stdout, sys.stderr):  # a narrow locale must not lose a result
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)  # it keeps what Ctrl-C keeps
    try:
        with warnings.catch_warnings():
            warnings.showwarning = warning_printer()
            words = sys.argv[1:] if arguments is None else arguments
            command: Any = typer.main.get_command(app)
            refuse_repeats(words, command.commands)
            command(spread_models(words), prog_name="cftokens")
    except Error as error:
        note(f"Error: {error.message}")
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
