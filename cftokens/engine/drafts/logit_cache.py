"""Logits for a chain, whose proposals keep saying what earlier ones said."""

from collections import OrderedDict, deque

import torch

from cftokens.backends.protocol import Batch, Text, Tokens
from cftokens.engine.drafts.lookup import Repeats
from cftokens.engine.row import Row

_REMEMBERED = 16  # texts
_KEPT = 2**26  # bytes of logits


class LogitCache:
    """Keeps the logits that were asked for, and computes with them those that come next if a guess is right.

    The logits are the model's own, so no result changes.
    """

    def __init__(self, batch: Batch, row: Row) -> None:
        self._batch, self._row = batch, row
        self._earlier: deque[Tokens] = deque(maxlen=_REMEMBERED)
        self._asked: Tokens = []
        self._known = Repeats([])  # the earlier texts, and then this one
        self._guessed: dict[tuple[int, ...], torch.Tensor] = {}
        self._kept: OrderedDict[tuple[int, ...], torch.Tensor] = OrderedDict()  # the latest asked for comes last

    def after(self, text: Tokens) -> torch.Tensor:
        """[1, width]."""
        if text[:-1] == self._asked:
            self._known.extend(text[-1:])
        else:
            self._earlier.append(self._asked)
            self._known = Repeats([token for earlier in self._earlier for token in earlier] + text)
        self._asked, key = list(text), tuple(text)
        if key not in self._kept:
            if key not in self._guessed:
                self._compute(text)
            self._kept[key] = self._guessed[key].clone()  # a view would hold on to its whole pass
        self._kept.move_to_end(key)
        logits = self._kept[key]
        if len(self._kept) * logits.nbytes > _KEPT:
            self._kept.popitem(last=False)
        return logits

    def _compute(self, text: Tokens) -> None:
        """The guess is what followed the longest match, and more of it the longer that is."""
        length, end = self._known.longest_match() or (0, 0)
        guess = self._known.tokens[end : end + min(length, self._row.limit - 1 - len(text))]
        logits = self._batch.logits({self._row: Text(self._row.prompt_ids, text + guess, len(guess) + 1)})
        self._guessed = {(*text, *guess[:at]): one for at, one in enumerate(logits.split(1))}
