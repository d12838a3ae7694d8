"""What the counterfactual command does with one text: find or make a factual, then write its counterfactual."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cftokens.base import home
from cftokens.base.errors import InputError
from cftokens.base.outputs import refuse_replacing
from cftokens.cli import prompt_input
from cftokens.cli.counterfactual_options import Asked
from cftokens.cli.options import Given
from cftokens.cli.output import keep, keeping_partial, note, note_cut_off, show, show_json, ticker, write_page
from cftokens.options.chat import ChatOptions
from cftokens.options.names import LoadOptions
from cftokens.options.option_set import OptionSet
from cftokens.options.program import refuse_without_episodes
from cftokens.options.settings import SERVER_NOISE, Settings, split_options
from cftokens.records.comparison import Comparison
from cftokens.records.trace import Trace
from cftokens.report.outlines import outline_of
from cftokens.text.prompt import Prompt


def of_text(asked: Asked, stored: Trace | None) -> None:
    """`stored` is the trace that --trace names."""
    if stored and "program" in asked.program:
        raise InputError(
            f"--trace {asked.trace} is one text, and --program goes with an episode. Give the episode's file, whose"
            " path `cftokens record` printed, or drop --program."
        )
    refuse_without_episodes([*asked.program, *asked.calls, *asked.second])
    to = asked.second_model()
    prompt = None
    if stored is None:
        stored, prompt = _starting_point(asked.prompt)
    arms = _Arms.of(asked, stored.settings if stored else Settings())
    if 0 < abs(arms.before["seed"] - arms.after["seed"]) < asked.samples:
        raise InputError("One sample's fresh noise would be another's factual. Set --to-seed further from --seed.")

    if stored and (asked.trace or not _describes_factual(asked)):
        factuals = [stored]
        shared = asked.chat | asked.loading
    else:
        model = asked.first_model(stored)
        _check_second_arm(to or model, arms, asked.loading, bool(asked.observed), bool(asked.edit))
        prompt = Prompt.of(stored.prompt if stored else prompt or "", **asked.chat)
        factuals = _factuals(asked, prompt, model, arms.before | asked.loading)
        shared = asked.loading
    _show(asked, _counterfactuals(factuals, to, asked.edit | shared | arms.after, asked.output))


@dataclass(frozen=True)
class _Arms:
    """The options of each arm. Samples count up from each arm's seed."""

    before: Given
    after: Given
    second: Settings

    @classmethod
    def of(cls, asked: Asked, base: Settings) -> "_Arms":
        changes = asked.changes
        of_prompt = {name: changes.pop(name) for name in ("prompt", *ChatOptions.declared()) if name in changes}
        before, after = split_options(asked.settings, changes, base)
        first = base.changed(before)
        second = first.changed(after)
        if base != Settings():
            before = first.options()
        if asked.log and "power" not in (first.decoder, second.decoder):
            raise InputError("--log records power sampling. Drop it, or use --decoder power or --to-decoder power.")
        logged_arm = after if second.decoder == "power" else before
        logged_arm["log"] = asked.log
        return cls(before | {"seed": first.seed}, after | of_prompt | {"seed": second.seed}, second)


def _describes_factual(asked: Asked) -> bool:
    """Whether the options call for a new factual. Otherwise the newest trace can serve as it is."""
    if asked.first or asked.variant or "steer" in asked.loading:
        return True
    return bool(asked.chat or asked.settings) or asked.observed is not None or asked.samples > 1


def _check_second_arm(model: Any, arms: _Arms, loading: Given, is_observed: bool, is_edited: bool) -> None:
    """The factual should not be written for a second arm that will be refused."""
    from cftokens.engine.session import Setup, session

    if isinstance(model, str):
        load = LoadOptions(**LoadOptions.among(loading | arms.after))
        name = load.name(model)
        load = replace(load, server_samples=arms.second.coupling == SERVER_NOISE)
        session.check(model, Setup(arms.second, load), is_observed, is_edited)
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


def _factuals(asked: Asked, prompt: Prompt, model: Any, options: Given) -> list[Trace]:
    from cftokens.api.generate import generate_each
    from cftokens.api.observe import observe_each

    seeds = [Settings(seed=options["seed"] + number).seed for number in range(asked.samples)]
    log = options.pop("log", None)
    refuse_replacing([log], [model, options])
    given = OptionSet.parse(options, Settings)
    if asked.observed is None:
        return _kept("Factual", None, lambda tick: generate_each(prompt, model, seeds, given, tick, log, progress=True))
    text, is_complete = asked.observed, asked.complete
    return _kept("Factual", None, lambda _: enumerate(observe_each(prompt, text, model, seeds, is_complete, given)))


def _counterfactuals(factuals: list[Trace], model: str | None, changes: Given, output: Path | None) -> list[Comparison]:
    from cftokens.api.counterfactual import counterfactual_each
    from cftokens.engine.change import Change

    log = changes.pop("log", None)
    change = Change.parse(model, changes)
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


def _show(asked: Asked, comparisons: list[Comparison]) -> None:
    write_page(asked.html, *comparisons)
    if asked.json:
        for comparison in comparisons:
            show_json(comparison.to_dict())
    else:
        show(outline_of(*comparisons))
    note_cut_off([text for pair in comparisons for text in (pair.factual, pair.counterfactual)])
