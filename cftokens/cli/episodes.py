"""The record command, and what the counterfactual command does with a program."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import cftokens
from cftokens.cli import options as o
from cftokens.cli import prompt_input
from cftokens.cli.output import check_outputs, note, note_cut_off, show, show_json, styled, write_page
from cftokens.core import home
from cftokens.core.episode import Episode
from cftokens.core.errors import Error, InputError, Interrupted
from cftokens.core.names import DEFAULT_MODEL
from cftokens.core.program_options import ProgramOptions
from cftokens.report.episode_view import episode_view, episodes_view


def record(
    prompt: Annotated[str | None, typer.Argument(help="The program's standard input.", show_default=False)] = None,
    *,
    program: o.OneProgram,
    model: o.ModelFlag = DEFAULT_MODEL,
    variant: o.Variant,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The episode's file.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="Read the prompt from a text file.")] = None,
    html: o.Html = None,
    json: o.Json = False,
    chat: o.ProgramChat,
    sampling: o.Sampling,
    decoder: o.Decoder,
    loading: o.Loading,
) -> None:
    """Run a program against a private server, and keep every call that it makes. Exits with 1 if it fails."""
    check_outputs(output, html, inputs=[prompt_file, *named_by(program), sampling.get("schema"), loading.get("steer")])
    given = prompt_input.given_prompt(prompt, {"prompt_file": prompt_file} if prompt_file else {}, chat)
    if given is None:
        given = prompt_input.piped(patience=1) or ""
    with _keeping_partial(output):
        episode = cftokens.record(given, model, **program | chat | sampling | decoder | variant | loading)
    if json:
        show_json(episode.to_dict())
    else:
        show(episode_view(episode))
    _keep(episode, "Episode", output)
    write_page(html, episode)
    note_cut_off(episode.calls)
    if episode.failure:
        raise typer.Exit(1)


def named_by(*options: o.Given) -> list[str]:
    """The words of the programs among these options. Any may be a file, which no output is to replace."""
    commands = [given[name] for given in options for name in ("program", "to_program") if name in given]
    return [word for command in commands for word in ProgramOptions(program=command).words]


def record_factual(prompt: object, model: str, options: o.Given) -> Episode:
    if not isinstance(prompt, str | None):
        raise InputError("A program reads one text, and --messages gives several. Give the prompt as a text.")
    with _keeping_partial(None):
        episode = cftokens.record(prompt or "", model, **options)
    _keep(episode, "Factual", None)
    return episode


def show_counterfactual(
    factual: Episode, model: str | None, options: o.Given, output: Path | None, html: Path | None, json: bool
) -> None:
    if "program" not in options and "to_program" not in options:
        recorded = shlex.join(factual.program.command)
        raise InputError(
            "The program has to run again, and a command is never taken from a file. Give it with --program."
            f" The file says that it was {recorded[:300]!r}."
        )
    with _keeping_partial(output):
        comparison = cftokens.counterfactual(factual, model, program=options.pop("program", None), **options)
    if json:
        show_json(comparison.to_dict())
    else:
        show(episodes_view(comparison, styled()))
    _keep(comparison.counterfactual, "Counterfactual", output)
    write_page(html, comparison)
    note_cut_off(comparison.counterfactual.calls)


def _keep(episode: Episode, role: str, output: Path | None) -> None:
    """Without a file of its own, an episode goes beside the stored traces."""
    path = output or home.new_episode_path()
    try:
        episode.save(path)
    except Error as error:
        if output:
            raise
        note(f"Warning: {error} CFTOKENS_HOME sets where episodes are kept.")
    else:
        note(f"{role}: {path}")


@contextlib.contextmanager
def _keeping_partial(output: Path | None) -> Iterator[None]:
    """Ctrl-C keeps the calls so far, but not in place of an episode that was finished."""
    try:
        yield
    except Interrupted as interrupted:
        is_taken = output is not None and output.exists()
        _keep(interrupted.result, "Interrupted. The episode so far", None if is_taken else output)
        raise
