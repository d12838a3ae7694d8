"""The race of `step` noise inside another engine's sampler, where only the device knows which step a row is at.

Logits go in and logits come out, whose largest is the token. The device is never waited for. An engine can return its
top logits, so they can also carry a step's record: 1 - log p for the token, and a rival's score less `_SHIFT`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from cftokens.base.errors import Error
from cftokens.options.settings import Settings
from cftokens.records.trace import Rival, Step
from cftokens.sampling import noise
from cftokens.sampling.logit_columns import LogitColumns
from cftokens.sampling.race import parts_of

_SHIFT = 64  # no noise is as large
_RULED_OUT = 1e6
_WINDOW, _MARGIN = 512, 128  # steps whose keys a slot holds, and how far the host's count may be from the device's


@dataclass(frozen=True)
class Entrant:
    settings: Settings
    #: The tokens that it must begin with, each with its noise index, and the index of the first sampled one.
    forced: Sequence[Sequence[int]] = ()
    start: int = 0
    #: Whether the logits are to carry the record, and whether forced tokens race too.
    reports: bool = False
    audits: bool = False

    def index(self, step: int) -> int:
        return self.forced[step][1] if step < len(self.forced) else self.start + step - len(self.forced)

    def step(self, number: int, token: int, logits: Mapping[int, float], columns: LogitColumns) -> Step:
        """The record, from the top logits that came out."""
        if math.isnan(logits[token]):
            raise Error("The model's logits are NaN or infinite. Check its weights, or try another dtype (:fp32).")
        index, is_forced = self.index(number), number < len(self.forced)
        races = self.audits or not is_forced

        def gumbel(token: int) -> float:
            u = noise.uniform(self.settings.seed, noise.TOKENS, index, columns.table.keys[token])
            return -math.log(-math.log(u)) if races and self.settings.temperature else 0.0

        scores = sorted(((x + _SHIFT, i) for i, x in logits.items() if i != token and x > -math.inf), reverse=True)
        rivals = [
            Rival(i, columns.table.label(i), min(x - gumbel(i), 0), gumbel(i) if races else None) for x, i in scores
        ]
        logprob = None if logits[token] >= _RULED_OUT else min(1 - logits[token], 0)
        own = -math.inf if logprob is None else logprob + gumbel(token)
        margin = own - scores[0][0] if races and scores else None
        best, luck = rivals[0] if rivals else None, gumbel(token) if races else None
        return Step(token, "", index, logprob, luck, margin, best, tuple(rivals[1:]), forced=is_forced)


class DeviceRace:
    def __init__(self, columns: LogitColumns, slots: int) -> None:
        self._columns, self._entrants = columns, dict[int, Entrant]()
        self._firsts = np.zeros(slots, dtype=np.int64)  # the first step in each slot's window
        self._settings = torch.zeros(slots, 7, dtype=torch.float64, device=columns.device)
        self._settings[:, 0] = 1
        #: By slot and step: the row of noise, the forced token or -1, and the draw among twins.
        self._steps = torch.zeros(slots, _WINDOW, 3, dtype=torch.long, device=columns.device)

    def enter(self, slot: int, entrant: Entrant | None) -> None:
        """None leaves the slot's logits as they are."""
        self._entrants.pop(slot, None)
        values = [1.0, 0, 1, 0, 0, 0, 0]
        if entrant:
            self._entrants[slot], self._firsts[slot], s = entrant, -(2**40), entrant.settings
            filters = (s.top_k, s.top_p, s.min_p) if s.temperature else (0, 1, 0)
            values = [s.temperature or 1, *filters, not s.temperature, entrant.audits, 1 + entrant.reports]
        self._settings[slot] = torch.tensor(values, dtype=torch.float64).to(self._columns.device, non_blocking=True)

    def apply(
        self, logits: torch.Tensor, slots: torch.Tensor, steps: torch.Tensor, known: Mapping[int, int]
    ) -> torch.Tensor:
        """A row of logits has a slot and a step. `known` is what the host knows: each slot and about its step."""
        entrants = [self._refreshed(slot, step) for slot, step in known.items() if slot in self._entrants]
        if not entrants:
            return logits
        settings, records = self._settings[slots], self._steps[slots, steps.clamp(min=0) % _WINDOW]
        sorts = any(one.settings.filters for one in entrants)
        quiet = any(one.forced or not one.settings.temperature for one in entrants)
        reports = any(one.reports for one in entrants)
        for part in parts_of(logits):
            raced = self._raced(logits[part], settings[part], records[part], sorts, quiet, reports)
            logits[part] = (
                raced if len(entrants) == len(known) else torch.where(settings[part, 6:] > 0, raced, logits[part])
            )
        return logits

    def _refreshed(self, slot: int, step: int) -> Entrant:
        """Keys are hashes, which the host makes well before they are needed."""
        entrant, first = self._entrants[slot], max(step - _MARGIN, 0)
        if not self._firsts[slot] <= first <= self._firsts[slot] + _WINDOW - 2 * _MARGIN:
            seed, rows = entrant.settings.seed, [[0, 0, 0]] * _WINDOW
            for at in range(first, first + _WINDOW):
                index, token = entrant.index(at), entrant.forced[at][0] if at < len(entrant.forced) else -1
                draw = noise.uniform(seed, f"{noise.TOKENS}/twin", index) if self._columns.twins else 0
                rows[at % _WINDOW] = [noise.row_key(seed, noise.TOKENS, index), token, int(draw * 2**53)]
            self._firsts[slot] = first
            self._steps[slot] = self._columns.tensor(rows)
        return entrant

    def _raced(
        self,
        logits: torch.Tensor,
        settings: torch.Tensor,
        records: torch.Tensor,
        sorts: bool,
        quiet: bool,
        reports: bool,
    ) -> torch.Tensor:
        columns, (rows, forced, draws) = self._columns, records.T
        temperature, top_k, top_p, min_p, greedy, audits, mode = settings.T[..., None]
        p = logits.double().index_fill(1, columns.unused_ids, -torch.inf).div_(temperature).softmax(-1)
        p = _filtered(p, top_k, top_p, min_p) if sorts else p
        merged, clocks = columns.merged(p), noise.exponentials(rows, columns.keys)
        if quiet:
            merged = torch.where(greedy > 0, p, merged)
            clocks.masked_fill_((greedy > 0) | ((forced[:, None] >= 0) & (audits == 0)), 1)
        speeds = torch.div(merged, clocks, out=clocks)
        winners, is_greedy = speeds.argmax(1), greedy[:, 0] > 0
        tokens = torch.where(is_greedy, winners, columns.twin(p, winners, draws.double() / 2**53))
        tokens = torch.where(forced >= 0, forced, tokens)
        own = torch.where(is_greedy, tokens, columns.leaders_of(tokens))[:, None]
        if reports:
            raced = (
                speeds.log_()
                .sub_(_SHIFT)
                .to(logits.dtype)
                .masked_fill_(mode < 2, -torch.inf)
                .scatter_(1, own, -torch.inf)
            )
        else:
            raced = torch.full_like(logits, -torch.inf)
        return raced.scatter_(
            1, tokens[:, None], (1 - merged.gather(1, own).log()).clamp_(max=_RULED_OUT).to(logits.dtype)
        )


def _filtered(p: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor, min_p: torch.Tensor) -> torch.Tensor:
    """As `filters.distribution`, with settings of its own for each row."""
    top = p.sort(descending=True).values
    floor = top.gather(1, (torch.where(top_k > 0, top_k, torch.inf).clamp(max=p.shape[1]) - 1).long())
    totals = top.masked_fill(top < floor, 0).cumsum(1)
    last = (totals < top_p * totals[:, -1:]).sum(1, keepdim=True).clamp_(max=p.shape[1] - 1)
    floor = floor.maximum(top.gather(1, last) * (top_p < 1)).maximum(top[:, :1] * min_p)
    p.masked_fill_(p < floor, 0)
    return p.div_(p.sum(1, keepdim=True))
