"""The record command, and what the counterfactual command does with a program."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import cftokens
from cftokens.base import home
from cftokens.base.errors import Error, InputError, Interrupted
from cftokens.cli import options as o
from cftokens.cli import prompt_input
from cftokens.cli.counterfactual_options import Asked
from cftokens.cli.output import check_outputs, note, note_cut_off, show, show_json, write_page
from cftokens.options.chat import ChatOptions
from cftokens.options.names import DEFAULT_MODEL
from cftokens.options.option_set import OptionSet
from cftokens.options.settings import Settings
from cftokens.records.episode import Episode
from cftokens.report.outlines import outline_of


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
    sampling: o.ProgramSampling,
    decoder: o.Decoder,
    loading: o.Loading,
) -> None:
    """Run a program against a private server, and keep every call that it makes. Exits with 1 if it fails."""
    check_outputs(output, html)
    given = prompt_input.given_prompt(prompt, {"prompt_file": prompt_file} if prompt_file else {}, chat)
    given = _or_piped(given)
    with _keeping_partial(output):
        episode = cftokens.record(given, model, **program | chat | sampling | decoder | variant | loading)
    if json:
        show_json(episode.to_dict())
    else:
        show(outline_of(episode))
    _keep(episode, "Episode", output)
    write_page(html, episode)
    note_cut_off(episode.calls)
    if episode.failure:
        raise typer.Exit(1)


def of_episode(asked: Asked, factual: Episode | None) -> None:
    """Without a `factual` from --trace, one is recorded first."""
    if asked.observed is not None or asked.samples > 1 or asked.log:
        raise InputError("--observed, --samples and --log cannot go with a program. Drop them.")
    model = asked.second_model()
    changes = asked.edit | asked.calls | asked.changes
    if "program" in changes:  # it stays apart from --program, since it is not expected to repeat the factual
        changes["to_program"] = changes.pop("program")
    if factual is None:
        factual = _record_factual(asked, model, changes)
    elif "program" in asked.program or "to_program" in changes:
        changes = asked.chat | asked.settings | changes
    else:
        raise InputError(
            "The program has to run again, and a command is never taken from a file. Give it with --program."
            f" The file says that it was {shlex.join(factual.program.command)[:300]!r}."
        )

    options: o.Given = {"program": None} | asked.program | asked.loading | changes
    with _keeping_partial(asked.output):
        comparison = cftokens.counterfactual(factual, model, batch_size=asked.batch_size, **options)
    if asked.json:
        show_json(comparison.to_dict())
    else:
        show(outline_of(comparison))
    _keep(comparison.counterfactual, "Counterfactual", asked.output)
    write_page(asked.html, comparison)
    note_cut_off(comparison.counterfactual.calls)


def _record_factual(asked: Asked, second_model: str | None, changes: o.Given) -> Episode:
    """The program's tools should not run for a change that will be refused."""
    from cftokens.engine.change import Change
    from cftokens.engine.session import session
    from cftokens.episodes.change import check_change
    from cftokens.episodes.folder import WorkingFolder
    from cftokens.episodes.overrides import overrides_of
    from cftokens.episodes.program import describe

    if not isinstance(asked.prompt, str | None):
        raise InputError("A program reads one text, and --messages gives several. Give the prompt as a text.")
    both = asked.chat | asked.settings
    change = Change.parse(second_model, asked.program | asked.loading | changes)
    check_change(session, change, asked.first_model(), overrides_of(OptionSet.parse(both, Settings, ChatOptions)))
    models = [session.pool.place(model, change.options.load) for model in (asked.first_model(), second_model)]
    describe(change.options.program, WorkingFolder(inputs=models), change.options.load)

    prompt = _or_piped(asked.prompt)
    with _keeping_partial(None):
        episode = cftokens.record(prompt, asked.first_model(), **both | asked.program | asked.loading)
    _keep(episode, "Factual", None)
    return episode


def _or_piped(prompt: str | None) -> str:
    """A program may need no prompt, so none is asked for."""
    if prompt is not None:
        return prompt
    return prompt_input.piped(patience=1) or ""


def _keep(episode: Episode, role: str, output: Path | None) -> None:
    """Without a file of its own, an episode goes beside the stored traces."""
    path = output or home.new_episode_path()
    try:
        episode.save(path)
    except Error as error:
        if output:
            raise
        note(f"Warning: {error.message} CFTOKENS_HOME sets where episodes are kept.")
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
