"""From one turn of a conversation to the next."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from cftokens.backends.protocol import Batch, Model, Texts
from cftokens.core import replies
from cftokens.core.prompt import Message, Prompt, PromptLike, messages_of
from cftokens.core.trace import Trace


def turn_seed(seed: int, turn: int) -> int:
    """Each turn has noise of its own. Stored runs rely on this never changing."""
    digest = hashlib.blake2b(f"{seed}/turn/{turn}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 11 if turn else seed


def next_prompt(trace: Trace, message: PromptLike) -> Prompt:
    """The model's turn goes into the history without its thinking, as the makers of such models advise."""
    prompt = trace.prompt
    prefill = replies.parse(prompt.prefill)
    said = trace.reply
    if trace.reasoning is None or prefill.reasoning is not None:  # otherwise the prefill was part of the thought
        said = prefill.reply + said
    return replace(prompt, messages=(*prompt.messages, Message("assistant", said), *messages_of(message)))


def keeping_cache(model: Model) -> Model:
    """A model for one row after another, each of which starts from the last one's cache where no token can change."""
    if model.has_encoder or not model.keeps_tokens:
        return model
    batch = _OneRow(model.batch())
    return model.with_batch(lambda: batch)


class _OneRow:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def logits(self, texts: Texts) -> torch.Tensor:
        return self._batch.logits(dict(enumerate(texts.values())))

    def read(self, texts: Texts, stepwise: bool = False) -> Iterator[tuple[Any, torch.Tensor]]:
        return self._batch.read(texts, stepwise)
