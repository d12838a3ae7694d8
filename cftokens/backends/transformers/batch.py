"""Logits for these tokens: the one interface that decoders have to a model.

A caller says what each row's text now is. The reader compares that with what it has cached, drops
the rows that are gone, rolls back the tokens that changed, and computes the rest.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from cftokens.backends.transformers.cache import new_cache
from cftokens.backends.transformers.network import Network
from cftokens.sampling.logit_columns import Columns

Tokens = list[int]
#: The generated tokens of the rows still wanted, by their place among the prompts.
Texts = Mapping[int, Tokens]

_WORTH_SHARING = 64  # tokens that a pass of its own must save


class Reader(Protocol):
    def logits(self, texts: Texts, last: int = 1) -> torch.Tensor:
        """[rows, last, width]: what follows each of a row's `last` final tokens.

        Columns without a token hold minus infinity. A row that is left out once cannot come back.
        """


class BatchReader:
    """Rows are padded on the left and have no holes, which sliding windows and T5 both need."""

    def __init__(self, network: Network, columns: Columns, prompts: Sequence[Tokens]) -> None:
        self._network, self._columns = network, columns
        self._prompts = prompts
        self._cache: Any = None
        self._held: list[Tokens] = []  # the tokens in each row of the cache
        self._width = 0
        self._slots: dict[int, int] = {}

    def logits(self, texts: Texts, last: int = 1) -> torch.Tensor:
        if not self._slots:
            self._slots = self._prefill(list(texts))
        rows = [self._prompts[row] + tokens for row, tokens in texts.items()]
        logits = self._read(rows, [self._slots[row] for row in texts], last)
        self._slots = {row: slot for slot, row in enumerate(texts)}
        logits = logits.to(self._columns.device)
        return logits.index_fill(2, self._columns.void, -torch.inf) if len(self._columns.void) else logits

    def _prefill(self, rows: list[int]) -> dict[int, int]:
        """Compute once what rows share: their common prefix, then each distinct prompt."""
        slots = dict.fromkeys(rows, 0)
        if not self._network.rewinds:
            return slots
        prompts = {row: tuple(self._prompts[row][:-1]) for row in rows}
        distinct = [list(prompt) for prompt in dict.fromkeys(prompts.values())]
        shared = min(common_length(distinct[0], prompt) for prompt in distinct)
        if shared * (len(distinct) - 1) >= _WORTH_SHARING:
            self._read([distinct[0][:shared]], [0], 1)
        if max(map(len, distinct)) * (len(rows) - len(distinct)) >= _WORTH_SHARING:
            self._read(distinct, [0] * len(distinct), 1)
            slots = {row: distinct.index(list(prompt)) for row, prompt in prompts.items()}
        return slots

    def _read(self, rows: list[Tokens], sources: list[int], last: int) -> torch.Tensor:
        width, fresh = self._reuse(rows, sources, last)
        ids = self._network.tensor([[0] * (fresh - len(row)) + row[-fresh:] for row in rows])
        lengths = self._network.tensor([len(row) for row in rows])
        positions = torch.arange(-width, 0, device=ids.device) + lengths[:, None]
        mask = (positions >= 0).long() if any(len(row) < width for row in rows) else None
        logits, self._cache = self._forward(ids, mask, positions[:, -fresh:].clamp(min=0), last)
        self._held, self._width = rows, width
        return logits[:, -last:]

    def _forward(
        self, ids: torch.Tensor, mask: torch.Tensor | None, positions: torch.Tensor, last: int
    ) -> tuple[torch.Tensor, Any]:
        return self._network.forward(
            self._cache, input_ids=ids, attention_mask=mask, position_ids=positions, logits_to_keep=last
        )

    def _reuse(self, rows: list[Tokens], sources: list[int], last: int) -> tuple[int, int]:
        """Keep what the cache has of `rows`. Returns their padded width, and how much of it is to compute."""
        width = max(map(len, rows))
        if self._cache is not None:
            held = [self._held[source] for source in sources]
            pairs = list(zip(rows, held, strict=True))
            fresh = max(last, *(len(row) - common_length(row, old) for row, old in pairs))
            if self._network.rewinds:
                shifts = [(width - len(row)) - (self._width - len(old)) for row, old in pairs]
                self._rearrange(sources, shifts, width - fresh)
                return width, fresh
            if fresh == 1 and all(len(row) == len(old) + 1 for row, old in pairs):
                if sources != list(range(len(self._held))):
                    self._cache.reorder_cache(self._network.tensor(sources))
                return self._width + 1, 1
        self._cache = self._new_cache() if self._network.rewinds else None
        return width, width

    def _new_cache(self) -> Any:
        return new_cache()

    def _rearrange(self, sources: list[int], shifts: list[int], length: int) -> None:
        moves = any(shifts) or sources != list(range(len(self._held)))
        for layer in getattr(self._cache, "self_attention_cache", self._cache).layers:
            if moves:
                layer.rearrange(sources, shifts, length)
            elif length < self._width:
                layer.cut(length)


class EncoderDecoderReader(BatchReader):
    """The encoder runs once for each distinct prompt. The rows are the decoder's."""

    def __init__(self, network: Network, columns: Columns, prompts: Sequence[Tokens]) -> None:
        starts = (network.core.generation_config.decoder_start_token_id, network.config.pad_token_id, 0)
        super().__init__(network, columns, [[next(i for i in starts if i is not None)]] * len(prompts))
        self._inputs = prompts

    def _prefill(self, rows: list[int]) -> dict[int, int]:
        distinct = list(dict.fromkeys(tuple(self._inputs[row]) for row in rows))
        width = max(map(len, distinct))
        ids = self._network.tensor([[*prompt, *[0] * (width - len(prompt))] for prompt in distinct])
        self._mask = self._network.tensor([[int(at < len(p)) for at in range(width)] for p in distinct])
        self._encoded = self._network.encode(ids, self._mask)
        return {row: distinct.index(tuple(self._inputs[row])) for row in rows}

    def _read(self, rows: list[Tokens], sources: list[int], last: int) -> torch.Tensor:
        if sources != list(range(len(self._encoded))):
            self._encoded, self._mask = self._encoded[sources], self._mask[sources]
            if self._cache is not None and self._network.rewinds:
                self._cache.cross_attention_cache.reorder_cache(self._network.tensor(sources))
        return super()._read(rows, sources, last)

    def _forward(
        self, ids: torch.Tensor, mask: torch.Tensor | None, positions: torch.Tensor, last: int
    ) -> tuple[torch.Tensor, Any]:
        return self._network.forward(
            self._cache,
            encoder_outputs=BaseModelOutput(last_hidden_state=self._encoded),
            attention_mask=self._mask,
            decoder_input_ids=ids,
            decoder_attention_mask=mask,
        )

    def _new_cache(self) -> Any:
        return cache_utils.EncoderDecoderCache(new_cache(), cache_utils.DynamicCache())


class SeparateReaders:
    """One row at a time, for a model that cannot be told where a padded row begins."""

    def __init__(self, readers: Sequence[Reader]) -> None:
        self._readers = dict(enumerate(readers))

    def logits(self, texts: Texts, last: int = 1) -> torch.Tensor:
        self._readers = {row: self._readers[row] for row in texts}
        rows = [self._readers[row].logits({0: text}, min(last, len(text) + 1)) for row, text in texts.items()]
        return torch.cat([torch.nn.functional.pad(row, (0, 0, last - row.shape[1], 0)) for row in rows])


def common_length(a: Sequence, b: Sequence) -> int:
    shorter = min(len(a), len(b))
    if a[:shorter] == b[:shorter]:
        return shorter
    return next(at for at in range(shorter) if a[at] != b[at])
