"""The acceptance rule of Leviathan et al.

The draft's draw, the acceptance and the residual each have a stream of their own. Sharing noise
between any two of them would bias the result.
"""

from dataclasses import replace

import torch

from cftokens.engine.row import Guess, Row, without_constraint
from cftokens.options.settings import Settings
from cftokens.records.trace import Step
from cftokens.sampling.coupling import Coupling
from cftokens.sampling.couplings.step import StepCoupling
from cftokens.sampling.filters import distribution
from cftokens.sampling.noise import uniform


def applies(settings: Settings) -> bool:
    return settings.accept == "rejection" and settings.temperature > 0


def draft_noise(coupling: Coupling) -> Coupling:
    return StepCoupling(coupling.seed, coupling.keys, "draft")


def choose(logits: torch.Tensor, row: Row, guess: Guess | None) -> Step:
    """Keep a guess x with probability min(1, p(x) / q(x)). Otherwise draw from the positive part of p - q."""
    seed, p, token = row.coupling.seed, distribution(logits[None], row.sampler.settings), None
    if guess is not None:
        q = torch.zeros_like(p) if guess.distribution is None else guess.distribution[None]
        if guess.distribution is None:  # a draft that is sure
            q[0, guess.token] = 1
        residual = (p - q).clamp_(min=0)
        if uniform(seed, "accept", row.index) * q[0, guess.token] < p[0, guess.token] or not residual.any():
            token = guess.token
        p = residual
    if token is None:
        token = row.sampler.race(p, [StepCoupling(seed, row.coupling.keys, "residual")], [row.index])[0].token_id
    # No one race decided this step, so it has no noise or margin to show.
    step = replace(row.sampler.force(logits[None], [token], [row.index])[0], forced=False)
    if row.masks:
        step = replace(step, allowed=without_constraint([row])[0].allowed)
    return step
