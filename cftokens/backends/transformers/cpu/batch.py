"""Scheduling rows into the passes of our own step. One pass can mix a newcomer's prompt with others' decoding."""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from operator import attrgetter, itemgetter

import torch

from cftokens.backends.out_of_memory import explaining_memory
from cftokens.backends.protocol import Directions, Texts, Tokens, common_length
from cftokens.backends.transformers.cpu.step import Step, Stretch, TextCache
from cftokens.sampling.logit_columns import LogitColumns

_TOKENS_A_PASS = 256
#: What a pass costs by itself, in tokens.
_PASS = 16
_tokens = attrgetter("tokens")

Blocks = Iterator[tuple[Hashable, torch.Tensor]]


class StepBatch:
    def __init__(self, step: Step, columns: LogitColumns, directions: Directions) -> None:
        self._step, self._columns, self._directions = step, columns, directions
        self._caches: dict[Hashable, TextCache] = {}
        self._ahead = step.new_cache()

    def logits(self, texts: Texts) -> torch.Tensor:
        blocks = defaultdict(list)
        for key, block in self._read(texts, drops_others=True):
            blocks[key].append(block)
        return torch.cat([block for key in texts for block in blocks[key]])

    def read(self, texts: Texts, stepwise: bool = False) -> Blocks:
        """No bit depends on the passes, so `stepwise` changes nothing."""
        return self._read(texts, drops_others=False)

    def read_ahead(self, prompt: Tokens, most: int) -> bool:
        ahead = self._ahead
        source, shared = _closest([ahead, *self._caches.values()], prompt[:-1])
        if len(prompt) - shared <= most:
            if source is ahead:
                self._caches[object()], self._ahead = ahead, self._step.new_cache()
            return True
        with explaining_memory():
            ahead.go_on_from(source or ahead, shared, len(prompt))
            self._step.logits([Stretch(ahead, prompt[shared : shared + most], 0)], self._directions)
        return False

    def _read(self, texts: Texts, drops_others: bool) -> Blocks:
        """A newcomer starts from the cache that has most of its tokens. It waits for another if that saves a pass."""
        rows = {key: text.prompt + text.tokens for key, text in texts.items()}
        newcomers = sorted((key for key in rows if key not in self._caches), key=rows.__getitem__)
        waiting: dict[Hashable, Stretch] = {}

        def line_up(key: Hashable, source: TextCache | None, shared: int) -> None:
            cache = self._caches.get(key) or self._step.new_cache()
            with explaining_memory():
                cache.go_on_from(source or cache, shared, len(rows[key]))
            self._caches[key] = cache
            waiting[key] = Stretch(cache, rows[key][shared:], texts[key].last)

        for key in [key for key in rows if key in self._caches]:
            line_up(key, None, common_length(rows[key][: len(rows[key]) - texts[key].last], self._caches[key].tokens))
        cached = sorted(self._caches.values(), key=lambda cache: cache.tokens) if newcomers else []
        for number, key in enumerate(newcomers):
            reusable = rows[key][: len(rows[key]) - texts[key].last]
            at = bisect.bisect(cached, reusable, key=_tokens)
            before = newcomers[max(number - 1, 0) : number]
            source, shared = _closest([*cached[max(at - 1, 0) : at + 1], *map(self._caches.get, before)], reusable)
            if before and (longer := common_length(reusable, rows[before[0]])) >= shared + _PASS:
                yield from self._passes(waiting)
                source, shared = self._caches[before[0]], longer
            line_up(key, source, shared)
        if drops_others:
            self._caches, cached = {key: self._caches[key] for key in texts}, []
        yield from self._passes(waiting)

    def _passes(self, waiting: dict[Hashable, Stretch]) -> Blocks:
        """Until nothing is waiting."""
        while waiting:
            taken: dict[Hashable, Stretch] = {}
            room = _TOKENS_A_PASS
            for key, (cache, tokens, last) in list(waiting.items()):
                now, later = tokens[:room], tokens[room:]
                taken[key] = Stretch(cache, now, max(last - len(later), 0))
                if later:
                    waiting[key] = Stretch(cache, later, min(last, len(later)))
                else:
                    del waiting[key]
                if not (room := room - len(now)):
                    break
            with explaining_memory():
                logits = self._step.logits(list(taken.values()), self._directions)
            if len(self._columns.unused_ids):
                logits.index_fill_(1, self._columns.unused_ids, -torch.inf)
            blocks = logits.split([stretch.last for stretch in taken.values()])
            yield from ((key, block) for key, block in zip(taken, blocks, strict=True) if len(block))


def _closest(caches: Iterable[TextCache | None], tokens: Tokens) -> tuple[TextCache | None, int]:
    """The cache that begins most like the tokens, and how many they share."""
    found = ((cache, common_length(tokens, cache.tokens)) for cache in caches if cache)
    return max(found, key=itemgetter(1), default=(None, 0))
