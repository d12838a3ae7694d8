"""The race of a step whose likeliest tokens alone are known.

No unseen token is likelier than the last one seen, and together they have what the seen ones leave of 1. So the race is
certain once no unseen token could win with that probability. Otherwise each method gives None: ask for more tokens.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from cftokens.records.trace import Rival, Step
from cftokens.sampling.coupling import Coupling
from cftokens.sampling.filters import distribution
from cftokens.sampling.race import Sampler

#: The most that a probability may be off, as a share of itself. A model's own rounding is larger.
TOLERANCE = 1e-3
#: How far a server's probabilities may miss a sum of 1, since it adds them in float32.
_SUM_ERROR = 3e-4


class PartialRace:
    def __init__(
        self,
        sampler: Sampler,
        seen: Mapping[int, float],
        last: float,
        adjust: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        """`seen` are raw log-probabilities by token, and none of the others is above `last`.

        `adjust` may add to each logit an amount that does not depend on it, as a mask or a presence penalty does.
        """
        self._sampler = sampler
        columns, settings = sampler.columns, sampler.settings
        ids, values = columns.tensor(list(seen)), torch.tensor(list(seen.values()), dtype=torch.float64)
        self._is_unseen = torch.ones(columns.width, dtype=torch.bool).index_fill_(0, ids, False)
        highest = torch.full((1, columns.width), last, dtype=torch.float64).index_copy_(1, ids, values[None])
        highest.index_fill_(1, columns.unused_ids, -torch.inf)
        #: Each logit, or the highest that it can be.
        self._highest = (adjust(highest) if adjust else highest)[0]

        # Weights are probabilities after the temperature, before they are divided by their sum.
        self._temperature = settings.temperature or 1
        self._top = float(self._highest.max())
        self._weights = ((self._highest - self._top) / self._temperature).exp_()
        unseen = self._weights * self._is_unseen
        self._seen_weights = self._weights - unseen
        least, most = self._unseen_weight(unseen, float(values.exp().sum()), last, columns.width - len(seen))
        self._error = (most - least) / 2 / max(float(self._seen_weights.sum()) + least, 1e-300)

        # The unseen tokens share the weight that lies midway.
        share = (least + most) / 2 / max(float(unseen.sum()), 1e-300)
        lowered = self._temperature * math.log(share) if share else -math.inf
        self._logits = torch.where(self._is_unseen, self._highest + lowered, self._highest)[None]
        self._p = distribution(self._logits, settings).masked_fill_(self._is_unseen, 0)

    def winner(self, noise: Coupling, index: int) -> Step | None:
        """Its rivals are those among the seen tokens."""
        if not self._knows_probabilities():
            return None
        (step,) = self._sampler.race(self._p, [noise], [index])
        return step if self._is_certain(step.token_id, noise, index) else None

    def forced(self, token: int, index: int) -> Step | None:
        if not (self._knows_probabilities() and self._knows(token)):
            return None
        return self._sampler.force(self._logits, [token], [index])[0]

    def audited(self, token: int, noise: Coupling, index: int) -> Step | None:
        """A given token, which races too. If it loses, its margin is negative, and the winner is its runner-up."""
        won = self.winner(noise, index) if self._knows(token) else None
        if won is None:
            return None
        columns, is_greedy = self._sampler.columns, not self._sampler.settings.temperature
        column = token if is_greedy else columns.leader(token)
        if column == (won.token_id if is_greedy else columns.leader(won.token_id)):
            return replace(won, token_id=token)
        chance = float((self._p if is_greedy else columns.merged(self._p))[0, column])
        logprob = math.log(chance) if chance else None
        own_noise = 0.0 if is_greedy else -math.log(float(noise.clocks(index)[column]))
        lead = (won.logprob or 0) + (won.noise or 0) - (-math.inf if logprob is None else logprob + own_noise)
        winner = Rival(won.token_id, columns.table.label(won.token_id), won.logprob, won.noise)
        return Step(token, "", index, logprob, own_noise, -max(lead, 1e-12), winner)

    def _unseen_weight(self, unseen: torch.Tensor, seen_mass: float, last: float, count: int) -> tuple[float, float]:
        """The least and the most that the unseen tokens can weigh together. `unseen` has each one's most."""
        at_most = float(unseen.sum())
        exponent = (last - self._top) / self._temperature
        if not at_most or exponent > 300:
            return 0, at_most
        full = math.exp(exponent)  # the weight of one token that is as likely as the last, unless it is adjusted
        ends = []
        for mass in (1 - seen_mass - _SUM_ERROR, 1 - seen_mass + _SUM_ERROR):
            # The two extremes: it fills as few tokens as it can, or is spread evenly over all.
            filled = min(max(mass, 0) / max(math.exp(last), 1e-300), count)
            ends += [full * filled, full * count * (filled / count) ** (1 / self._temperature)]
        raised = float((unseen - full).clamp_(min=0).sum())
        lowered = max(full * count - at_most + raised, 0)
        return max(min(ends) - lowered, 0), min(max(ends) + raised, at_most)

    def _knows_probabilities(self) -> bool:
        """Whether the seen tokens' probabilities are right, after the temperature and the filters."""
        settings = self._sampler.settings
        ceiling = self._highest.masked_fill(~self._is_unseen, -torch.inf).max()
        if ceiling == -torch.inf:
            return True
        if not (settings.filters and settings.temperature):
            return self._error <= TOLERANCE
        # If a filter drops a token that is above all the unseen ones, it drops those too.
        is_above = ~self._is_unseen & (self._highest >= ceiling)
        if not (self._p[0, is_above] == 0).any():
            return False
        if 0 < settings.top_k < len(is_above):
            return int(is_above.sum()) >= settings.top_k
        return settings.top_p == 1 or self._error <= TOLERANCE

    def _knows(self, token: int) -> bool:
        """Whether the probability of the token's entry is known. Under a filter, an unseen token has none."""
        settings, columns = self._sampler.settings, self._sampler.columns
        if settings.filters and settings.temperature:
            return True
        twins = columns.twins.get(columns.leader(token), [token])
        return float(self._weights[twins].sum()) <= (1 + TOLERANCE) * float(self._seen_weights[twins].sum())

    def _is_certain(self, token: int, noise: Coupling, index: int) -> bool:
        settings, columns = self._sampler.settings, self._sampler.columns
        if not settings.temperature:
            return float(self._highest[token]) >= self._top
        if settings.filters:
            return True
        clocks, column = noise.clocks(index), columns.leader(token)
        own_speed = float(columns.merged(self._seen_weights[None])[0, column] / clocks[column])
        speeds = columns.merged(self._weights[None])[0] / clocks
        speeds[column] = 0
        return self._knows(token) and float(speeds.max()) <= own_speed
