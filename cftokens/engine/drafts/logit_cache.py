"""A reader for a chain, whose proposals keep saying what earlier ones said."""

from collections import OrderedDict, deque

import torch

from cftokens.backends.transformers.batch import Reader, Texts, Tokens
from cftokens.engine.drafts.sources import longest_match

_REMEMBERED = 16  # texts
_KEPT = 2**26  # bytes of logits


class Foresight:
    """Keeps the logits that were asked for, and computes with them those that come next if a guess is right.

    It reads one row, a position at a time. The logits are the model's own, so no result changes.
    """

    def __init__(self, reader: Reader, limit: int) -> None:
        self._reader, self._limit = reader, limit
        self._earlier: deque[Tokens] = deque(maxlen=_REMEMBERED)
        self._asked: Tokens = []
        self._foreseen: dict[tuple[int, ...], torch.Tensor] = {}
        self._kept: OrderedDict[tuple[int, ...], torch.Tensor] = OrderedDict()  # the latest asked for comes last

    def logits(self, texts: Texts, last: int = 1) -> torch.Tensor:
        text, key = list(texts[0]), tuple(texts[0])
        if text[:-1] != self._asked:
            self._earlier.append(self._asked)
        self._asked = text
        if key not in self._kept:
            if key not in self._foreseen:
                self._foresee(text)
            self._kept[key] = self._foreseen[key].clone()  # a view would hold on to its whole pass
        self._kept.move_to_end(key)
        logits = self._kept[key]
        if len(self._kept) * logits.nbytes > _KEPT:
            self._kept.popitem(last=False)
        return logits

    def _foresee(self, text: Tokens) -> None:
        guess = self._guess(text)
        logits = self._reader.logits({0: text + guess}, len(guess) + 1)
        self._foreseen = {(*text, *guess[:at]): row for at, row in enumerate(logits.split(1, 1))}

    def _guess(self, text: Tokens) -> Tokens:
        """What followed the longest match, and more of it the longer that is."""
        known = [token for earlier in self._earlier for token in earlier] + text
        length, end = longest_match(known) or (0, 0)
        return known[end : end + min(length, self._limit - 1 - len(text))]
