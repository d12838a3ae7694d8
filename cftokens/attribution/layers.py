"""Putting each part of a second model into a first, and measuring how far its next-token distributions move."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from cftokens.attribution.layer_results import Keep, LocatedPart, Location
from cftokens.backends.protocol import Model, Tokens
from cftokens.backends.transformers.swapping import ModelPair
from cftokens.engine.teacher_forcing import teacher_force
from cftokens.options.layers import spell_layers
from cftokens.options.names import QUANTIZATIONS
from cftokens.options.settings import Settings
from cftokens.sampling import noise
from cftokens.sampling.filters import distribution
from cftokens.sampling.logit_columns import LogitColumns
from cftokens.sampling.race import parts_of
from cftokens.text.prompt import Prompt

#: Texts are measured a few at a time, since the first model's logits and its layers' outputs are kept meanwhile.
#: These are the most tokens at a time: those of the replies, and all of them.
_REPLY_TOKENS = 320
_ALL_TOKENS = 1024
#: The suggested variant keeps this share of the layers unquantized: 4 of 30 or of 32.
_SHARE_TO_KEEP = 1 / 8


class Written(NamedTuple):
    """A text of the first model."""

    prompt: Prompt
    prompt_ids: Tokens
    tokens: Tokens
    seed: int


@dataclass
class _Total:
    kl: float = 0
    flips: float = 0

    def means(self, tokens: int) -> tuple[float, float]:
        """Rounding could leave a tiny KL below zero."""
        return max(self.kl, 0.0) / tokens, self.flips / tokens


class LayerAttribution:
    def __init__(self, pair: ModelPair, settings: Settings, by: str) -> None:
        self._pair = pair
        self._settings = settings
        self._by = by
        self.parts = pair.parts(by_module=by == "module")
        self._texts = 0
        self._tokens = 0
        self._totals = [_Total() for _ in self.parts]
        self._whole = _Total()

    def measure(self, texts: Sequence[Written]) -> Iterator[int]:
        """Yields how much is done, as texts times parts."""
        for some in _a_few_at_a_time(texts):
            yield from self._measure(some)

    def result(self) -> Location | None:
        """After Ctrl-C, it covers the texts that every part was measured on. None if there are none."""
        if not self._tokens:
            return None
        parts = [
            LocatedPart(part.layer, part.module, *total.means(self._tokens))
            for part, total in zip(self.parts, self._totals, strict=True)
        ]
        parts.sort(key=lambda part: -part.kl)
        kl, flip_rate = self._whole.means(self._tokens)
        return Location(
            model=self._pair.first.info.label,
            to=self._pair.second.info.label,
            by=self._by,
            texts=self._texts,
            tokens=self._tokens,
            kl=kl,
            flip_rate=flip_rate,
            parts=tuple(parts),
            keep=self._keep(parts),
        )

    @torch.inference_mode()
    def _measure(self, texts: list[Written]) -> Iterator[int]:
        pair = self._pair
        references = [_Reference(text, pair.first.columns, self._settings) for text in texts]
        with pair.recording() as recording:
            for number, steps, logits in self._read(pair.first, texts):
                references[number].take(steps, logits)

        found = []
        for part in self.parts:
            if part.is_same:
                found.append(_Total())
            else:
                with pair.swapped(part, recording) as model:
                    found.append(self._difference(model, texts, references))
            yield self._texts * len(self.parts) + len(texts) * len(found)
        found.append(self._difference(pair.second, texts, references))

        for total, more in zip([*self._totals, self._whole], found, strict=True):
            total.kl += more.kl
            total.flips += more.flips
        self._texts += len(texts)
        self._tokens += sum(len(text.tokens) for text in texts)

    def _difference(self, model: Model, texts: list[Written], references: "list[_Reference]") -> _Total:
        sums = [references[number].compare(steps, logits) for number, steps, logits in self._read(model, texts)]
        return _Total(*torch.stack(sums).sum(0).tolist())

    def _read(self, model: Model, texts: list[Written]) -> Iterator[tuple[int, slice, torch.Tensor]]:
        """A text's number, some of its steps, and their logits. There are few enough to stay in a CPU's cache."""
        done = [0] * len(texts)
        forced = [(text.prompt_ids, text.tokens) for text in texts]
        prompts = [text.prompt for text in texts]
        for number, block in teacher_force(model, forced, settings=self._settings, prompts=prompts):
            for rows in parts_of(block):
                logits = block[rows]
                yield number, slice(done[number], done[number] + len(logits)), logits
                done[number] += len(logits)

    def _keep(self, parts: list[LocatedPart]) -> Keep | None:
        first = self._pair.first.info
        second = self._pair.second.info
        is_variant = (first.name, first.revision) == (second.name, second.revision) and not second.in_memory
        if not is_variant or first.steering != second.steering:
            return None
        if first.quantization or second.quantization not in QUANTIZATIONS:
            return None
        kl_by_layer: dict[int, float] = defaultdict(float)
        for part in parts:
            if part.layer is not None and part.kl and part.layer not in second.keep:
                kl_by_layer[part.layer] += part.kl
        count = math.ceil(self._pair.layers * _SHARE_TO_KEEP)
        layers = sorted(sorted(kl_by_layer, key=lambda layer: -kl_by_layer[layer])[:count])
        if not layers:
            return None
        name = re.sub(r":keep=[0-9+-]+", "", second.unsteered_label)
        variant = f"{name}:keep={spell_layers([*second.keep, *layers])}"
        return Keep(variant, tuple(layers), sum(map(self._pair.bytes_to_keep, layers)))


class _Reference:
    """What the first model thinks at each step of one text, and which token the text's `step` noise then picks."""

    def __init__(self, text: Written, columns: LogitColumns, settings: Settings) -> None:
        self._seed = text.seed
        self._columns = columns
        self._settings = settings
        steps, device = len(text.tokens), columns.device
        self._probabilities = torch.empty(steps, columns.width, device=device)
        self._entropies = torch.empty(steps, device=device)
        self._picks = torch.empty(steps, 1, dtype=torch.long, device=device)
        #: Every part meets the same noise, so it is drawn once. Greedy decoding has none.
        self._gumbels = torch.empty(steps, columns.width, device=device) if settings.temperature else None

    def take(self, steps: slice, logits: torch.Tensor) -> None:
        if self._gumbels is not None:
            rows = [noise.row_key(self._seed, noise.TOKENS, index) for index in range(steps.start, steps.stop)]
            self._gumbels[steps] = -noise.exponentials(rows, self._columns.keys).log()
        logprobs = self._log_softmax(logits)
        self._probabilities[steps] = logprobs.exp()
        self._entropies[steps] = self._cross_entropies(steps, logprobs)
        self._picks[steps] = self._scores(steps, logits, logprobs).argmax(1, keepdim=True)

    def compare(self, steps: slice, logits: torch.Tensor) -> torch.Tensor:
        """For another model's logits: the sum of the KL at these steps, and how many of the picks change."""
        logprobs = self._log_softmax(logits)
        kl = (self._cross_entropies(steps, logprobs) - self._entropies[steps]).sum()
        scores = self._scores(steps, logits, logprobs)
        flips = (scores.amax(1, keepdim=True) > scores.gather(1, self._picks[steps])).sum()
        return torch.stack([kl.double(), flips.double()])

    def _log_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        """Before the filters, which would make the KL infinite. The floor is for the ids that have no token."""
        return (logits.float() / (self._settings.temperature or 1)).log_softmax(1).clamp_(min=-60)

    def _cross_entropies(self, steps: slice, logprobs: torch.Tensor) -> torch.Tensor:
        return -torch.linalg.vecdot(self._probabilities[steps], logprobs)

    def _scores(self, steps: slice, logits: torch.Tensor, logprobs: torch.Tensor) -> torch.Tensor:
        """The token with the highest score is picked. This may overwrite `logprobs`."""
        if self._gumbels is None:
            return logprobs
        if self._settings.filters or self._columns.twins:
            logprobs = self._columns.merged(distribution(logits, self._settings, torch.float32)).log()
        return logprobs.add_(self._gumbels[steps])


def _a_few_at_a_time(texts: Sequence[Written]) -> Iterator[list[Written]]:
    some: list[Written] = []
    for text in texts:
        replies = sum(len(one.tokens) for one in (*some, text))
        prompts = sum(len(one.prompt_ids) for one in (*some, text))
        if some and (replies > _REPLY_TOKENS or replies + prompts > _ALL_TOKENS):
            yield some
            some = []
        some.append(text)
    if some:
        yield some
