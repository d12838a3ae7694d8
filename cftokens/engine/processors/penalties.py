"""Repetition and presence penalties, as transformers and vLLM define them."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch

from cftokens.backends.protocol import Tokens
from cftokens.engine.processors.base import Processor
from cftokens.sampling.logit_columns import LogitColumns


class Penalized(NamedTuple):
    repetition: float
    presence: float
    #: The repetition penalty falls on both of these, and the presence penalty on the written ones alone.
    prompt_ids: np.ndarray
    written_ids: np.ndarray


class Penalties(Processor[Penalized]):
    stage = 0

    def __init__(self, repetition: float, presence: float, prompt_ids: Tokens) -> None:
        super().__init__()
        self._repetition = repetition
        self._presence = presence
        self._prompt_ids = np.unique(np.array(prompt_ids, dtype=np.int64))
        self._length = 0
        #: Each token that was written, and the step at which it first was.
        self._first_steps: dict[int, int] = {}

    def push(self, token: int) -> None:
        self._first_steps.setdefault(token, self._length)
        self._length += 1

    def roll_back(self, length: int) -> None:
        self._first_steps = {token: step for token, step in self._first_steps.items() if step < length}
        self._length = length

    def effect(self) -> Penalized:
        written_ids = np.fromiter(self._first_steps, dtype=np.int64)
        return Penalized(self._repetition, self._presence, self._prompt_ids, written_ids)

    @staticmethod
    def apply(logits: torch.Tensor, effects: dict[int, Penalized], columns: LogitColumns) -> torch.Tensor:
        # For each strength of each penalty, the cells of the flattened logits that it falls on.
        repeated: dict[float, list[np.ndarray]] = defaultdict(list)
        present: dict[float, list[np.ndarray]] = defaultdict(list)
        for place, effect in effects.items():
            start = place * columns.width
            if effect.repetition != 1:
                repeated[effect.repetition] += [start + effect.prompt_ids, start + effect.written_ids]
            if effect.presence:
                present[effect.presence].append(start + effect.written_ids)

        flat = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True).reshape(-1)
        for factor, parts in repeated.items():
            cells = columns.tensor(np.concatenate(parts))
            values = flat.gather(0, cells)
            flat.scatter_(0, cells, torch.where(values > 0, values / factor, values * factor))
        for amount, parts in present.items():
            cells = columns.tensor(np.concatenate(parts))
            flat.scatter_(0, cells, flat.gather(0, cells) - amount)
        return flat.view(logits.shape)
