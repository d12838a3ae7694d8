"""Keeping a model's cache between requests, so that a conversation's next prompt is not read from its start."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any, cast

import torch

from cftokens.backends.protocol import Batch, Model, ReadsAhead, Texts, Tokens, common_length

#: A prompt with more new tokens than this is better read in chunks, as a batch reads any newcomer.
_ONE_PASS = 256


def keeping_last_batch(model: Model) -> Model:
    """The model, but a new batch starts from the cache of the last one that ended, where no token can change."""
    if model.has_encoder or model.own_loop_rows or not model.keeps_tokens:
        return model
    spare: list[_Cache] = []

    def give_back(cache: _Cache) -> None:
        if cache.is_sound:
            spare[:] = [cache]

    def batch() -> Batch:
        cache = spare.pop() if spare else _Cache(model.batch())
        lent = _Lent(cache)
        weakref.finalize(lent, give_back, cache)
        return lent

    return model.with_batch(batch)


def sharing_one_batch(model: Model) -> Model:
    """The model, for work that reads the same prompts several times over, and one after another."""
    return model.with_batch(functools.cache(model.batch))


class _Cache:
    """A batch, and what it last held."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        #: False once a pass has failed, which may leave the cache half written.
        self.is_sound = True
        #: The key and the prompt of each row.
        self.rows: dict[object, list[int]] = {}


class _Lent:
    """A batch over a cache that others have used. Its rows get keys of their own, so the cache holds no old row."""

    def __init__(self, cache: _Cache) -> None:
        self._cache = cache
        self._keys: dict[Any, object] = {}

    def logits(self, texts: Texts) -> torch.Tensor:
        cache = self._cache
        if not self._keys and len(texts) == 1:
            self._take_over(texts)
        self._keys = {row: self._keys.get(row) or object() for row in texts}
        cache.is_sound = False
        logits = cache.batch.logits({self._keys[row]: text for row, text in texts.items()})
        cache.is_sound = True
        cache.rows = {self._keys[row]: text.prompt for row, text in texts.items()}
        return logits

    def read(self, texts: Texts, stepwise: bool = False) -> Iterator[tuple[Any, torch.Tensor]]:
        """Only `logits` drops rows, so a cache that was last read into may be large. It is not kept."""
        self._keys |= {row: object() for row in texts}
        rows = {self._keys[row]: row for row in texts}
        self._cache.is_sound = False
        for key, block in self._cache.batch.read({key: texts[row] for key, row in rows.items()}, stepwise):
            yield rows[key], block

    def read_ahead(self, prompt: Tokens, most: int) -> bool:
        self._cache.is_sound = False  # until the next step
        return cast(ReadsAhead, self._cache.batch).read_ahead(prompt, most)

    def _take_over(self, texts: Texts) -> None:
        """A lone row goes on from the old row that began most like it."""
        ((row, text),) = texts.items()
        shared = {key: common_length(prompt, text.prompt) for key, prompt in self._cache.rows.items()}
        if shared and len(text.prompt) - max(shared.values()) <= _ONE_PASS:
            self._keys[row] = max(shared, key=shared.__getitem__)
