"""Checking recorded tokens against what a model would choose under their noise."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from cftokens.backends.protocol import Text
from cftokens.base.errors import InputError
from cftokens.engine.arm import Request
from cftokens.engine.generation import generate_one
from cftokens.engine.processors.batch import batch_for
from cftokens.engine.replay_result import Mismatch
from cftokens.engine.rounding import rounding
from cftokens.engine.teacher_forcing import audit, audit_request, pick_of, teacher_force
from cftokens.records.trace import Step, Trace
from cftokens.sampling.coupling import Coupling
from cftokens.sampling.filters import distribution, probability_error
from cftokens.sampling.race import parts_of, winning_time

#: What became of one token: a mismatch, or else the margin that it won by.
Outcome = Mismatch | float | None


@torch.inference_mode()
def verify(pairs: list[tuple[Trace, Request]]) -> list[list[Outcome]]:
    """The outcomes of traces, each with the request that would write it. The requests have one arm."""
    arm = pairs[0][1].arm
    checks = [_Check(trace, request, _recorded(trace, request), request.noise()) for trace, request in pairs]
    if not arm.settings.follows_noise:
        return [[*_run_again(check), *_wrong_ending(check)] for check in checks]
    if arm.model.own_loop_rows:
        return [[*outcomes, *_wrong_ending(check)] for check, outcomes in zip(checks, _audited(checks), strict=True)]
    _teacher_force(checks, stepwise=False)
    # Running clocks add up rounding. So before a text fails, that is allowed for, and the model gets its own passes.
    if checks[0].coupling.has_memory:
        for check in checks:
            if any(map(_is_real, check.outcomes)):
                check.again(stepwise=False)
            if any(map(_is_real, check.outcomes)) and not arm.model.keeps_tokens:
                check.again(stepwise=True)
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
    #: How far rounding may have moved each clock. It is kept only for a second look at a text that failed.
    doubt: torch.Tensor | None = None

    @property
    def slack(self) -> float:
        return rounding(self.request.arm.model, self.trace)

    def again(self, stepwise: bool) -> None:
        self.coupling, self.outcomes, self.done = self.request.noise(), [], 0
        # Inherited clocks have run already.
        used = self.coupling.clocks(0) - self.request.arm.fresh_noise(self.request.seed).clocks(0)
        self.doubt = used.abs_().mul_(math.expm1(min(self.slack / (self.trace.settings.temperature or 1), 1)))
        _teacher_force([self], stepwise)

    def take(self, logits: torch.Tensor) -> None:
        """Check the next steps. They race together, unless each one's noise depends on how the last one went."""
        first, self.done = self.done, self.done + len(logits)
        logits, first = logits[max(len(self.request.forced) - first, 0) :], max(first, len(self.request.forced))
        if self.coupling.has_memory and self.steps[-1].noise is None:  # no times were recorded for these tokens
            parts = [slice(at, at + 1) for at in range(len(logits))]
        else:
            parts = parts_of(logits) if self.coupling.has_memory else [slice(0, len(logits))]
        for part in parts:
            self._race(logits[part], first + part.start)

    def looked_at_again(self, at: int, audited: Step) -> Mismatch:
        """Whether rounding took a token across a filter's edge shows only in all the logits."""
        arm = self.request.arm
        texts = {0: Text(self.request.prompt_ids, [step.token_id for step in self.steps[:at]])}
        logits = batch_for(arm.model, arm.settings, texts, {0: self.request.prompt}).logits(texts)[0]
        rival = audited.runner_up
        assert rival
        again = replace(audited, token_id=rival.token_id, logprob=rival.logprob, noise=rival.noise)
        return self._mismatch(logits, at, again, self.coupling, None)

    def _race(self, logits: torch.Tensor, first: int) -> None:
        sampler, steps = self.request.arm.sampler, self.steps[first : first + len(logits)]
        noises, doubts = [self.coupling] * len(steps), [self.doubt] * len(steps)
        for at, step in enumerate(steps if self.coupling.has_memory else ()):
            noises[at], doubts[at] = self.coupling.fork(), self.doubt
            self._follow(logits[at], step)
        chosen = sampler.sample(logits, [noise.fork() for noise in noises], [step.index for step in steps])
        for at, (step, again) in enumerate(zip(steps, chosen, strict=True)):
            if self._agree(step, again):
                self.outcomes.append(again.margin)
            else:
                self.outcomes.append(self._mismatch(logits[at], first + at, again, noises[at], doubts[at]))
            if self.coupling.has_memory and step.noise is None:
                self._follow(logits[at], replace(again, token_id=step.token_id))

    def _follow(self, logits: torch.Tensor, step: Step) -> None:
        """The clocks go on as they did for the recorded token. Each is as unsure as what has been taken off it."""
        arm = self.request.arm
        if not (arm.settings.temperature and (time := winning_time(step))):
            return
        arm.sampler.follow(logits, self.coupling, step)
        if self.doubt is not None:
            error = arm.model.columns.merged(probability_error(logits[None], arm.settings, self.slack))[0]
            self.doubt = self.doubt.add(error, alpha=time)
            self.doubt[arm.model.columns.leader(step.token_id)].zero_()

    def _agree(self, step: Step, again: Step) -> bool:
        """A text that we spelled ourselves may have any of an entry's ids."""
        leader = self.request.arm.model.columns.leader
        return again.token_id == step.token_id or (
            step.noise is None and leader(again.token_id) == leader(step.token_id)
        )

    def _mismatch(
        self, logits: torch.Tensor, at: int, again: Step, coupling: Coupling, doubt: torch.Tensor | None
    ) -> Mismatch:
        """A near-tie is a mismatch that goes away when logits and clocks move by no more than rounding moves them."""
        model, sampler, step = self.request.arm.model, self.request.arm.sampler, self.steps[at]
        column = model.columns.leader(step.token_id) if coupling.merges_twins else step.token_id
        # Against all its rivals at once, and against the winner alone, which may then fall to a filter.
        nudged = logits.double().repeat(2, 1)
        nudged[0, step.token_id] += 2 * self.slack
        nudged[1, step.token_id] += self.slack
        nudged[1, again.token_id] -= self.slack
        kind = coupling if doubt is None else _Favouring(coupling, doubt, column)
        tries = sampler.sample(nudged, [kind.fork(), kind.fork()], [step.index] * 2)
        near_tie = step.token_id in (one.token_id for one in tries)

        p = distribution(logits[None], sampler.settings)
        speed = float((model.columns.merged(p) if coupling.merges_twins else p)[0, column])
        speed /= float(coupling.clocks(step.index)[column]) if sampler.settings.temperature else 1
        gap = (again.logprob or 0) + (again.noise or 0) - math.log(speed) if speed else None
        return Mismatch(at, model.table.label(step.token_id), model.table.label(again.token_id), gap, near_tie)


