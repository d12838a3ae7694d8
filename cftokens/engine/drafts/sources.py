"""Where guesses come from: a smaller model, the text so far, or a factual."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from cftokens.backends.transformers.batch import Reader
from cftokens.engine.drafts.lookahead import Lookahead
from cftokens.engine.row import Row
from cftokens.sampling.coupling import Coupling
from cftokens.sampling.filters import distribution
from cftokens.sampling.race import Sampler

_LONGEST_MATCH = 8


@dataclass(frozen=True)
class Guess:
    token: int
    confidence: float
    #: What the token was drawn from, if the rule needs it. None where it was not drawn.
    distribution: torch.Tensor | None = None


class Draft(Protocol):
    lookahead: Lookahead

    def propose(self, rows: Mapping[int, Row]) -> dict[int, list[Guess]]:
        """Guesses for each row. They leave room for one more token, the bonus."""


@dataclass
class SampledDraft:
    """Samples from a reader whose logits are over the target's tokens."""

    reader: Reader
    sampler: Sampler
    lookahead: Lookahead
    #: The draft's noise, given the row's.
    noise: Callable[[Coupling], Coupling]

    def propose(self, rows: Mapping[int, Row]) -> dict[int, list[Guess]]:
        guesses: dict[int, list[Guess]] = {n: [] for n in rows}
        texts = {n: list(row.tokens) for n, row in rows.items()}
        couplings = {n: self.noise(row.coupling) for n, row in rows.items()}
        going = list(rows)
        while True:
            able = {n: guesses[n] for n in going if len(guesses[n]) + 1 < rows[n].room}
            if not (going := self.lookahead.wanted(able)):
                return guesses
            started = time.perf_counter()
            logits = dict(zip(rows, self.reader.logits(texts)[:, 0], strict=True))
            q = distribution(torch.stack([logits[n] for n in going]), self.sampler.settings)
            indices = [rows[n].index + len(guesses[n]) for n in going]
            steps = self.sampler.race(q, [couplings[n] for n in going], indices)
            for n, step, drawn_from in zip(going, steps, q, strict=True):
                margin = math.inf if step.margin is None else step.margin
                needed = self.sampler.settings.accept == "rejection"
                guesses[n].append(Guess(step.token_id, margin, drawn_from if needed else None))
                texts[n].append(step.token_id)
            going = [n for n in going if not rows[n].ending(texts[n])]
            self.lookahead.drafted(time.perf_counter() - started)


@dataclass
class LookupDraft:
    """Guesses that the text goes on as it did after the longest earlier match of its end."""

    prompts: Sequence[list[int]]
    lookahead: Lookahead

    def propose(self, rows: Mapping[int, Row]) -> dict[int, list[Guess]]:
        guesses: dict[int, list[Guess]] = {n: [] for n in rows}
        texts = {n: self.prompts[n] + row.tokens for n, row in rows.items()}
        matches = {n: match for n, text in texts.items() if (match := longest_match(text))}
        going, depth = list(matches), 0
        while True:
            coming = {n: matches[n][0] + depth for n in going if depth + 1 < rows[n].room}
            if not (going := self.lookahead.wanted({n: guesses[n] for n in coming}, coming)):
                return guesses
            for n in going:
                texts[n].append(texts[n][matches[n][1] + depth])
                guesses[n].append(Guess(texts[n][-1], coming[n]))
            depth += 1


def longest_match(text: list[int]) -> tuple[int, int] | None:
    """The length and the end of the longest, then the latest, earlier copy of the text's last tokens."""

    def length(end: int) -> int:
        most = min(end, _LONGEST_MATCH)
        return next((back for back in range(1, most) if text[end - 1 - back] != text[-1 - back]), most)

    return max(((length(end), end) for end in range(1, len(text)) if text[end - 1] == text[-1]), default=None)


class FactualDraft:
    """Guesses that a counterfactual says what its factual said under the same noise.

    It guesses further the longer the two agree, so a pass is never much larger than the work saved.
    """

    lookahead = Lookahead(0)

    def __init__(self, tokens: Mapping[int, int], start: int) -> None:
        self._tokens, self._start = tokens, start  # the factual's token at each noise index

    def propose(self, rows: Mapping[int, Row]) -> dict[int, list[Guess]]:
        return {n: self._guesses(row) for n, row in rows.items()}

    def _guesses(self, row: Row) -> list[Guess]:
        sampled = row.index - self._start
        back = range(1, sampled + 1)
        streak = next((b - 1 for b in back if row.tokens[-b] != self._tokens.get(row.index - b)), sampled)
        depth = 16 + 4 * streak if streak == sampled else 2 * streak - 2
        indices = range(row.index, row.index + min(depth, row.room - 1, 255))
        return [Guess(self._tokens[index], 0) for index in indices if index in self._tokens]
