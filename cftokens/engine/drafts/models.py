"""What a sampled draft draws from. Whatever they are inside, their logits are over the target's tokens."""

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import pairwise

import torch

from cftokens.backends.protocol import Model, Text, Tokens
from cftokens.base.errors import InputError
from cftokens.engine.row import Row
from cftokens.text.prompt import Prompt


class Translator:
    """A draft model, seen through the joint vocabulary.

    It reads each of the target's tokens in its own spelling and may only guess entries that the
    target has. So one of its steps is one of the target's, and both use the same row of noise.
    """

    def __init__(self, draft: Model, target: Model) -> None:
        self._draft, self._target, self._batch = draft, target, draft.batch()
        self._prompts: dict[Row, Tokens] = {}
        same = draft.table.entries == target.table.entries and draft.columns.width == target.columns.width
        self._mapping = None if same else self._column_mapping()
        self._spell = functools.cache(lambda token: _translate(token, target, draft))

    def logits(self, texts: Mapping[Row, Tokens]) -> torch.Tensor:
        self._prompts = prompts = {row: self._prompts.get(row) or self._own_prompt(row) for row in texts}
        if self._mapping is not None:
            texts = {row: [own for token in text for own in self._spell(token)] for row, text in texts.items()}
        # A draft with a short context forgets the text's start, half a context at a time.
        own = {row: Text(ids, _recent(texts[row], self._draft.room(ids) - 1)) for row, ids in prompts.items()}
        logits = self._batch.logits(own).to(self._target.columns.device)
        if self._mapping is None:
            return logits
        return torch.nn.functional.pad(logits, (0, 1), value=-torch.inf)[..., self._mapping]

    def _own_prompt(self, row: Row) -> Tokens:
        """The prompt as the draft reads it. It can only cost speed, so a draft never refuses one."""
        draft, target, ids = self._draft, self._target, row.prompt_ids
        alike = draft.has_encoder == target.has_encoder and draft.info.vocabulary == target.info.vocabulary
        if not (alike and max(ids) < draft.columns.width):
            try:
                ids = draft.encode(row.prompt)
            except InputError:
                ids = draft.encode(Prompt.of(row.prompt.text[-draft.context // 8 :], raw=True))
        return ids if draft.room(ids) > 16 else ids[-(draft.context // 2) :]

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


def _translate(token: int, source: Model, into: Model) -> Tokens:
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
        spelled = target.table.encode(text, controls=True)
        tokens = [token for token in spelled if token < columns.width]
        if not tokens:
            raise InputError("The n-gram file has no text to count. Give a file of text like the model's output.")
        self._unigrams = torch.tensor(tokens, device=columns.device).bincount(minlength=columns.width) / len(tokens)
        self._followers: dict[int, Counter[int]] = defaultdict(Counter)
        for first, second in pairwise(tokens):
            self._followers[first][second] += 1

    def _after(self, token: int) -> torch.Tensor:
        if not (counts := self._followers.get(token)):
            return self._unigrams.log()
        weights = self._unigrams * len(counts)
        weights[list(counts)] += weights.new_tensor(list(counts.values()))
        return weights.log()

    def logits(self, texts: Mapping[Row, Tokens]) -> torch.Tensor:
        return torch.stack([self._after((text or row.prompt_ids)[-1]) for row, text in texts.items()])
