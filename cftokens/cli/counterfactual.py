"""The counterfactual command: find or make a factual, then ask what it would have been."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import cftokens
from cftokens.backends.limits import check_settings
from cftokens.cli import episodes, prompt_input
from cftokens.cli import options as o
from cftokens.cli.output import (
    check_outputs,
    keep,
    keeping_partial,
    leads,
    note,
    note_cut_off,
    resumable,
    show,
    show_json,
    show_summary,
    styled,
    ticker,
    write_page,
)
from cftokens.core import home
from cftokens.core.comparison import Comparison
from cftokens.core.edit_options import EditOptions
from cftokens.core.episode import Episode
from cftokens.core.errors import InputError
from cftokens.core.names import DEFAULT_MODEL, DEFAULT_VOCAB_DIR, LoadOptions, parse_name, with_variant
from cftokens.core.program_options import CallOptions, refuse_without_episodes
from cftokens.core.prompt import ChatOptions, Prompt
from cftokens.core.settings import BATCH_SIZE, Settings, split_options
from cftokens.core.stored import as_stored, has_many, is_run
from cftokens.core.trace import Trace
from cftokens.report.comparison_view import comparison_view, samples_view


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
    given = prompt_input.given_prompt(prompt, source, chat)
    _refuse(
        {
            "--trace holds the factual's prompt. Use --to-prompt to change it.": trace and given is not None,
            "--trace holds the factual's model. Use --to to change it.": trace and (first or (variant and not to)),
            "--observed and --trace both give the factual. Use one of them.": trace and observed is not None,
            "--samples draws new factuals, so it cannot go with --trace. Give a prompt.": trace and samples > 1,
            "--complete describes an observed text. Give --observed, or drop it.": complete and observed is None,
            "-o and --log take one trace, so they cannot go with --samples. Use --json.": samples > 1
            and (output or log),
        }
    )
    EditOptions(**edit)
    to = to and _second_model(to, variant, loading)
    inputs = [
        trace,
        *source.values(),
        decoder.get("draft"),
        chat.get("tools"),
        sampling.get("schema"),
        loading.get("steer"),
        *map(second.get, ("to_draft", "to_tools", "to_schema", "to_steer")),
        *episodes.named_by(program, second),
    ]
    if trace and is_run(trace) and (has_many(trace) or (output and output.suffix == ".jsonl")):
        if not output:
            raise InputError("A run's counterfactual is a run. Name its file with -o.")
        check_outputs(html, inputs=[*inputs, output])
        changes = {name.removeprefix("to_"): value for name, value in second.items()}
        job: o.Given = {"batch_size": batch_size, "shard": shard, "log": log, "progress": leads()}
        options = chat | sampling | decoder | loading | edit | program | calls | changes | job
        with resumable():
            summary = cftokens.counterfactual(trace, to, output=output, **options)
        show_summary(summary, json)
        if html and leads():
            write_page(html, cftokens.compare(trace, output))
        return
    _refuse({"--shard divides a run. Give --trace RUN.jsonl, or drop it.": shard})
    check_outputs(output, html, log, inputs=inputs)
    found = as_stored(trace) if trace else None
    if isinstance(found, Episode) or (found is None and "program" in program):
        _refuse(
            {"--observed, --samples and --log cannot go with a program. Drop them.": observed or samples > 1 or log}
        )
        both = chat | sampling | decoder
        # The name of another program stays apart, since its episode is not expected to repeat the factual.
        changes = {name if name == "to_program" else name.removeprefix("to_"): one for name, one in second.items()}
        if found is None:
            CallOptions(**calls)
            found = episodes.record_factual(given, _first_model(first, variant, None), both | program | loading)
            both = {}
        options = both | loading | edit | program | calls | changes | {"batch_size": batch_size}
        episodes.show_counterfactual(found, to, options, output, html, json)
        return
    refuse_without_episodes(program | calls | second)
    stored, given = (found, None) if found else _starting_point(given)
    arms = _Arms.of(sampling | decoder, second, stored.settings if stored else Settings(), log)
    if 0 < abs(arms.before["seed"] - arms.after["seed"]) < samples:
        raise InputError("One sample's fresh noise would be another's factual. Set --to-seed further from --seed.")

    sets_the_factual = first or variant or chat or sampling or decoder or "steer" in loading
    if stored and (trace or not (sets_the_factual or observed is not None or samples > 1)):
        factuals, shared = [stored], chat | loading
    else:
        model = _first_model(first, variant, stored)
        _check_second_arm(to or model, arms, loading, bool(observed))
        asked = Prompt.of(stored.prompt if stored else given or "", **chat)
        factuals, shared = _factuals(asked, model, observed, complete, samples, arms.before | loading), loading

    comparisons = _counterfactuals(factuals, to, edit | shared | arms.after, output)
    write_page(html, *comparisons)
    if json:
        for comparison in comparisons:
            show_json(comparison.to_dict())
    elif samples > 1:
        show(samples_view(comparisons, styled()))
    else:
        show(comparison_view(comparisons[0], styled()))
    note_cut_off([text for pair in comparisons for text in (pair.factual, pair.counterfactual)])


@dataclass(frozen=True)
class _Arms:
    """The options of each arm. Samples count up from each arm's seed."""

    before: o.Given
    after: o.Given
    second: Settings

    @classmethod
    def of(cls, both: o.Given, to: o.Given, base: Settings, log: Path | None) -> "_Arms":
        changes = {name.removeprefix("to_"): value for name, value in to.items()}
        asked = {name: changes.pop(name) for name in ("prompt", *ChatOptions.declared()) if name in changes}
        before, after = split_options(both, changes, base)
        first = base.changed(before)
        second = first.changed(after)
        if base != Settings():
            before = first.options()
        if log and "power" not in (first.decoder, second.decoder):
            raise InputError("--log records power sampling. Drop it, or use --decoder power or --to-decoder power.")
        (after if second.decoder == "power" else before)["log"] = log
        return cls(before | {"seed": first.seed}, after | asked | {"seed": second.seed}, second)


