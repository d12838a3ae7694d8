"""Trying other tokens at the steps of a text, for a budget of generated tokens."""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import torch

from cftokens.attribution.rivals import Design, Rivals
from cftokens.attribution.token_results import ExplainedStep, Explanation
from cftokens.backends.cores import sharing_cores
from cftokens.engine.arm import Arm, Request
from cftokens.engine.row import Row
from cftokens.engine.scheduler import Scheduler
from cftokens.engine.teacher_forcing import scan_trace
from cftokens.evaluation.intervals import Estimate
from cftokens.options.settings import BATCH_SIZE
from cftokens.records.trace import Step, Trace
from cftokens.sampling.coupling import Coupling
from cftokens.sampling.filters import distribution

_LEAST_BUDGET, _MOST_BUDGET = 200, 20_000
_SHORTEST = 10  # tokens to expect after a rival, which may well reopen a text that was about to end
_STEPS_A_WAVE = 128  # each may hold clocks of its own


class Attribution:
    """`noise` is what the trace's first sampled token met, if its seed does not give that."""

    def __init__(
        self, trace: Trace, arm: Arm, noise: Coupling | None, score: Callable[[Trace], float], tries: int
    ) -> None:
        self._trace, self._arm, self._scorer, self._most_tries = trace, arm, score, tries
        self._base = Request(arm, trace.prompt, trace.prompt_token_ids, trace.seed, inherited=noise)
        self._score, self.spent = score(trace), 0
        sampled = range(trace.forced, len(trace.steps))
        self._doubts = {at: max(-math.expm1(trace.steps[at].logprob or 0), 0) for at in sampled}
        self._rivals: dict[int, Rivals] = {}
        self._tries = dict.fromkeys(sampled, 0)
        #: By step and rival: the score, and the text.
        self._outcomes: dict[tuple[int, int], tuple[float, str]] = {}

    @property
    def usual_budget(self) -> int:
        """A tenth of what trying every step is likely to take."""
        whole = self._most_tries * sum(map(self._cost, self._doubts))
        return min(max(whole // 10, _LEAST_BUDGET), _MOST_BUDGET)

    @torch.inference_mode()
    def spend(self, budget: int) -> Iterator[int]:
        """Yields the tokens generated so far. Texts may come out long, so each wave leaves some for the next."""
        for at, logits in self._logits(len(self._trace.steps)):
            if (others := self._others(at, logits)).any():
                self._rivals[at] = Rivals.of(others, self._trace.seed, at, self._most_tries)
        while wanted := self._wave(budget - self.spent):
            yield from self._try(wanted, budget)

    def _try(self, wanted: list[tuple[int, int]], budget: int) -> Iterator[int]:
        """Write on from each step's rival, until the budget is spent."""
        noises = self._noises({at for at, _ in wanted})
        tries: dict[Row, tuple[int, int, Request]] = {}
        waiting: list[Row] = []
        for at, token in wanted:
            request, row = self._row(at, token, noises[at])
            tries[row] = at, token, request
            if row.finish_reason:
                self._finish(row, *tries[row])
            else:
                waiting.append(row)

        scheduler = Scheduler(BATCH_SIZE)
        while rows := [*scheduler.running, *waiting]:
            if self.spent + min(len(rows), BATCH_SIZE) > budget:
                least_doubt = min(rows, key=lambda row: self._doubts[tries[row][0]])
                scheduler.cancel(least_doubt)
                waiting = [row for row in waiting if row is not least_doubt]
                continue
            while waiting and scheduler.has_place(waiting[0].model, waiting[0].decoder):
                scheduler.admit(waiting.pop(0))
            before = sum(len(row.tokens) for row in rows)
            with sharing_cores():
                finished = scheduler.step()
            self.spent += sum(len(row.tokens) for row in rows) - before
            for row in finished:
                self._finish(row, *tries[row])
            yield self.spent

    def result(self) -> Explanation:
        steps = sorted(map(self._explained, self._doubts), key=lambda s: (s.effect is None, -s.weight, -s.doubt))
        return Explanation(self._score, tuple(steps), self.spent, self._trace)

    def _cost(self, at: int) -> int:
        return min(max(len(self._trace.steps) - at - 1, _SHORTEST), self._trace.limit - at - 1)

    def _logits(self, stop: int) -> Iterator[tuple[int, torch.Tensor]]:
        steps = enumerate(scan_trace(self._arm.model, self._trace, stop))
        return islice(steps, self._trace.forced, None)

    def _others(self, at: int, logits: torch.Tensor) -> torch.Tensor:
        columns, written = self._arm.model.columns, self._trace.token_ids[at]
        same = columns.tensor(columns.twins.get(columns.leader(written), [written]))
        return distribution(logits[None], self._arm.settings)[0].index_fill_(0, same, 0)

    def _unsure(self, at: int) -> float:
        """How far a step's place in the ranking may be off. It depends on no score, so the estimates stay unbiased."""
        tries = self._tries[at]
        return self._doubts[at] * (self._rivals[at].design(tries).rest if tries else 1) / math.sqrt(tries + 1)

    def _wave(self, left: int) -> list[tuple[int, int]]:
        queue = [(-self._unsure(at), at) for at in self._rivals if self._tries[at] < self._most_tries]
        heapq.heapify(queue)
        wanted, steps, cost = dict[tuple[int, int], None](), set[int](), 0
        while queue and cost <= left / 3 and len(steps) < _STEPS_A_WAVE:
            _, at = heapq.heappop(queue)
            tokens = self._rivals[at].design(self._tries[at] + 1).weights
            new = [(at, token) for token in tokens if (at, token) not in self._outcomes and (at, token) not in wanted]
            if cost + len(new) * self._cost(at) > left:
                continue
            wanted |= dict.fromkeys(new)
            cost, self._tries[at] = cost + len(new) * self._cost(at), self._tries[at] + 1
            steps.update(at for _ in new)
            if self._tries[at] < self._most_tries:
                heapq.heappush(queue, (-self._unsure(at), at))
        return list(wanted)

    def _noises(self, steps: set[int]) -> dict[int, Coupling | None]:
        """The trace's own noise, as it stood after each of these steps."""
        coupling = self._base.noise()
        if not coupling.has_memory:
            return dict.fromkeys(steps, self._base.inherited)
        noises: dict[int, Coupling | None] = {}
        for at, logits in self._logits(max(steps) + 1):
            self._arm.sampler.follow(logits, coupling, self._trace.steps[at])
            if at in steps:
                noises[at] = coupling.fork()
        return noises

    def _row(self, at: int, token: int, noise: Coupling | None) -> tuple[Request, Row]:
        """It begins with its steps in place, so that rivals share the cache of what they have in common."""
        trace, index = self._trace, self._trace.steps[at].index
        steps = [*trace.steps[:at], Step(token, "", index, None, None, None, None, forced=True)]
        forced = [(step.token_id, step.index) for step in steps]
        request = replace(self._base, forced=forced, forced_length=trace.offsets[at], start=index + 1, inherited=noise)
        row = request.row()
        row.steps, row.tokens = steps[:-1], trace.token_ids[:at]
        row.push(steps[-1])
        return request, row

    def _finish(self, row: Row, at: int, token: int, request: Request) -> None:
        trace = request.trace(row.steps, row.finish_reason or "length", {})
        self._outcomes[at, token] = self._scorer(trace), trace.text

    def _explained(self, at: int) -> ExplainedStep:
        label, step = self._arm.model.table.label, self._trace.steps[at]
        untried = ExplainedStep(at, step.text or label(step.token_id), self._doubts[at])
        designs = (self._rivals[at].design(tries) for tries in range(self._tries[at], 0, -1))
        design = next((one for one in designs if all((at, token) in self._outcomes for token in one.weights)), None)
        if design is None:
            return untried
        weights = design.weights
        gaps = {token: self._score - self._outcomes[at, token][0] for token in weights}
        effect = sum(weights[token] * gap for token, gap in gaps.items())
        rival = max(weights, key=lambda token: (weights[token] * gaps[token] * np.sign(effect), weights[token]))
        return replace(
            untried,
            necessity=min(sum(weights[token] for token, gap in gaps.items() if gap), 1.0),
            effect=effect,
            ci=self._interval(design, gaps),
            rival=label(rival),
            rival_id=rival,
            rival_text=self._outcomes[at, rival][1],
        )

    def _interval(self, design: Design, gaps: dict[int, float]) -> tuple[float, float]:
        """Only the sampled part is unsure. It lies within the range that scores have, or have been seen to have."""
        scores = [self._score, *(score for score, _ in self._outcomes.values())]
        low, high = (0, 1) if min(scores) >= 0 and max(scores) <= 1 else (min(scores), max(scores))
        known = sum(p * gaps[token] for token, p in design.head.items())
        bounds = self._score - high, self._score - low
        if design.draws:
            draws = np.array([[gaps[token]] for token in design.draws])
            bounds = Estimate.of(draws, high - low, bounds).interval() or bounds
        return known + design.rest * bounds[0], known + design.rest * bounds[1]
