"""The acceptance rule of Leviathan et al.

The draft's draw, the acceptance and the residual each have a stream of their own. Sharing noise
between any two of them would bias the result.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from cftokens.core.trace import Step
from cftokens.engine.drafts.sources import Guess
from cftokens.engine.row import Row
from cftokens.sampling.coupling import Coupling, StepCoupling
from cftokens.sampling.filters import distribution
from cftokens.sampling.noise import uniform
from cftokens.sampling.race import Sampler


def draft_noise(coupling: Coupling) -> Coupling:
    return StepCoupling(coupling.seed, coupling.keys, "draft")


def rule(sampler: Sampler, logits: torch.Tensor, rows: Sequence[Row], guesses: Sequence[Guess | None]) -> list[Step]:
    """Keep a guess x with probability min(1, p(x) / q(x)). Otherwise draw from the positive part of p - q."""
    steps = []
    for scores, row, guess in zip(logits, rows, guesses, strict=True):
        seed, p = row.coupling.seed, distribution(scores[None], sampler.settings)
        token = None
        if guess is not None:
            q = torch.zeros_like(p) if guess.distribution is None else guess.distribution[None]
            if guess.distribution is None:  # a draft that is sure
                q[0, guess.token] = 1
            residual = (p - q).clamp_(min=0)
            if uniform(seed, "accept", row.index) * q[0, guess.token] < p[0, guess.token] or not residual.any():
                token = guess.token
            p = residual
        if token is None:
            token = sampler.race(p, [StepCoupling(seed, row.coupling.keys, "residual")], [row.index])[0].token_id
        # No one race decided this step, so it has no noise or margin to show.
        steps.append(replace(sampler.force(scores, token, row.index), forced=False))
    return steps
