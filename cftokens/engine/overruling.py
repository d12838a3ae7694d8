"""What a constraint did to a step: how much probability it left, and which token would have won without it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from cftokens.core.trace import Rival, Step
from cftokens.engine.processors.masks import Mask
from cftokens.sampling.coupling import Coupling
from cftokens.sampling.filters import distribution
from cftokens.sampling.race import Sampler, parts_of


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
    logits = torch.stack([mask.free_logits for mask in masks if mask.free_logits is not None])
    forbidden = torch.stack([mask.forbidden for mask in masks if mask.forbidden is not None])
    steps: list[FreeStep] = []
    for part in parts_of(logits):
        p = distribution(logits[part], sampler.settings)
        winners = sampler.race(p, [coupling.fork() for coupling in couplings[part]], indices[part])
        allowed = p.masked_fill_(forbidden[part], 0).sum(1).clamp_(max=1).tolist()
        steps += map(FreeStep, allowed, winners)
    return steps


def with_ruling(step: Step, free: FreeStep, sampler: Sampler) -> Step:
    winner, columns = free.winner, sampler.columns
    overruled = None
    if columns.leader(winner.token_id) != columns.leader(step.token_id):
        overruled = Rival(winner.token_id, columns.table.label(winner.token_id), winner.logprob, winner.noise)
    return replace(step, allowed=free.allowed, overruled=overruled)
