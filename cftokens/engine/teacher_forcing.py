"""The logits that given texts were drawn from, many rows a pass."""

from collections.abc import Iterator, Sequence

import torch

from cftokens.backends.protocol import Model, Text, Tokens

_CACHED_TOKENS = 8192  # among so many, rows share their prefixes and their passes


def forced_text(model: Model, prompt_ids: Tokens, tokens: Tokens) -> Text:
    model.check(prompt_ids, tokens)
    return Text(prompt_ids, tokens[:-1], len(tokens))


def teacher_force(
    model: Model, texts: Sequence[tuple[Tokens, Tokens]], stepwise: bool = False
) -> Iterator[tuple[int, torch.Tensor]]:
    """For prompts and their replies: a text's number, and [steps, width] for its next steps, until all are given.

    `stepwise` makes the very passes that plain decoding makes, and so rounds as it does.
    """
    window: dict[int, Text] = {}
    size = 0
    for number, (prompt_ids, tokens) in enumerate(texts):
        if tokens:
            window[number] = forced_text(model, prompt_ids, tokens)
            size += len(prompt_ids) + len(tokens)
        if size >= _CACHED_TOKENS or number == len(texts) - 1:
            yield from model.batch().read(window, stepwise)
            window, size = {}, 0


def scan(model: Model, prompt_ids: Tokens, tokens: Tokens, stepwise: bool = False) -> Iterator[torch.Tensor]:
    """The logits of one text, a step at a time."""
    for _, block in teacher_force(model, [(prompt_ids, tokens)], stepwise):
        yield from block
