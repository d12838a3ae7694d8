"""A batch for models whose positions change at some length, and which judge that by the whole pass.

LongRoPE takes other frequencies for every position once a text is longer than it was trained for. Llama 4 scales
attention from some place in the cache on, padding included. So the rows on each side of the switch are kept apart.
"""

from collections.abc import Hashable, Iterator

import torch

from cftokens.backends.protocol import Text, Texts
from cftokens.backends.transformers.batch import LaneBatch


class SwitchingBatch:
    def __init__(self, switch: int, short: LaneBatch, long: LaneBatch) -> None:
        """`short` takes rows of up to `switch` tokens."""
        self._switch, self._batches = switch, (short, long)

    def logits(self, texts: Texts) -> torch.Tensor:
        parts: dict[Hashable, list[torch.Tensor]] = {key: [] for key in texts}
        for batch, own in zip(self._batches, self._sides(texts), strict=True):
            if not own:
                batch.clear()
                continue
            logits = batch.logits(own)
            for key, part in zip(own, logits.split([text.last for text in own.values()]), strict=True):
                parts[key].append(part)
        return torch.cat([part for own in parts.values() for part in own])

    def read(self, texts: Texts, stepwise: bool = False) -> Iterator[tuple[Hashable, torch.Tensor]]:
        for batch, own in zip(self._batches, self._sides(texts), strict=True):
            yield from batch.read(own, stepwise)

    def _sides(self, texts: Texts) -> tuple[Texts, Texts]:
        """A row whose logits are wanted on both sides is in both."""
        short, long = {}, {}
        for key, (prompt, tokens, last) in texts.items():
            past = max(len(prompt) + len(tokens) - self._switch, 0)
            if past < last:
                short[key] = Text(prompt, tokens[: len(tokens) - past], last - past)
            if past:
                long[key] = Text(prompt, tokens, min(last, past))
        return short, long
