"""Replay: would this model, under this noise, have written these tokens?"""

import functools
import math
import statistics
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Unpack

import torch

from cftokens.backends.pool import ModelLike, announce, resolve
from cftokens.backends.protocol import Model
from cftokens.core.errors import InputError, warn
from cftokens.core.names import Machine, MachineOptions
from cftokens.core.serialization import to_data
from cftokens.core.stored import TraceLike, as_trace, is_run, read_run
from cftokens.core.trace import ModelInfo, Step, Trace
from cftokens.engine import noise_source as couplings
from cftokens.engine.arm import Request, World
from cftokens.engine.edits import Edit
from cftokens.engine.rounding import rounding
from cftokens.sampling.coupling import Coupling
from cftokens.sampling.filters import distribution

_LISTED = 1000


@dataclass(frozen=True)
class Mismatch:
    step: int
    recorded: str
    chosen: str
    #: How far the recorded token's score fell short. None if it has no score here.
    gap: float | None
    #: Whether rounding can account for it.
    near_tie: bool
    id: str | int | None = None
    sample: int | None = None


@dataclass(frozen=True)
class Replay:
    #: How many tokens were checked. Forced ones are not.
    tokens: int
    #: The share of them that the model chose again.
    agreement: float
    #: The step of the first mismatch that is no near-tie.
    first_mismatch: int | None
    near_ties: int
    #: Of the tokens that were chosen again.
    median_margin: float | None
    traces: int
    traces_differing: int
    #: The first thousand.
    mismatches: tuple[Mismatch, ...]

    def to_dict(self) -> dict[str, Any]:
        return to_data(self)


#: What became of one token: a mismatch, or else the margin that it won by.
_Outcome = Mismatch | float | None


def replay(
    trace: TraceLike, model: ModelLike = None, tokenizer: Any = None, **options: Unpack[MachineOptions]
) -> Replay:
    """Check a trace, or every trace of a run. With another `model`, audit whether that one wrote it."""
    machine = Machine.of(options)
    announce(model, tokenizer)
    traces = read_run(trace) if not isinstance(trace, Trace) and is_run(trace) else [as_trace(trace)]
    # The rows of a run share a model, which is looked for once.
    find = functools.lru_cache(1)(lambda info: resolve(info if model is None else model, machine, tokenizer))
    return _summary(_check(one, find, machine) for one in traces)


@torch.inference_mode()
def _check(trace: Trace, find: Callable[[ModelInfo], Model], machine: Machine) -> list[_Outcome]:
    origin = trace if trace.observed else trace.origin
    noise = couplings.inherited(origin, trace.start, machine) if origin else None
    model = find(trace.model)
    if trace.joint_vocabulary and model.info.device != trace.model.device:
        warn(f"Stream noise differs by device, and this trace was made on {trace.model.device}.")
    settings = trace.settings.changed({"decoder": "plain"}) if trace.settings.follows_noise else trace.settings
    world = World(model, settings, machine, trace.draft, rivals=1, joint_fingerprint=trace.joint_vocabulary)
    prompt_ids = trace.prompt_token_ids if model.reads(trace) else model.encode(trace.prompt)
    if model.info == trace.model and model.encode(trace.prompt) != prompt_ids:
        warn("The trace's prompt no longer gives its prompt_token_ids. It is the ids that are replayed.")
    forced = Edit.of(trace, None, None, None).forced(model, trace.prompt)
    request = Request(trace.prompt, prompt_ids, trace.seed, forced, trace.start, origin, noise)
    steps = _recorded(trace, world, request)

    if not settings.follows_noise:
        outcomes = list(_run_again(world, request, steps, trace.finish_reason == "interrupted"))
    else:
        slack = rounding(world.model, trace)
        outcomes = list(_teacher_force(world, request, steps, slack, stepwise=False))
        # Running clocks add up rounding, so a model is given its own passes before it fails.
        if settings.coupling == "clock" and not world.model.steady and any(map(_is_real, outcomes)):
            outcomes = list(_teacher_force(world, request, steps, slack, stepwise=True))
    return [replace(o, id=trace.id, sample=trace.sample) if isinstance(o, Mismatch) else o for o in outcomes]


