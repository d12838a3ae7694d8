"""What a model makes of each token of the given texts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from cftokens.auditing.texts import GivenTokens
from cftokens.backends.protocol import Model
from cftokens.engine.teacher_forcing import teacher_force
from cftokens.options.settings import Settings
from cftokens.sampling.filters import distribution
from cftokens.sampling.race import parts_of

#: The other temperatures that are tried, as multiples of the given one.
FACTORS = (0.7, 0.8, 0.9, 1.12, 1.25, 1.45)


@dataclass(frozen=True)
class Reading:
    """Each array has a row for each token of one text."""

    #: [tokens, 1 + alternatives]: its probability under the settings and under each of `other_settings`, given that
    #: the text does not end there. A file seldom says whether a text ended by itself, so no stop token counts.
    chances: np.ndarray
    #: Its log-probability: before the temperature, and as it is sampled.
    raw: np.ndarray
    sampled: np.ndarray
    #: The model's best token, and how far this one's logit is behind.
    best: np.ndarray
    behind: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def other_settings(settings: Settings) -> list[Settings]:
    """The last has no filters. Where there were none, it has those that many servers apply unasked."""
    if not settings.temperature:
        return []
    others = [replace(settings, temperature=max(settings.temperature * factor, 1e-6)) for factor in FACTORS]
    filters = {"top_k": 0, "top_p": 1.0, "min_p": 0.0} if settings.filters else {"top_k": 40, "top_p": 0.95}
    return [*others, replace(settings, **filters)]  # type: ignore[arg-type]


@torch.inference_mode()
def read(model: Model, texts: Sequence[GivenTokens], with_others: bool) -> Iterator[tuple[int, Reading]]:
    """Each text's number and its reading, as it is finished. Every text must have a token."""
    alike = defaultdict(list)
    for number, text in enumerate(texts):
        alike[replace(text.settings, seed=0)].append(number)
    for settings, numbers in alike.items():
        tried = [settings, *(other_settings(settings) if with_others else ())]
        own = [texts[number] for number in numbers]
        parts: list[list[Reading]] = [[] for _ in own]
        done = [0] * len(own)
        forced = [(text.prompt_ids, text.tokens) for text in own]
        for at, block in teacher_force(model, forced, settings=settings, prompts=[text.prompt for text in own]):
            tokens = model.columns.tensor(own[at].tokens[done[at] : done[at] + len(block)])[:, None]
            parts[at] += [_reading(model, block[part], tokens[part], tried) for part in parts_of(block)]
            done[at] += len(block)
            if done[at] == len(own[at].tokens):
                yield numbers[at], Reading.joined(parts[at])
                parts[at] = []


def _reading(model: Model, logits: torch.Tensor, tokens: torch.Tensor, tried: list[Settings]) -> Reading:
    stops = model.columns.tensor([token for token in model.table.stop_ids if token < model.columns.width])
    chances, sampled = [], None
    for settings in tried:
        p = distribution(logits, settings, torch.float32)
        own = p.gather(1, tokens).double()
        sampled = own.log() if sampled is None else sampled
        chances.append(own / p.index_fill_(1, stops, 0).sum(1, keepdim=True).double().clamp_(min=1e-300))
    assert sampled is not None
    logits = logits.float()
    top, own = logits.max(1), logits.gather(1, tokens)[:, 0]
    arrays = torch.cat(chances, 1), own - logits.logsumexp(1), sampled[:, 0], top.indices, top.values - own
    return Reading(*(array.cpu().numpy() for array in arrays))