class _Favouring(Coupling):
    """Clocks that are as kind to one column as their rounding allows."""

    def __init__(self, coupling: Coupling, doubt: torch.Tensor, column: int) -> None:
        super().__init__(coupling.seed, coupling.keys)
        self.twin_ranges, self._clocks = coupling.twin_ranges, coupling.clocks(0) + doubt
        self._clocks[column] = (self._clocks[column] - 2 * doubt[column]).clamp(min=1e-100)

    def clocks(self, index: int) -> torch.Tensor:
        return self._clocks


def _teacher_force(checks: list[_Check], stepwise: bool) -> None:
    texts = [(check.request.prompt_ids, [step.token_id for step in check.steps]) for check in checks]
    arm = checks[0].request.arm
    prompts = [check.request.prompt for check in checks]
    for number, logits in teacher_force(arm.model, texts, stepwise, settings=arm.settings, prompts=prompts):
        checks[number].take(logits)


def _audited(checks: list[_Check]) -> Iterator[list[Outcome]]:
    arm, requests = checks[0].request.arm, []
    for check in checks:
        forced = [(step.token_id, step.index) for step in check.steps]
        own = check.request
        arm.model.check(own.prompt_ids, [token for token, _ in forced])
        requests.append(audit_request(arm.model, own.prompt, own.prompt_ids, arm.settings, own.seed, forced))
    label = arm.model.table.label
    for check, steps in zip(checks, audit(arm.model, requests), strict=True):
        outcomes: list[Outcome] = []
        for at, step in list(enumerate(steps))[len(check.request.forced) :]:
            gap, reach = -(step.margin or 0), 2 * check.slack / (arm.settings.temperature or 1)
            if pick_of(step) == step.token_id:
                outcomes.append(step.margin)
            elif gap > reach and arm.settings.filters and not any(map(_is_real, outcomes)):
                outcomes.append(check.looked_at_again(at, step))
            else:
                gap_shown = None if step.logprob is None else gap
                outcomes.append(Mismatch(at, label(step.token_id), label(pick_of(step)), gap_shown, gap <= reach))
        yield outcomes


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
