"""From the `draft` option to a draft for a batch of rows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cftokens.backends.pool import resolve
from cftokens.backends.protocol import Model
from cftokens.backends.transformers.batch import Reader, Tokens
from cftokens.core import files
from cftokens.core.errors import InputError
from cftokens.core.names import Machine
from cftokens.core.prompt import Prompt
from cftokens.core.settings import Settings
from cftokens.engine.drafts import rejection
from cftokens.engine.drafts.lookahead import COUNTING_PRIOR, MODEL_PRIOR, AutoLookahead, Lookahead
from cftokens.engine.drafts.models import BigramReader, Bigrams, TranslatingReader
from cftokens.engine.drafts.sources import Draft, LookupDraft, SampledDraft
from cftokens.sampling.race import Sampler

_NGRAM = "ngram:"


def draft_name(draft: Any) -> str | None:
    """What settings call a draft."""
    if isinstance(draft, str) and draft.startswith(_NGRAM):
        return _NGRAM + str(Path(draft.removeprefix(_NGRAM)).expanduser().resolve())
    if draft is None or isinstance(draft, str | Path):
        return None if draft is None else str(draft)
    return resolve(draft, Machine(), role=None).info.label


class Drafter:
    def __init__(self, draft: Any, target: Model, settings: Settings, machine: Machine) -> None:
        self._target, self._settings = target, settings
        self.rejects = settings.accept == "rejection" and settings.temperature > 0
        self.model: Model | None = None
        self._bigrams: Bigrams | None = None
        if isinstance(draft, str) and draft.startswith(_NGRAM):
            self._bigrams = Bigrams(files.read_text(draft.removeprefix(_NGRAM)), target)
        elif draft != "lookup":
            self.model = resolve(draft, machine, role="draft")
            if settings.accept == "rejection" and self.model.info.vocabulary != target.info.vocabulary:
                raise InputError(
                    f"--accept rejection cannot go with the draft {self.model.info.label}, which has another"
                    " tokenizer. Use --accept coupled."
                )

    def for_rows(self, prompts: Sequence[Prompt], prompt_ids: Sequence[Tokens]) -> Draft:
        reader: Reader
        if self.model:
            own_ids = [self._own_prompt(self.model, *pair) for pair in zip(prompts, prompt_ids, strict=True)]
            reader = TranslatingReader(self.model, self._target, own_ids)
            cost = self.model.network.size / self._target.network.size
        elif self._bigrams:
            reader, cost = BigramReader(self._bigrams, prompt_ids), 0.03
        else:
            return LookupDraft(prompt_ids, self._lookahead(0))
        noise = rejection.draft_noise if self.rejects else lambda coupling: coupling.fork()
        return SampledDraft(reader, Sampler(self._target.columns, self._settings), self._lookahead(cost), noise)

    def _own_prompt(self, model: Model, prompt: Prompt, ids: Tokens) -> Tokens:
        """The prompt as the draft reads it. It can only cost speed, so a draft never refuses one."""
        alike = model.network.has_encoder == self._target.network.has_encoder
        if not (alike and model.info.vocabulary == self._target.info.vocabulary and max(ids) < model.network.width):
            try:
                ids = model.encode(prompt)
            except InputError:
                ids = model.encode(replace(Prompt.of(prompt.text[-model.network.context // 8 :]), raw=True))
        return ids if model.room(ids) > 16 else ids[-(model.network.context // 2) :]

    def _lookahead(self, draft_cost: float) -> Lookahead:
        if isinstance(self._settings.lookahead, int):
            return Lookahead(self._settings.lookahead)
        return AutoLookahead(MODEL_PRIOR if self.model else COUNTING_PRIOR, draft_cost, repeatable=self.rejects)
