"""Repetition and presence penalties, as transformers and vLLM define them.

They are a function of the text so far, so they are applied where logits leave a batch. Whatever lies above, from
speculation to cross-scoring, then sees the penalised model as it would any other.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from cftokens.backends.protocol import Batch, Model, Text, Texts
from cftokens.core.settings import Settings

_NEVER = 2**31 - 1


def penalized(model: Model, settings: Settings) -> Model:
    penalties = settings.repetition_penalty, settings.presence_penalty
    if penalties == model.penalties:
        return model
    wrapped = model.with_batch(lambda: _Penalized(model.batch(), model, *penalties))
    wrapped.penalties = penalties
    return wrapped


class _Penalized:
    def __init__(self, batch: Batch, model: Model, repetition: float, presence: float) -> None:
        self._batch, self._model, self._repetition, self._presence = batch, model, repetition, presence

    def logits(self, texts: Texts) -> torch.Tensor:
        places = [(row, length) for row, text in enumerate(texts.values()) for length in _lengths(text)]
        return self._applied(self._batch.logits(texts), list(texts.values()), places)

    def read(self, texts: Texts, stepwise: bool = False) -> Iterator[tuple[Any, torch.Tensor]]:
        lengths = {key: iter(_lengths(text)) for key, text in texts.items()}
        for key, block in self._batch.read(texts, stepwise):
            yield key, self._applied(block, [texts[key]], [(0, next(lengths[key])) for _ in range(len(block))])

    def _applied(self, logits: torch.Tensor, texts: list[Text], places: list[tuple[int, int]]) -> torch.Tensor:
        """Each place is a text's number, and how many of its tokens come before those logits."""
        rows, lengths = self._model.columns.tensor(places).T
        logits = logits.float() if logits.itemsize < 4 else logits
        written = self._first_uses([text.tokens for text in texts]).index_select(0, rows) < lengths[:, None]
        if self._repetition != 1:
            prompts = self._first_uses([self._model.decoder_start or text.prompt for text in texts])
            seen = written | (prompts.index_select(0, rows) < _NEVER)
            scaled = torch.where(logits > 0, logits / self._repetition, logits * self._repetition)
            logits = torch.where(seen, scaled, logits)
        return logits - self._presence * written

    def _first_uses(self, texts: Sequence[list[int]]) -> torch.Tensor:
        """[texts, width]: where each token first stands."""
        columns = self._model.columns
        firsts = {
            row * columns.width + text[at]: at for row, text in enumerate(texts) for at in reversed(range(len(text)))
        }
        table = torch.full((len(texts) * columns.width,), _NEVER, dtype=torch.int32, device=columns.device)
        table.scatter_(0, columns.tensor(list(firsts)), columns.tensor(list(firsts.values())).int())
        return table.view(len(texts), -1)


def _lengths(text: Text) -> range:
    return range(len(text.tokens) - text.last + 1, len(text.tokens) + 1)
