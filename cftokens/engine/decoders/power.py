"""Power sampling (Karan and Du): Metropolis-Hastings over whole texts.

The proposal q is the model at temperature 1 / alpha. Every target is q times a weight for each step,
and since a suffix is proposed from q, the acceptance ratio is the ratio of two suffixes' weights.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from cftokens.backends.protocol import Batch, Text, Tokens
from cftokens.engine.drafts.logit_cache import LogitCache
from cftokens.engine.row import Row
from cftokens.records.trace import Rival, Step
from cftokens.sampling.coupling import Coupling
from cftokens.sampling.couplings.step import StepCoupling
from cftokens.sampling.noise import uniform

ONE_AT_A_TIME = True  # chains cut at different places, so a batch would save nothing

#: A step's log weight, from alpha, log sum(p^alpha) and the entropy of p. None is above 0.
WEIGHTS: dict[str, Callable[[float, float, float], float]] = {
    "power_distribution": lambda alpha, mass, entropy: mass,
    "logprobs": lambda alpha, mass, entropy: 0.0,
    "entropy": lambda alpha, mass, entropy: -entropy,
    "likelihood_confidence": lambda alpha, mass, entropy: mass - alpha * entropy,
}


@dataclass(frozen=True)
class Proposal:
    """One move. The four sums run over the suffixes, the new one as far as it was generated."""

    block: int
    step: int
    cut: int
    tokens_generated: int
    log_target_current: float
    log_target_proposed: float
    log_proposal_current: float
    log_proposal_proposed: float
    log_ratio: float
    accepted: bool
    stopped_early: bool


def decode(batch: Batch, rows: list[Row]) -> Iterator[list[Row]]:
    (row,) = rows

    def after(tokens: Tokens) -> torch.Tensor:
        return batch.logits({row: Text(row.prompt_ids, tokens)})

    for proposal in Chain(LogitCache(batch, row).after if row.model.may_guess else after, row).run():
        if proposal and row.report:
            row.report(proposal)
        yield []
    yield [row]


@dataclass
class Chain:
    #: [1, width] after these tokens.
    logits: Callable[[Tokens], torch.Tensor]
    row: Row
    #: Give up a proposal once it is sure to be refused. The result is the same.
    stop_early: bool = True

    def run(self) -> Iterator[Proposal | None]:
        row, settings, fixed = self.row, self.row.sampler.settings, len(self.row.tokens)
        # A text that has ended still takes part in later blocks, where longer texts compete with it.
        for block, start in enumerate(range(fixed, row.limit, settings.block_size)):
            cap = min(start + settings.block_size, row.limit)
            while not row.finish_reason and len(row.tokens) < cap:
                self._extend(row, row.coupling)
                yield None
            for step in range(settings.mcmc_steps):
                yield self._move(block, step, fixed, cap)

    def _move(self, block: int, step: int, fixed: int, cap: int) -> Proposal:
        row, seed, number = self.row, self.row.coupling.seed, block * self.row.sampler.settings.mcmc_steps + step

        def cuts(text: Row) -> int:
            """How many places the cut is drawn from. Where q is the target, every move must be accepted."""
            return (cap if self.row.sampler.settings.token_metric == "logprobs" else len(text.tokens)) - fixed

        cut = fixed + int(uniform(seed, "cut", number) * cuts(row))
        threshold = math.log(uniform(seed, "move", number))
        noise = StepCoupling(seed, row.coupling.keys, f"proposal/{number}")
        new = replace(row, steps=row.steps[:cut], tokens=row.tokens[:cut])
        new.finish_reason = row.finish_reason if cut >= len(row.tokens) else None

        old_weight, new_weight, ratio = sum(map(self._weight, row.steps[cut:])), 0.0, 0.0
        while more := not new.finish_reason and len(new.tokens) < cap:
            if self.stop_early and ratio < threshold:  # the ratio only falls as tokens are added
                break
            new_weight += self._weight(self._extend(new, noise))
            ratio = new_weight - old_weight + math.log(cuts(row) / cuts(new))

        old_q, new_q = (sum(s.logprob or 0 for s in text.steps[cut:]) for text in (row, new))
        generated, accepted = len(new.steps[cut:]), ratio >= threshold
        row.count(proposals=1, accepted=accepted, proposed_tokens=generated)
        if accepted:
            row.steps, row.tokens, row.finish_reason = new.steps, new.tokens, new.finish_reason
        sums = (old_q + old_weight, new_q + new_weight, old_q, new_q)
        return Proposal(block, step, cut, generated, *sums, ratio, accepted, more)

    def _extend(self, row: Row, noise: Coupling) -> Step:
        logits = self.logits(row.tokens)
        (step,) = self.row.sampler.sample(logits, [noise], [row.index])
        row.push(step := self._annotated(step, logits[0].double()))
        return step

    def _annotated(self, step: Step, logits: torch.Tensor) -> Step:
        normaliser = logits.logsumexp(0)
        logprobs = logits - normaliser
        entropy = -(logprobs.exp() * logprobs).nansum()
        top = logprobs.topk(min(5, len(logprobs)))
        sharpened = (self.row.sampler.settings.alpha * logits).logsumexp(0)
        likeliest = zip(top.indices.tolist(), top.values.tolist(), strict=True)
        label = self.row.sampler.columns.table.label
        return replace(
            step,
            entropy=float(entropy),
            log_normaliser=float(normaliser),
            proposal_log_normaliser=float(sharpened),
            top_logprobs=tuple(Rival(i, label(i), value, None) for i, value in likeliest if value > -math.inf),
        )

    def _weight(self, step: Step) -> float:
        settings = self.row.sampler.settings
        mass = (step.proposal_log_normaliser or 0) - settings.alpha * (step.log_normaliser or 0)
        return min(WEIGHTS[settings.token_metric](settings.alpha, mass, step.entropy or 0), 0)
