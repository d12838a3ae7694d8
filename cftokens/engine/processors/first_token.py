"""A checkpoint's `forced_bos_token_id`, with which a translator picks its language."""

import torch

from cftokens.engine.processors.base import Processor
from cftokens.sampling.logit_columns import LogitColumns


class FirstToken(Processor[int | None]):
    stage = 2

    def __init__(self, token: int) -> None:
        super().__init__()
        self._token = token
        self._length = 0

    def push(self, token: int) -> None:
        self._length += 1

    def roll_back(self, length: int) -> None:
        self._length = length

    def effect(self) -> int | None:
        return None if self._length else self._token

    @staticmethod
    def apply(logits: torch.Tensor, effects: dict[int, int | None], columns: LogitColumns) -> torch.Tensor:
        logits = logits.clone()
        for place, token in effects.items():
            if token is not None:
                logits[place] = -torch.inf
                logits[place, token] = 0
        return logits
