"""A reader for a chain, whose proposals keep saying what earlier ones said."""

from collections import deque

import torch

from cftokens.decoders.drafts import longest_match
from cftokens.models.reader import Reader, Texts, Tokens

_REMEMBERED = 16  # texts


class Foresight:
    """Computes, in the pass that was asked for, the logits that will be asked for next if a guess is right.

    It reads one row, a position at a time. The logits are the model's own, so no result changes.
    """

    def __init__(self, reader: Reader, limit: int) -> None:
        self._reader, self._limit = reader, limit
        self._earlier: deque[Tokens] = deque(maxlen=_REMEMBERED)
        self._asked: Tokens = []
        self._foreseen: Tokens = []
        self._logits = torch.empty(0, 0, 0)  # after each of the last tokens foreseen

    def logits(self, texts: Texts, last: int = 1) -> torch.Tensor:
        text = list(texts[0])
        if text[:-1] != self._asked:
            self._earlier.append(self._asked)
        self._asked, ahead = text, len(self._foreseen) - len(text)
        if not (0 <= ahead < self._logits.shape[1] and self._foreseen[: len(text)] == text):
            guess = self._guess(text)
            self._foreseen, ahead = text + guess, len(guess)
            self._logits = self._reader.logits({0: self._foreseen}, ahead + 1)
        return self._logits[:, -1 - ahead, None]

    def _guess(self, text: Tokens) -> Tokens:
        """What followed the longest match, and more of it the longer that is."""
        known = [token for earlier in self._earlier for token in earlier] + text
        length, end = longest_match(known) or (0, 0)
        return known[end : end + min(length, self._limit - 1 - len(text))]