def _recorded(trace: Trace, world: World, request: Request) -> list[Step]:
    """The trace's steps, in the tokens of the model that is to check them."""
    model = world.model
    if model.reads(trace):
        if world.trace(request, trace.steps, trace.finish_reason, {}).text != trace.text:
            raise InputError("The trace's text is not what its token ids spell. It was altered: restore it.")
        return trace.steps
    rest = trace.text[trace.offsets[trace.forced] :]
    tokens = model.table.spell(rest.encode()) if request.forced else model.spell(rest, trace.prompt)
    tokens += sorted(model.table.stop_ids)[: trace.finish_reason == "stop"]
    steps = [Step(token, "", index, None, None, None, None, forced=True) for token, index in request.forced]
    return steps + [Step(token, "", index, None, None, None, None) for index, token in enumerate(tokens, trace.start)]


def _teacher_force(
    world: World, request: Request, steps: list[Step], slack: float, stepwise: bool
) -> Iterator[_Outcome]:
    model, sampler, coupling = world.model, world.sampler, world.noise(request)
    scan = model.scan(request.prompt_ids, [step.token_id for step in steps], stepwise)
    for at, (logits, step) in enumerate(zip(scan, steps, strict=True)):
        if step.forced:
            continue
        (again,) = sampler.sample(logits[None], [coupling.fork()], [step.index])
        # A text that we spelled ourselves may have any of an entry's ids.
        spelled = step.noise is None and model.columns.leader(again.token_id) == model.columns.leader(step.token_id)
        agrees = spelled or again.token_id == step.token_id
        yield again.margin if agrees else _mismatch(world, logits, coupling, at, step, again, slack)
        if world.settings.coupling == "clock":  # the clocks go on as they did for the recorded token
            sampler.follow(logits, coupling, step if step.noise is not None else replace(again, token_id=step.token_id))


def _mismatch(
    world: World, logits: torch.Tensor, coupling: Coupling, at: int, step: Step, again: Step, slack: float
) -> Mismatch:
    """A near-tie is a mismatch that goes away when two logits move by no more than rounding moves them."""
    model, sampler = world.model, world.sampler
    nudged = logits.to(torch.float64, copy=True)
    nudged[step.token_id] += slack
    nudged[again.token_id] -= slack
    near_tie = sampler.sample(nudged[None], [coupling.fork()], [step.index])[0].token_id == step.token_id

    p = distribution(logits[None], sampler.settings)
    column = model.columns.leader(step.token_id) if coupling.merges_twins else step.token_id
    speed = float((model.columns.merged(p) if coupling.merges_twins else p)[0, column])
    speed /= float(coupling.clocks(step.index)[column]) if sampler.settings.temperature else 1
    gap = (again.logprob or 0) + (again.noise or 0) - math.log(speed) if speed else None
    return Mismatch(at, model.table.label(step.token_id), model.table.label(again.token_id), gap, near_tie)


def _run_again(world: World, request: Request, steps: list[Step], partial: bool) -> Iterator[_Outcome]:
    """One pass cannot check a chain's moves or a rejection's draws."""
    if partial and world.settings.decoder == "power":
        raise InputError("An interrupted power-sampling trace is no final text, so it cannot be replayed.")
    again, label = world.generate_one(request).steps, world.model.table.label
    for at, step in enumerate(steps):
        if step.forced:
            continue
        if at < len(again) and again[at].token_id == step.token_id:
            yield again[at].margin
        else:
            yield Mismatch(at, label(step.token_id), label(again[at].token_id) if at < len(again) else "", None, False)


def _is_real(outcome: _Outcome) -> bool:
    return isinstance(outcome, Mismatch) and not outcome.near_tie


def _summary(checked: Iterable[list[_Outcome]]) -> Replay:
    tokens = wrong = near_ties = traces = differing = 0
    first, margins = None, array("f")
    listed: list[Mismatch] = []
    for outcomes in checked:
        mismatches = [outcome for outcome in outcomes if isinstance(outcome, Mismatch)]
        real = [mismatch.step for mismatch in mismatches if not mismatch.near_tie]
        first = real[0] if real and first is None else first
        tokens, wrong, traces = tokens + len(outcomes), wrong + len(mismatches), traces + 1
        near_ties, differing = near_ties + len(mismatches) - len(real), differing + bool(real)
        listed += mismatches[: _LISTED - len(listed)]
        margins.extend(outcome for outcome in outcomes if isinstance(outcome, float))
    median = statistics.median(margins) if margins else None
    return Replay(tokens, 1 - wrong / max(tokens, 1), first, near_ties, median, traces, differing, tuple(listed))
