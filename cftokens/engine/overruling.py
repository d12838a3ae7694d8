"""What a constraint did to a step: how much probability it left, and which token would have won without it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from cftokens.engine.processors.masks import Mask
from cftokens.records.trace import Rival, Step
from cftokens.sampling.coupling import Coupling
from cftokens.sampling.filters import distribution
from cftokens.sampling.race import Sampler

_CPU_ROWS = 8  # rows worked on at once, so that their arrays stay in the CPU's cache


class FreeStep(NamedTuple):
    """A step as it would have been without the mask."""

    #: The probability of the tokens that the mask allows.
    allowed: float
    winner: Step


def free_steps(
    sampler: Sampler, masks: Sequence[Mask], couplings: Sequence[Coupling], indices: Sequence[int]
) -> list[FreeStep]:
    """The couplings do not advance, so this comes before the real race."""
    sampler = replace(sampler, rivals=0)
    free_logits = [mask.free_logits for mask in masks if mask.free_logits is not None]
    biases = [mask.bias for mask in masks if mask.bias is not None]
    steps: list[FreeStep] = []
    size = _CPU_ROWS if free_logits[0].is_cpu else len(masks)
    for start in range(0, len(masks), size):
        part = slice(start, start + size)
        # No token is drawn from this, so the logits' own precision will do.
        p = distribution(torch.stack(free_logits[part]), sampler.settings, torch.float32)
        winners = sampler.race(p, couplings[part], indices[part], advances=False)
        left = torch.stack(biases[part]).add_(p).clamp_(min=0)  # p where a token is allowed, and 0 elsewhere
        allowed = (left.sum(1) / p.sum(1)).tolist()
        steps += map(FreeStep, allowed, winners)
    return steps


def with_ruling(step: Step, free: FreeStep, sampler: Sampler) -> Step:
    winner, columns = free.winner, sampler.columns
    overruled = None
    if columns.leader(winner.token_id) != columns.leader(step.token_id):
        overruled = Rival(winner.token_id, columns.table.label(winner.token_id), winner.logprob, winner.noise)
    return replace(step, allowed=free.allowed, overruled=overruled)
