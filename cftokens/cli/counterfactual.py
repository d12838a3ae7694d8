"""The counterfactual command: its options, and whether they are about a text, an episode or a whole run."""

from pathlib import Path
from typing import Annotated

import typer

import cftokens
from cftokens.base.errors import InputError
from cftokens.cli import options as o
from cftokens.cli import prompt_input
from cftokens.cli.counterfactual_options import Asked
from cftokens.cli.counterfactual_text import of_text
from cftokens.cli.episodes import of_episode
from cftokens.cli.output import check_outputs, leads, resumable, show_summary, write_page
from cftokens.options.names import LoadOptions
from cftokens.options.settings import BATCH_SIZE
from cftokens.records.episode import Episode
from cftokens.records.stored import as_stored, has_many, is_run, read_rows, read_run


def counterfactual(
    prompt: o.PromptArgument = None,
    *,
    trace: Annotated[str | None, typer.Option(help="Start from this trace, episode or run, such as `last`.")] = None,
    first: Annotated[
        str | None, typer.Option("--from", "--model", help=f"The first text's model. {o.MODEL_HELP}")
    ] = None,
    to: Annotated[str | None, typer.Option(help="The second text's model, if it is another.")] = None,
    variant: o.Variant,
    edit: o.EditFlags,
    observed: Annotated[str | None, typer.Option(help="A text that --from is supposed to have written.")] = None,
    complete: Annotated[bool, typer.Option("--complete", help="The model stopped at the observed text's end.")] = False,
    samples: Annotated[int, typer.Option(min=1, help="Repeat with this many seeds, counting up from --seed.")] = 1,
    output: o.Output = None,
    batch_size: o.BatchSize = BATCH_SIZE,
    shard: o.Shard = None,
    html: o.Html = None,
    json: o.Json = False,
    second: o.SecondArm,
    program: o.OneProgram,
    calls: o.CallFlags,
    source: o.Source,
    chat: o.ChatFlags,
    sampling: o.Sampling,
    decoder: o.Decoder,
    log: o.Log = None,
    loading: o.Loading,
) -> None:
    """Ask what a text or an episode would have been, under the same noise, had something else been different."""
    asked = Asked(
        prompt=prompt_input.given_prompt(prompt, source, chat),
        trace=trace,
        observed=observed,
        complete=complete,
        samples=samples,
        first=first,
        to=to,
        variant=variant,
        chat=chat,
        settings=sampling | decoder,
        loading=loading,
        program=program,
        second=second,
        edit=edit,
        calls=calls,
        batch_size=batch_size,
        shard=shard,
        output=output,
        html=html,
        log=log,
        json=json,
    )
    if trace and first:
        _name_server(first, trace, asked)
    if trace and _means_whole_run(trace, output):
        check_outputs(html)
        if html and output and html.resolve() == output.resolve():
            raise InputError(f"Two outputs would be written to {html}. Give each a file of its own.")
        _of_run(asked, trace)
        return
    if shard:
        raise InputError("--shard divides a run. Give --trace RUN.jsonl, or drop it.")
    check_outputs(output, html, log)

    stored = as_stored(trace) if trace else None
    if isinstance(stored, Episode) or (stored is None and "program" in program):
        of_episode(asked, stored)
    else:
        of_text(asked, stored)


def _name_server(url: str, trace: str, asked: Asked) -> None:
    """With --trace, --from only says that the trace's own server may be contacted."""
    from cftokens.engine.session import session

    stored = next(read_rows(trace)) if is_run(trace) else as_stored(trace)
    load = LoadOptions(**LoadOptions.among(asked.loading))
    if load.name(url).name not in {stored.model.name, *(call.model.name for call in stored.calls)}:
        raise InputError(f"--trace holds the factual's model, {stored.model.name}. Use --to to change it.")
    session.pool.register(url, load)


def _means_whole_run(trace: str, output: Path | None) -> bool:
    """A run of one row stands for that row, unless the output is named like a run."""
    if not is_run(trace):
        return False
    return has_many(trace) or (output is not None and output.suffix == ".jsonl")


def _of_run(asked: Asked, run: str) -> None:
    next(read_run(run), None)  # a run of episodes is refused
    if not asked.output:
        raise InputError("A run's counterfactual is a run. Name its file with -o.")
    both = asked.chat | asked.settings | asked.loading | asked.program
    job: o.Given = {"batch_size": asked.batch_size, "shard": asked.shard, "log": asked.log, "progress": leads()}
    options = both | asked.edit | asked.calls | asked.changes | job
    with resumable():
        summary = cftokens.counterfactual(run, asked.second_model(), output=asked.output, **options)
    show_summary(summary, asked.json)
    if asked.html and leads():
        write_page(asked.html, cftokens.compare(run, asked.output))
