"""A lane is rows that share a pass: one rectangle of cache.

Rows are padded on the left and have no holes, which sliding windows and T5 both need.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from cftokens.backends.protocol import Tokens, common_length
from cftokens.backends.transformers import cache as caches
from cftokens.backends.transformers.network import Network


class Slot(NamedTuple):
    """Where a row is cached, and the tokens that are."""

    lane: "Lane"
    row: int
    tokens: Tokens


class Lane:
    def __init__(self, network: Network, invariant: bool) -> None:
        self._network, self._invariant = network, invariant
        self.cache: Any = None
        self.height = self.width = 0

    def read(self, rows: list[Tokens], sources: Sequence[Slot | None], last: int) -> torch.Tensor:
        """[rows, last, width]. The lane becomes `rows`, each built on what its source has cached, here or elsewhere."""
        width, fresh = self._reuse(rows, sources, last)
        ids = self._network.tensor([[0] * (fresh - len(row)) + row[-fresh:] for row in rows])
        padding = [width - len(row) for row in rows]
        positions = torch.arange(width, device=ids.device) - self._network.tensor(padding)[:, None]
        mask = (positions >= 0).long() if any(padding) else None
        with self._network.running(self._invariant, padding):
            logits, self.cache = self._forward(ids, mask, positions[:, -fresh:].clamp(min=0), last)
        self.height, self.width = len(rows), width
        return logits[:, -last:]

    def _forward(
        self, ids: torch.Tensor, mask: torch.Tensor | None, positions: torch.Tensor, last: int
    ) -> tuple[torch.Tensor, Any]:
        return self._network.forward(
            self.cache, input_ids=ids, attention_mask=mask, position_ids=positions, logits_to_keep=last
        )

    def _reuse(self, rows: list[Tokens], sources: Sequence[Slot | None], last: int) -> tuple[int, int]:
        """Keep what the cache has of `rows`. Returns their padded width, and how much of it is to compute."""
        longest = max(map(len, rows))
        if some := next(filter(None, sources), None):
            slots = [source or some._replace(tokens=[]) for source in sources]  # what that brings lies under padding
            pairs = list(zip(rows, slots, strict=True))
            fresh = max(last, *(len(row) - common_length(row, slot.tokens) for row, slot in pairs))
            if self._network.rewinds and fresh < longest:
                return self._rearrange(rows, slots, fresh), fresh
            if fresh == 1 and self.cache is not None and all(len(row) == len(slot.tokens) + 1 for row, slot in pairs):
                if (order := [slot.row for slot in slots]) != list(range(self.height)):
                    self.cache.reorder_cache(self._network.tensor(order))
                return self.width + 1, 1
        self.cache = self._new_cache() if self._network.rewinds else None
        return longest, longest

    def _new_cache(self) -> Any:
        return caches.new_cache()

    def _rearrange(self, rows: list[Tokens], slots: list[Slot], fresh: int) -> int:
        """Bring each row's cache to its place. The width is the one that moves the fewest, unless it is wasteful."""
        at_rest = [slot.lane.width + len(row) - len(slot.tokens) for row, slot in zip(rows, slots, strict=True)]
        width = longest = max(map(len, rows))
        usual = Counter(one for one, slot in zip(at_rest, slots, strict=True) if slot.lane is self).most_common(1)
        if usual and rows[1:] and longest <= usual[0][0] <= min(caches.capacity(longest), self._network.context):
            width = usual[0][0]
        moves: dict[Any, list[caches.Move]] = defaultdict(list)
        for row, (slot, resting) in enumerate(zip(slots, at_rest, strict=True)):
            if (slot.lane, slot.row, resting) != (self, row, width):
                moves[slot.lane.cache].append((row, slot.row, width - resting))
        if self.cache is None:
            self.cache = self._new_cache()
        caches.rearrange(self.cache, len(rows), width - fresh, moves)
        return width


class EncoderDecoderLane(Lane):
    """The encoder runs once for each distinct prompt. The rows are the decoder's, and none can join later."""

    def __init__(self, network: Network, prompts: Sequence[Tokens]) -> None:
        super().__init__(network, False)
        distinct = list(dict.fromkeys(map(tuple, prompts)))
        width, rows = max(map(len, distinct)), [distinct.index(tuple(prompt)) for prompt in prompts]
        ids = network.tensor([[*prompt, *[0] * (width - len(prompt))] for prompt in distinct])
        mask = network.tensor([[int(at < len(prompt)) for at in range(width)] for prompt in distinct])
        self._encoded, self._mask = network.encode(ids, mask)[rows], mask[rows]

    def read(self, rows: list[Tokens], sources: Sequence[Slot | None], last: int) -> torch.Tensor:
        if (order := [slot.row for slot in sources if slot]) != list(range(self.height)):
            self._encoded, self._mask = self._encoded[order], self._mask[order]
            if self.cache is not None and self._network.rewinds:
                self.cache.cross_attention_cache.reorder_cache(self._network.tensor(order))
        return super().read(rows, sources, last)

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
        return cache_utils.EncoderDecoderCache(caches.new_cache(), cache_utils.DynamicCache())
