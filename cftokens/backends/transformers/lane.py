"""A lane is rows that share a pass: one rectangle of cache.

Rows are padded on the left and have no holes, which sliding windows and T5 both need.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from cftokens.backends.protocol import Tokens, common_length
from cftokens.backends.transformers import cache as caches
from cftokens.backends.transformers.network import Network


@dataclass(frozen=True)
class Rules:
    """What the lanes of a batch may do."""

    #: Whether a pass must keep each row's bits, and whether the passes can change a token.
    invariant: bool
    keeps_tokens: bool
    #: Whether a row may be padded, and whether it may move to another lane.
    pads: bool
    merges: bool
    #: The fewest tokens that a row may have in a pass, and the widest that padding may make it.
    shortest: int = 1
    widest: int = 2**31


class Slot(NamedTuple):
    """Where a row is cached, and the tokens that are."""

    lane: "Lane"
    row: int
    tokens: Tokens
    #: The fewest tokens that it can be rolled back to. A sliding window has forgotten what they would need.
    floor: int = 0


class Lane:
    """For a cache of keys and values, which we arrange ourselves."""

    def __init__(self, network: Network, rules: Rules) -> None:
        self._network, self._rules = network, rules
        self.cache: Any = None
        self.width = 0
        #: For each row: the tokens that are cached, and its floor.
        self._rows: list[Tokens] = []
        self._floors: list[int] = []

    @property
    def slots(self) -> list[Slot]:
        """A slot refers to its lane. If the lane kept it, that cycle would hold a dead lane's cache in memory."""
        return [Slot(self, place, row, self._floors[place]) for place, row in enumerate(self._rows)]

    def read(self, rows: list[Tokens], sources: Sequence[Slot | None], last: int) -> torch.Tensor:
        """[rows, last, width]. The lane becomes `rows`, each built on what its source has cached, here or elsewhere."""
        longest = max(map(len, rows))
        width, fresh, floors = longest, longest, [0] * len(rows)
        if some := next(filter(None, sources), None):
            slots = [source or Slot(some.lane, some.row, []) for source in sources]  # that will lie under padding
            pairs = list(zip(rows, slots, strict=True))
            needed = max(last, *(len(row) - common_length(row, slot.tokens) for row, slot in pairs))
            if needed < longest and all(not 0 < len(row) - needed < slot.floor for row, slot in pairs):
                width, fresh, floors = self._rearrange(rows, slots, needed), needed, [slot.floor for slot in slots]
        if fresh == longest:
            self.cache = self._new_cache()
        logits = self._compute(rows, width, fresh, last)
        if window := self._network.window:
            reaches = (len(row) - fresh - caches.ROLLBACK for row in rows)
            both = zip(floors, reaches, strict=True)
            self._floors = [max(floor, reach) if reach >= window else floor for floor, reach in both]
        return logits

    def _compute(self, rows: list[Tokens], width: int, fresh: int, last: int) -> torch.Tensor:
        """One pass over the last `fresh` columns of the rows, padded to `width`."""
        ids = self._network.tensor([[0] * (fresh - len(row)) + row[-fresh:] for row in rows])
        lengths = list(map(len, rows))
        positions = torch.arange(-width, 0, device=ids.device) + self._network.tensor(lengths)[:, None]
        mask = (positions >= 0).long() if min(lengths) < width else None
        if isinstance(self.cache, caches.Cache):
            self.cache.is_compileable = mask is not None
        with self._network.running(self._rules.invariant, lengths):
            logits, self.cache = self._forward(ids, mask, positions[:, -fresh:].clamp(min=0), last)
        self._rows = rows
        self._floors = [0] * len(rows)
        self.width = width
        return logits[:, -last:]

    def _forward(
        self, ids: torch.Tensor, mask: torch.Tensor | None, positions: torch.Tensor, last: int
    ) -> tuple[torch.Tensor, Any]:
        return self._network.forward(
            self.cache, input_ids=ids, attention_mask=mask, position_ids=positions, logits_to_keep=last
        )

    def _new_cache(self) -> Any:
        return caches.new_cache(self._network.windows or [])

    def _rearrange(self, rows: list[Tokens], slots: list[Slot], fresh: int) -> int:
        """Bring each row's cache to its place. The width is the one that moves the fewest, unless it is wasteful."""
        at_rest = [slot.lane.width + len(row) - len(slot.tokens) for row, slot in zip(rows, slots, strict=True)]
        width = longest = max(map(len, rows))
        usual = Counter(one for one, slot in zip(at_rest, slots, strict=True) if slot.lane is self).most_common(1)
        if usual and rows[1:] and longest <= usual[0][0] <= min(caches.capacity(longest), self._rules.widest):
            width = usual[0][0]
        moves: dict[Any, list[caches.Move]] = defaultdict(list)
        for row, (slot, resting) in enumerate(zip(slots, at_rest, strict=True)):
            if (slot.lane, slot.row, resting) != (self, row, width):
                moves[slot.lane.cache].append((row, slot.row, width - resting))
        if self.cache is None:
            self.cache = self._new_cache()
        caches.rearrange(self.cache, len(rows), width - fresh, moves)
        return width