def _refuse(conflicts: dict[str, Any]) -> None:
    for message, found in conflicts.items():
        if found:
            raise InputError(message)


def _check_second_arm(model: Any, arms: _Arms, loading: o.Given, is_observed: bool) -> None:
    """The factual should not be written for a second arm that will be refused."""
    from cftokens.api._session import session

    if isinstance(model, str):
        load = LoadOptions(**LoadOptions.among(loading | arms.after))
        name = load.name(model)
        check_settings(name.backend, arms.second, is_observed)
        session.pool.check_edits(name, load)


def _starting_point(given: Any) -> tuple[Trace | None, Any]:
    """The prompt, or else the newest trace to take it from."""
    path = home.newest()
    if given is None:
        given = prompt_input.piped(patience=1) if path else prompt_input.ask()
    if path is None or given is not None:
        return None, given
    trace = Trace.load(path)
    note(f"Taking the prompt {trace.prompt.text[-60:]!r}, seed {trace.seed} and settings of the newest trace, {path}.")
    return trace, None


def _first_model(name: str | None, variant: o.Given, stored: Trace | None) -> Any:
    if stored and not (name or variant):
        return stored.model
    name = name or (stored.model.name if stored else DEFAULT_MODEL)
    return with_variant(name, variant.get("quantize"), variant.get("dtype"))


def _second_model(name: str, variant: o.Given, loading: o.Given) -> str:
    """--quantize and --dtype set both arms, unless --to says otherwise."""
    own = parse_name(name, loading.get("vocab_dir", DEFAULT_VOCAB_DIR))
    return with_variant(
        name, None if own.quantization else variant.get("quantize"), None if own.dtype else variant.get("dtype")
    )


def _factuals(
    prompt: Prompt, model: Any, observed: str | None, complete: bool, samples: int, options: o.Given
) -> list[Trace]:
    from cftokens.api.generate import generate_each
    from cftokens.api.observe import observe_each

    seeds = [Settings(seed=options["seed"] + number).seed for number in range(samples)]
    if observed is None:
        return _kept("Factual", None, lambda tick: generate_each(prompt, model, seeds, tick, progress=True, **options))
    options.pop("log", None)
    return _kept(
        "Factual", None, lambda _: enumerate(observe_each(prompt, observed, model, seeds, complete, **options))
    )


def _counterfactuals(
    factuals: list[Trace], model: str | None, changes: o.Given, output: Path | None
) -> list[Comparison]:
    from cftokens.api._session import session
    from cftokens.api.counterfactual import counterfactual_each
    from cftokens.engine.counterfactuals import Change

    prompt, log = changes.pop("prompt", None), changes.pop("log", None)
    change = Change(session, model, prompt, changes)
    made = _kept("Counterfactual", output, lambda tick: counterfactual_each(factuals, change, tick, log, progress=True))
    return list(map(Comparison, factuals, made))


def _kept(role: str, output: Path | None, make: Callable[[Any], Iterator[tuple[int, Trace]]]) -> list[Trace]:
    """The traces in their order. Those that are finished are stored, however the work ends."""
    traces: dict[int, Trace] = {}
    try:
        with keeping_partial("", output), ticker(role) as tick:
            traces.update(make(tick))
    finally:
        for number in sorted(traces):
            keep(traces[number], role, output)
    return [traces[number] for number in sorted(traces)]
