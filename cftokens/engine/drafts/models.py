"""Readers for drafts. Whatever they are inside, their logits are over the target's tokens."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

import torch

from cftokens.backends.protocol import Model
from cftokens.backends.transformers.batch import Texts, Tokens
from cftokens.core.errors import InputError


class TranslatingReader:
    """A draft model, seen through the joint vocabulary.

    It reads each of the target's tokens in its own spelling and may only guess entries that the
    target has. So one of its steps is one of the target's, and both use the same row of noise.
    """

    def __init__(self, draft: Model, target: Model, prompts: Sequence[Tokens]) -> None:
        self._draft, self._target = draft, target
        self._reader = draft.reader(prompts)
        self._rooms = [draft.room(prompt) - 1 for prompt in prompts]
        same = draft.table.entries == target.table.entries and draft.columns.width == target.columns.width
        self._mapping = None if same else self._column_mapping()
        self._spell = functools.cache(lambda token: translate(token, target, draft))

    def logits(self, texts: Texts, last: int = 1) -> torch.Tensor:
        if self._mapping is not None:
            texts = {n: [own for token in text for own in self._spell(token)] for n, text in texts.items()}
        # A draft with a short context forgets the text's start, half a context at a time.
        texts = {n: _recent(text, self._rooms[n]) for n, text in texts.items()}
        logits = self._reader.logits(texts, last).to(self._target.columns.device)
        if self._mapping is None:
            return logits
        return torch.nn.functional.pad(logits, (0, 1), value=-torch.inf)[..., self._mapping]

    def _column_mapping(self) -> torch.Tensor:
        draft, target = self._draft.columns, self._target.columns
        mapping = [draft.width] * target.width
        for entry, ids in target.table.ids_of.items():
            if ids[-1] < target.width and entry in draft.table.ids_of:
                own = draft.table.ids_of[entry]
                for theirs, ours in zip(reversed(ids), reversed(own), strict=False):
                    mapping[theirs] = min(ours, draft.width)
        if min(mapping) == draft.width:
            raise InputError("The draft shares no token with the model. Choose another draft.")
        return torch.tensor(mapping, device=target.device)


def translate(token: int, source: Model, into: Model) -> Tokens:
    entry = source.table.entries[token]
    if into.table.entries.get(token) == entry:
        tokens = [token]
    else:
        tokens = into.table.ids_of.get(entry, [])[-1:] or into.table.spell(source.table.pieces[token], lossy=True)
    return [own for own in tokens if own < into.columns.width]


def _recent(text: Tokens, room: int) -> Tokens:
    excess, stride = len(text) - room, room // 2 + 1
    return text if excess <= 0 else text[-(-excess // stride) * stride :]


class Bigrams:
    """A bigram model counted from a text, backing off to its unigrams as Witten and Bell do."""

    def __init__(self, text: str, target: Model) -> None:
        columns = target.columns
        spelled = target.table.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        tokens = [token for token in spelled if token < columns.width]
        if not tokens:
            raise InputError("The n-gram file has no text to count. Give a file of text like the model's output.")
        self._unigrams = torch.tensor(tokens, device=columns.device).bincount(minlength=columns.width) / len(tokens)
        self._followers: dict[int, Counter[int]] = defaultdict(Counter)
        for first, second in pairwise(tokens):
            self._followers[first][second] += 1

    def after(self, token: int) -> torch.Tensor:
        if not (counts := self._followers.get(token)):
            return self._unigrams.log()
        weights = self._unigrams * len(counts)
        weights[list(counts)] += weights.new_tensor(list(counts.values()))
        return weights.log()


class BigramReader:
    def __init__(self, bigrams: Bigrams, prompts: Sequence[Tokens]) -> None:
        self._bigrams, self._prompts = bigrams, prompts

    def logits(self, texts: Texts, last: int = 1) -> torch.Tensor:
        rows = [(self._prompts[n] + text)[-last:] for n, text in texts.items()]
        return torch.stack([torch.stack([self._bigrams.after(token) for token in row]) for row in rows])
