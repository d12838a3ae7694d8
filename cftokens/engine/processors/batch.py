"""Which processors a row gets, and a batch whose logits have been through them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch

from cftokens.backends.protocol import Model, ReadsAhead, Text, Texts, Tokens
from cftokens.engine.processors.base import Processor, Stretch, process
from cftokens.engine.processors.first_token import FirstToken
from cftokens.engine.processors.masks import Masks
from cftokens.engine.processors.penalties import Penalties
from cftokens.options.settings import Settings
from cftokens.text.prompt import Prompt


def processors_for(model: Model, settings: Settings, prompt_ids: Tokens, prompt: Prompt | None) -> list[Processor]:
    """New ones, for a text that has no token yet. Only a constraint needs `prompt`, to tell where the reply begins."""
    processors: list[Processor] = []
    if settings.has_penalty:
        seen = model.decoder_start or prompt_ids  # an encoder's tokens are not penalised
        processors.append(Penalties(settings.repetition_penalty, settings.presence_penalty, seen))
    if settings.constraint:
        assert prompt, "a constraint needs the prompt"
        processors.append(Masks(model, settings.constraint, prompt, prompt_ids))
    if model.first_token is not None:
        processors.append(FirstToken(model.first_token))
    return processors


def adjusting(model: Model, processors: Sequence[Processor]) -> Callable[[Tokens, torch.Tensor], torch.Tensor] | None:
    """The processors as a function, for a backend that owns its loop. It takes some tokens, and their next logits."""

    def adjust(tokens: Tokens, logits: torch.Tensor) -> torch.Tensor:
        return process(logits, [Stretch(processors, tokens, range(len(tokens), len(tokens) + 1))], model.columns)

    return adjust if processors else None


class ProcessedBatch:
    """A new `Batch` of the model. `processors_of` gives the processors of the row that a key stands for."""

    def __init__(self, model: Model, processors_of: Callable[[Any], Sequence[Processor]]) -> None:
        self._batch = model.batch()
        self._columns = model.columns
        self._processors_of = processors_of

    def logits(self, texts: Texts) -> torch.Tensor:
        stretches = [Stretch(self._processors_of(key), text.tokens, _lengths(text)) for key, text in texts.items()]
        return process(self._batch.logits(texts), stretches, self._columns)

    def read(self, texts: Texts, stepwise: bool = False) -> Iterator[tuple[Any, torch.Tensor]]:
        to_come = {key: _lengths(text) for key, text in texts.items()}
        for key, block in self._batch.read(texts, stepwise):
            stretch = Stretch(self._processors_of(key), texts[key].tokens, to_come[key][: len(block)])
            to_come[key] = to_come[key][len(block) :]
            yield key, process(block, [stretch], self._columns)

    def read_ahead(self, prompt: Tokens, most: int) -> bool:
        return cast(ReadsAhead, self._batch).read_ahead(prompt, most)


def batch_for(model: Model, settings: Settings, texts: Texts, prompts: Mapping[Any, Prompt]) -> ProcessedBatch:
    """A batch for these texts, which belong to no row."""
    processors = {key: processors_for(model, settings, text.prompt, prompts.get(key)) for key, text in texts.items()}
    return ProcessedBatch(model, processors.__getitem__)


def _lengths(text: Text) -> range:
    """How many of a text's tokens come before each of the logits that are wanted."""
    return range(len(text.tokens) - text.last + 1, len(text.tokens) + 1)
