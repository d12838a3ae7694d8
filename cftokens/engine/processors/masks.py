"""A constraint as a logits processor: at each step, the tokens that cannot lead to a valid reply are ruled out."""

import functools
from dataclasses import dataclass

import numpy as np
import torch

from cftokens.backends.protocol import Model, Tokens
from cftokens.engine.processors.base import Processor
from cftokens.engine.processors.grammars import matcher_for
from cftokens.sampling.logit_columns import LogitColumns
from cftokens.text.constraints import Constraint, is_dead_end
from cftokens.text.prompt import Prompt


@dataclass
class Mask:
    """What a constraint did to one step."""

    #: One bit for each token, which is set if the token is allowed. None allows all.
    bits: bytes | None
    #: Whether `apply` is to fill in the next two.
    is_noted: bool
    #: [width] each: the logits as they were before the mask, and what it added to them, which is 0 or -inf.
    free_logits: torch.Tensor | None = None
    bias: torch.Tensor | None = None


class Masks(Processor[Mask]):
    """A draft or another arm may give it a token that the constraint forbids.

    That token has probability 0, so what follows it does not matter, and nothing more is masked.
    """

    stage = 1  # after the penalties

    def __init__(self, model: Model, constraint: Constraint, prompt: Prompt, prompt_ids: Tokens) -> None:
        super().__init__()
        self._constraint = constraint
        self._stop_ids = model.table.stop_ids
        self._first = matcher_for(model, constraint, prompt, prompt_ids)
        self._matcher = self._first.deep_copy()
        self._length = 0
        #: How many of the text's tokens the matcher has taken.
        self._matched = 0
        self._is_noting = False
        #: The masks of the last call, by the text's length.
        self.latest: dict[int, Mask] = {}

    def start_noting(self) -> None:
        """Keep `latest` from now on. That holds on to logits, so only a row asks for it."""
        self._is_noting = True

    def effects(self, tokens: Tokens, lengths: range) -> list[Mask]:
        masks = super().effects(tokens, lengths)
        if self._is_noting:
            self.latest = dict(zip(lengths, masks, strict=True))
        return masks

    def push(self, token: int) -> None:
        if self._matched == self._length and token not in self._stop_ids:
            self._matched += self._matcher.try_consume_tokens([token])
        self._length += 1

    def roll_back(self, length: int) -> None:
        if length < self._matched:
            self._matcher.rollback(self._matched - length)
            self._matched = length
        self._length = length

    def effect(self) -> Mask:
        if self._matched < self._length:
            return Mask(None, self._is_noting)
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            if not is_dead_end(self._matcher):
                raise self._constraint.refusal(self._matcher)
            # The vocabulary cannot spell what must come next, and only the stop token is left. The matcher would
            # stay in its error, so it is made to forget.
            self._matcher = self._first.deep_copy()
            self._matcher.consume_tokens(self._followed)
        return Mask(bits, self._is_noting)

    def first_forbidden(self, tokens: Tokens) -> int | None:
        """The step of the first token that the constraint forbids."""
        text = tokens[:-1] if tokens and tokens[-1] in self._stop_ids else tokens
        matcher = self._first.deep_copy()
        matched = matcher.try_consume_tokens(text)
        if matched < len(text) or (text != tokens and not matcher.is_accepting()):
            return matched
        return None

    @staticmethod
    def apply(logits: torch.Tensor, effects: dict[int, Mask], columns: LogitColumns) -> torch.Tensor:
        packed = np.full((len(logits), (columns.width + 7) // 8), 255, dtype=np.uint8)
        for place, mask in effects.items():
            if mask.bits is not None:
                packed[place] = np.frombuffer(mask.bits, dtype=np.uint8, count=packed.shape[1])
        bytes_there = torch.from_numpy(packed).to(logits.device, non_blocking=logits.is_cuda)
        biases = torch.nn.functional.embedding(bytes_there.int(), _biases_of_bytes(logits.device))
        biases = biases.flatten(1)[:, : columns.width]
        for place, mask in effects.items():
            if mask.is_noted:
                mask.free_logits = logits[place]
                mask.bias = biases[place]
        return logits + biases


@functools.cache
def _biases_of_bytes(device: torch.device) -> torch.Tensor:
    """[256, 8]: for each byte of a mask, what its tokens' logits get. Adding these is faster than `masked_fill`."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return torch.tensor(np.where(bits, 0, -np.inf), dtype=torch.float32).to(device)
