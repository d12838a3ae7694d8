"""Guesses that cost no model: the text so far, or a factual."""

from collections.abc import Mapping, Sequence

from cftokens.backends.protocol import Tokens
from cftokens.engine.drafts.lookahead import Lookahead
from cftokens.engine.row import Guess, Row

_LONGEST_MATCH = 8


class Repeats:
    """A growing text, and where each of its short runs of tokens last ended."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens: Tokens = []
        self._ends: dict[tuple[int, ...], int] = {}
        self.extend(tokens)

    def extend(self, tokens: Tokens) -> None:
        for token in tokens:
            self._ends.update(dict.fromkeys(self._tails(), len(self.tokens)))
            self.tokens.append(token)

    def longest_match(self) -> tuple[int, int] | None:
        """The length and the end of the longest, then the latest, earlier copy of the text's last tokens."""
        return next(((len(tail), self._ends[tail]) for tail in self._tails() if tail in self._ends), None)

    def _tails(self) -> list[tuple[int, ...]]:
        tail = tuple(self.tokens[-_LONGEST_MATCH:])
        return [tail[at:] for at in range(len(tail))]


class LookupDraft:
    """Guesses that the text goes on as it did after the longest earlier match of its end."""

    def __init__(self, lookahead: Lookahead) -> None:
        self._lookahead, self.learn = lookahead, lookahead.learn
        self._texts: dict[Row, Repeats] = {}

    def propose(self, rows: Sequence[Row]) -> dict[Row, list[Guess]]:
        self._texts = texts = {row: self._texts.get(row) or Repeats(row.prompt_ids) for row in rows}
        for row, text in texts.items():
            text.extend(row.tokens[len(text.tokens) - len(row.prompt_ids) :])
        guesses: dict[Row, list[Guess]] = {row: [] for row in rows}
        matches = {row: match for row, text in texts.items() if (match := text.longest_match())}
        going, depth = list(matches), 0
        while True:
            coming = {row: matches[row][0] + depth for row in going if depth + 1 < row.room}
            if not (going := self._lookahead.wanted({row: guesses[row] for row in coming}, coming)):
                return guesses
            for row in going:
                tokens, end = texts[row].tokens, matches[row][1]
                guesses[row].append(Guess(tokens[end + depth % (len(tokens) - end)], coming[row]))
            depth += 1


class FactualDraft:
    """Guesses that a counterfactual says what its factual said under the same noise.

    It guesses further the longer the two agree, so a pass is never much larger than the work saved.
    """

    learn = Lookahead(0).learn

    def __init__(self, tokens: Mapping[int, int]) -> None:
        self._tokens = tokens  # the factual's token at each noise index

    def propose(self, rows: Sequence[Row]) -> dict[Row, list[Guess]]:
        return {row: self._guesses(row) for row in rows}

    def _guesses(self, row: Row) -> list[Guess]:
        sampled = row.index - row.start
        back = range(1, sampled + 1)
        streak = next((b - 1 for b in back if row.tokens[-b] != self._tokens.get(row.index - b)), sampled)
        depth = 16 + 4 * streak if streak == sampled else 2 * streak - 2
        indices = range(row.index, row.index + min(depth, row.room - 1, 255))
        return [Guess(self._tokens[index], 0) for index in indices if index in self._tokens]
