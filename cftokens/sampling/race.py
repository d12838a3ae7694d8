"""The race that picks a token: probabilities and noise in, a step out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from cftokens.base.errors import Error
from cftokens.options.settings import Settings
from cftokens.records.trace import Rival, Step
from cftokens.sampling import noise
from cftokens.sampling.coupling import Coupling
from cftokens.sampling.couplings.step import fresh_rows
from cftokens.sampling.filters import distribution
from cftokens.sampling.logit_columns import LogitColumns

_CPU_ROWS = 2  # rows raced at once on a CPU, so that their arrays stay in its cache
_GPU_ROWS = 256  # and on a GPU, so that teacher forcing's fit its memory


@dataclass(frozen=True, eq=False)
class Sampler:
    """Steps come without their `text`, which depends on the tokens before them."""

    columns: LogitColumns
    settings: Settings
    #: How many losers each step records.
    rivals: int = 1

    def sample(self, logits: torch.Tensor, couplings: Sequence[Coupling], indices: Sequence[int]) -> list[Step]:
        """One exact sample for each row of `logits`. Each row's coupling advances."""
        steps = []
        for part in parts_of(logits):
            steps += self.race(distribution(logits[part], self.settings), couplings[part], indices[part])
        return self.with_likeliest(steps, logits)

    def with_likeliest(self, steps: list[Step], logits: torch.Tensor) -> list[Step]:
        """The steps with their `top_logprobs`, if those are wanted. They are before the temperature and the filters."""
        if not self.settings.top_logprobs:
            return steps
        top = logits.float().log_softmax(1).topk(min(self.settings.top_logprobs, logits.shape[1]))
        label, noted = self.columns.table.label, []
        for step, ids, values in zip(steps, top.indices.tolist(), top.values.tolist(), strict=True):
            likeliest = (
                Rival(i, label(i), value, None) for i, value in zip(ids, values, strict=True) if value > -math.inf
            )
            noted.append(replace(step, top_logprobs=tuple(likeliest)))
        return noted

    def race(
        self, p: torch.Tensor, couplings: Sequence[Coupling], indices: Sequence[int], advances: bool = True
    ) -> list[Step]:
        """argmax p / r in each row. The device is waited for once. Unless it `advances`, the couplings stay put."""
        greedy = not self.settings.temperature
        merge = couplings[0].merges_twins and not greedy
        merged = self.columns.merged(p) if merge else p
        top, clocks = self._leaders(merged, couplings, indices)
        parts = [top.double(), merged.gather(1, top), clocks]
        if merge and self.columns.twins:
            parts.append(self.columns.shares(p, top[:, 0]))

        steps, n, winners, times = [], top.shape[1], [], []
        for values, coupling, index in zip(torch.cat(parts, 1).tolist(), couplings, indices, strict=True):
            ids, chances, draws, shares = values[:n], values[n : 2 * n], values[2 * n : 3 * n], values[3 * n :]
            winner, *losers = self._rivals(ids, chances, draws)
            winners.append(winner.token_id)
            times.append(draws[0] / chances[0])
            token = self._twin(winner.token_id, shares, coupling, index) if shares else winner.token_id
            margin = _score(winner) - _score(losers[0]) if losers else None
            steps.append(_step(token, index, winner.logprob, winner.noise, margin, losers))
        if advances and not greedy:
            couplings[0].advance_all(couplings, merged, winners, times)
        return steps

    def force(self, logits: torch.Tensor, tokens: Sequence[int], indices: Sequence[int]) -> list[Step]:
        """Steps that were not up to the model. Their rivals are the tokens that the model found likeliest."""
        steps = []
        for part in parts_of(logits):
            p = self.columns.merged(distribution(logits[part], self.settings))
            own = self.columns.tensor([[self.columns.leader(token)] for token in tokens[part]])
            columns = torch.cat([self._top(p), own], 1)
            rows = torch.stack([columns.double(), p.gather(1, columns)], 1).tolist()
            for ((*ids, column), (*chances, chance)), token, index in zip(
                rows, tokens[part], indices[part], strict=True
            ):
                likeliest = self._rivals(ids, chances, [None] * len(ids))
                losers = [rival for rival in likeliest if rival.token_id != column][: self.rivals]
                step = _step(token, index, math.log(chance) if chance else None, None, None, losers)
                steps.append(replace(step, forced=True))
        return self.with_likeliest(steps, logits)

    def follow(self, logits: torch.Tensor, coupling: Coupling, step: Step) -> None:
        """Advance a coupling as it did on a recorded step. The recorded time keeps rounding from adding up."""
        if self.settings.temperature and (time := winning_time(step)):
            p, winner = (
                self.columns.merged(distribution(logits[None], self.settings))[0],
                self.columns.leader(step.token_id),
            )
            # The same, with its last bits. Only a CPU's kernels keep those, and a GPU would have to be waited for.
            own = float(coupling.clocks(step.index)[winner] / p[winner]) if p.is_cpu else time
            coupling.advance(p, winner, own if math.isclose(own, time, rel_tol=1e-12) else time)

    def _leaders(
        self, p: torch.Tensor, couplings: Sequence[Coupling], indices: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The columns of each row's winner and rivals, and their clocks."""
        if not self.settings.temperature:
            top = self._top(p)
            return top, p.new_ones(top.shape)
        rows = fresh_rows(couplings, indices)
        if rows and self.columns.shortlist:
            return self.columns.shortlist.leaders(p, rows, self.rivals + 1)
        if rows:
            clocks = noise.exponentials(rows, self.columns.keys)
        else:
            clocks = torch.stack([coupling.clocks(index) for coupling, index in zip(couplings, indices, strict=True)])
        top = self._top(p / clocks)
        return top, clocks.gather(1, top)

    def _top(self, scores: torch.Tensor) -> torch.Tensor:
        """The columns of the winner and its rivals. Only without noise can scores tie: the lowest id wins."""
        values, columns = scores.topk(min(self.rivals + 1, scores.shape[1]))
        if self.settings.temperature:
            return columns
        columns, order = columns.sort()
        return columns.gather(1, values.gather(1, order).argsort(descending=True, stable=True))

    def _rivals(self, ids: list[float], chances: list[float], draws: Sequence[float | None]) -> list[Rival]:
        if not chances[0] > 0:
            raise Error("The model's logits are NaN or infinite. Check its weights, or try another dtype (:fp32).")
        label = self.columns.table.label
        return [
            Rival(int(i), label(int(i)), math.log(chance), None if draw is None else 0.0 - math.log(draw))
            for i, chance, draw in zip(ids, chances, draws, strict=True)
            if chance > 0
        ]

    def _twin(self, leader: int, shares: list[float], coupling: Coupling, index: int) -> int:
        """An independent draw picks among the ids that share the winning entry."""
        if (twins := self.columns.twins.get(leader)) is None:
            return leader
        totals = list(accumulate(shares[: len(twins)]))
        mark = totals[-1] * coupling.twin_draw(index)
        return next(token for token, total in zip(twins, totals, strict=True) if total >= mark and total)


def parts_of(logits: torch.Tensor) -> list[slice]:
    """The rows to work on at once."""
    size = _CPU_ROWS if logits.is_cpu else _GPU_ROWS
    return [slice(at, at + size) for at in range(0, len(logits), size)]


def winning_time(step: Step) -> float | None:
    """r / p of the winner, if a race decided the step."""
    if step.logprob is None or step.noise is None:
        return None
    return math.exp(min(-step.logprob - step.noise, 700))


def _step(
    token: int, index: int, logprob: float | None, noise: float | None, margin: float | None, losers: list[Rival]
) -> Step:
    return Step(token, "", index, logprob, noise, margin, losers[0] if losers else None, tuple(losers[1:]))


def _score(rival: Rival) -> float:
    return (rival.logprob or 0) + (rival.noise or 0)
