"""Checking recorded tokens against what a model would choose under their noise."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from cftokens.core.errors import InputError
from cftokens.core.results import Mismatch
from cftokens.core.trace import Step, Trace
from cftokens.engine.arm import Request
from cftokens.engine.generation import generate_one
from cftokens.engine.rounding import rounding
from cftokens.engine.teacher_forcing import teacher_force
from cftokens.sampling.coupling import Coupling
from cftokens.sampling.filters import distribution

#: What became of one token: a mismatch, or else the margin that it won by.
Outcome = Mismatch | float | None


@torch.inference_mode()
def verify(pairs: list[tuple[Trace, Request]]) -> list[list[Outcome]]:
    """The outcomes of traces, each with the request that would write it. The requests have one arm."""
    arm = pairs[0][1].arm
    checks = [_Check(trace, request, _recorded(trace, request), request.noise()) for trace, request in pairs]
    if not arm.settings.follows_noise:
        return [[*_run_again(check), *_wrong_ending(check)] for check in checks]
    _teacher_force(checks, stepwise=False)
    # Running clocks add up rounding, so a model is given its own passes before it fails.
    if checks[0].coupling.has_memory and not arm.model.keeps_tokens:
        failed = [check for check in checks if any(map(_is_real, check.outcomes))]
        for check in failed:
            check.coupling, check.outcomes, check.done = check.request.noise(), [], 0
            _teacher_force([check], stepwise=True)
    return [check.outcomes + _wrong_ending(check) for check in checks]


@dataclass
class _Check:
    trace: Trace
    request: Request
    #: In the tokens of the model that checks them.
    steps: list[Step]
    coupling: Coupling
    outcomes: list[Outcome] = field(default_factory=list)
    done: int = 0

    def take(self, logits: torch.Tensor) -> None:
        """Check the next steps. Where the noise has no memory, they race together."""
        sampler, coupling = self.request.arm.sampler, self.coupling
        first, self.done = self.done, self.done + len(logits)
        start = min(max(first, len(self.request.forced)), self.done)
        size = 1 if coupling.has_memory else len(logits)
        for at in range(start, self.done, size):
            block, steps = logits[at - first : at - first + size], self.steps[at : min(at + size, self.done)]
            chosen = sampler.sample(block, [coupling.fork()] * len(steps), [step.index for step in steps])
            for place, (step, again) in enumerate(zip(steps, chosen, strict=True)):
                agrees = self._agree(step, again)
                self.outcomes.append(again.margin if agrees else self._mismatch(block[place], at + place, again))
                if coupling.has_memory:  # the clocks go on as they did for the recorded token
                    recorded = step if step.noise is not None else replace(again, token_id=step.token_id)
                    sampler.follow(block[place], coupling, recorded)

    def _agree(self, step: Step, again: Step) -> bool:
        """A text that we spelled ourselves may have any of an entry's ids."""
        leader = self.request.arm.model.columns.leader
        return again.token_id == step.token_id or (
            step.noise is None and leader(again.token_id) == leader(step.token_id)
        )

    def _mismatch(self, logits: torch.Tensor, at: int, again: Step) -> Mismatch:
        """A near-tie is a mismatch that goes away when two logits move by no more than rounding moves them."""
        model, sampler, coupling, step = self.request.arm.model, self.request.arm.sampler, self.coupling, self.steps[at]
        nudged, slack = logits.to(torch.float64, copy=True), rounding(model, self.trace)
        nudged[step.token_id] += slack
        nudged[again.token_id] -= slack
        near_tie = sampler.sample(nudged[None], [coupling.fork()], [step.index])[0].token_id == step.token_id

        p = distribution(logits[None], sampler.settings)
        column = model.columns.leader(step.token_id) if coupling.merges_twins else step.token_id
        speed = float((model.columns.merged(p) if coupling.merges_twins else p)[0, column])
        speed /= float(coupling.clocks(step.index)[column]) if sampler.settings.temperature else 1
        gap = (again.logprob or 0) + (again.noise or 0) - math.log(speed) if speed else None
        return Mismatch(at, model.table.label(step.token_id), model.table.label(again.token_id), gap, near_tie)


def _teacher_force(checks: list[_Check], stepwise: bool) -> None:
    texts = [(check.request.prompt_ids, [step.token_id for step in check.steps]) for check in checks]
    for number, logits in teacher_force(checks[0].request.arm.model, texts, stepwise):
        checks[number].take(logits)


def _recorded(trace: Trace, request: Request) -> list[Step]:
    model = request.arm.model
    if model.reads(trace):
        if request.trace(trace.steps, trace.finish_reason, {}).text != trace.text:
            raise InputError("The trace's text is not what its token ids spell. It was altered: restore it.")
        return trace.steps
    rest = trace.text[trace.offsets[trace.forced] :]
    tokens = model.table.spell(rest.encode()) if request.forced else model.spell(rest, trace.prompt)
    tokens += sorted(model.table.stop_ids)[: trace.finish_reason == "stop"]
    steps = [Step(token, "", index, None, None, None, None, forced=True) for token, index in request.forced]
    return steps + [Step(token, "", index, None, None, None, None) for index, token in enumerate(tokens, trace.start)]


def _wrong_ending(check: _Check) -> list[Outcome]:
    """A text that was cut short has only tokens that agree, but does not end as it says."""
    trace, request, reason = check.trace, check.request, check.trace.finish_reason
    if reason not in ("stop", "stop_string", "length") or trace.observed or not request.arm.model.reads(trace):
        return []
    ending = replace(request.ending(), unstoppable=0)
    ends = bool(trace.token_ids) and ending(trace.token_ids)
    if ends == reason or (reason == "length" and len(trace.token_ids) >= ending.max_new_tokens):
        return []
    return [Mismatch(len(trace.steps), f"(the end: {reason})", f"(the end: {ends})" if ends else "(more)", None, False)]


def _run_again(check: _Check) -> Iterator[Outcome]:
    """One pass cannot check a chain's moves or a rejection's draws."""
    if check.trace.finish_reason == "interrupted" and check.trace.settings.decoder == "power":
        raise InputError("An interrupted power-sampling trace is no final text, so it cannot be replayed.")
    again, label = generate_one(check.request).steps, check.request.arm.model.table.label
    for at, step in enumerate(check.steps):
        if step.forced:
            continue
        if at < len(again) and again[at].token_id == step.token_id:
            yield again[at].margin
        else:
            yield Mismatch(at, label(step.token_id), label(again[at].token_id) if at < len(again) else "", None, False)


def _is_real(outcome: Outcome) -> bool:
    return isinstance(outcome, Mismatch) and not outcome.near_tie
