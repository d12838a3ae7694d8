"""What a logits processor is, and how those of many rows act on one block of logits."""

import abc
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch

from cftokens.backends.protocol import Tokens, common_length
from cftokens.sampling.logit_columns import LogitColumns

Effect = TypeVar("Effect")


class Processor(abc.ABC, Generic[Effect]):
    """The state of one row. It follows the row's text, and rolls back when tokens are taken back."""

    #: Processors act in the order of this number.
    stage: ClassVar[int]

    def __init__(self) -> None:
        self._followed: Tokens = []

    def effects(self, tokens: Tokens, lengths: range) -> list[Effect]:
        """For each length, what is to be done to the logits that follow so many of `tokens`."""
        kept = min(common_length(self._followed, tokens), lengths.start)
        if kept < len(self._followed):
            self.roll_back(kept)
            del self._followed[kept:]
        effects = []
        for length in lengths:
            for token in tokens[len(self._followed) : length]:
                self.push(token)
                self._followed.append(token)
            effects.append(self.effect())
        return effects

    @abc.abstractmethod
    def push(self, token: int) -> None:
        """The text has grown by this token."""

    @abc.abstractmethod
    def roll_back(self, length: int) -> None:
        """Only the first `length` tokens of the text are left."""

    @abc.abstractmethod
    def effect(self) -> Effect:
        """What is to be done to the next logits. Later tokens must not change the value that is returned."""

    @staticmethod
    @abc.abstractmethod
    def apply(logits: torch.Tensor, effects: dict[int, Effect], columns: LogitColumns) -> torch.Tensor:
        """A copy of logits[places, width] with each effect at its place. All go at once, which spares a GPU."""


class Stretch(NamedTuple):
    """Some consecutive logits of one row: those that follow each of `lengths` of its tokens."""

    processors: Sequence[Processor]
    tokens: Tokens
    lengths: range


def process(logits: torch.Tensor, stretches: Sequence[Stretch], columns: LogitColumns) -> torch.Tensor:
    """`logits` holds the stretches one after another."""
    effects: dict[type[Processor], dict[int, Any]] = defaultdict(dict)
    first_place = 0
    for stretch in stretches:
        for processor in stretch.processors:
            own = processor.effects(stretch.tokens, stretch.lengths)
            effects[type(processor)].update(enumerate(own, first_place))
        first_place += len(stretch.lengths)
    for kind in sorted(effects, key=lambda kind: kind.stage):
        logits = kind.apply(logits, effects[kind], columns)
    return logits