class StateLane(Lane):
    """For a model's own cache, such as a recurrent state. That only goes forward, so a rollback starts from a copy.

    Rows can take a step together. For anything else, a row needs a lane of its own.
    """

    def __init__(self, network: Network, rules: Rules) -> None:
        super().__init__(network, rules)
        self._saved: tuple[Any, Tokens] = None, []

    def read(self, rows: list[Tokens], sources: Sequence[Slot | None], last: int) -> torch.Tensor:
        slots = [slot for slot in sources if slot]
        if self.cache is not None and last == 1 and is_step(rows, slots):
            if (order := [slot.row for slot in slots]) != list(range(len(self._rows))):
                self.cache.reorder_cache(self._network.tensor(order))
            return self._compute(rows, self.width + 1, 1, 1)
        if self.cache is not None and len(rows) == 1:
            return self._resume(rows[0], last)
        self.cache, prompts = None, list(dict.fromkeys(tuple(row[:-1]) for row in rows))
        if self._network.cache_name and last == 1 and len(prompts) < len(rows) and all(prompts):
            self.read(list(map(list, prompts)), [], 1)  # samples share their prompt's pass
            slots = self.slots
            return self.read(rows, [slots[prompts.index(tuple(row[:-1]))] for row in rows], 1)
        return self._compute(rows, longest := max(map(len, rows)), longest, last)

    def _resume(self, row: Tokens, last: int) -> torch.Tensor:
        """What comes before the logits that are wanted is likely to stay, so the state there is saved."""
        sure = row[:-last]
        held = self._rows[0] if len(self._rows) == 1 and self.width == len(self._rows[0]) else []
        if not held or sure[: len(held)] != held:
            cache, held = self._saved if sure[: len(self._saved[1])] == self._saved[1] else (None, [])
            self.cache = copy.deepcopy(cache)
        if len(sure) > len(held):
            self._extend(sure, len(held), 1)
        self._saved = copy.deepcopy(self.cache), sure
        return self._extend(row, len(sure), last)

    def _extend(self, row: Tokens, held: int, last: int) -> torch.Tensor:
        if not held or self._network.continues_states:
            return self._compute([row], len(row), len(row) - held, last)
        steps = [self._compute([row[:end]], end, 1, 1) for end in range(held + 1, len(row) + 1)]
        return torch.cat(steps[-last:], 1)


def is_step(rows: list[Tokens], slots: Sequence[Slot]) -> bool:
    """Whether every row is its slot's with one more token."""
    return len(rows) == len(slots) and all(row[:-1] == slot.tokens for row, slot in zip(rows, slots, strict=True))


class EncoderDecoderLane(Lane):
    """The encoder runs once for each distinct prompt. The rows are the decoder's, and none can join later."""

    def __init__(self, network: Network, rules: Rules, prompts: Sequence[Tokens]) -> None:
        super().__init__(network, rules)
        distinct = list(dict.fromkeys(map(tuple, prompts)))
        width, rows = max(map(len, distinct)), network.tensor([distinct.index(tuple(prompt)) for prompt in prompts])
        ids = network.tensor([[*prompt, *[0] * (width - len(prompt))] for prompt in distinct])
        mask = network.tensor([[int(at < len(prompt)) for at in range(width)] for prompt in distinct])
        self._encoded, self._mask = network.encode(ids, mask)[rows], mask[rows]

    def read(self, rows: list[Tokens], sources: Sequence[Slot | None], last: int) -> torch.Tensor:
        if (places := [slot.row for slot in sources if slot]) != list(range(len(self._rows))):
            order = self._network.tensor(places)
            self._encoded, self._mask = self._encoded[order], self._mask[order]
            if self._network.rewinds:
                self.cache.cross_attention_cache.reorder_cache(order)
        return super().read(rows, sources if self._network.rewinds else [], last)

    def _forward(
        self, ids: torch.Tensor, mask: torch.Tensor | None, positions: torch.Tensor, last: int
    ) -> tuple[torch.Tensor, Any]:
        return self._network.forward(
            self.cache,
            encoder_outputs=BaseModelOutput(last_hidden_state=self._encoded),
            attention_mask=self._mask,
            decoder_input_ids=ids,
            decoder_attention_mask=mask,
        )

    def _new_cache(self) -> Any:
        if not self._network.rewinds:
            return None
        return cache_utils.EncoderDecoderCache(caches.new_cache([]), cache_utils.DynamicCache())
