"""Guesses that are sampled, from a smaller model or from bigrams."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from cftokens.backends.protocol import Model, Tokens
from cftokens.base import files
from cftokens.base.errors import InputError
from cftokens.engine.drafts import rejection
from cftokens.engine.drafts.lookahead import COUNTING_PRIOR, MODEL_PRIOR, AutoLookahead, Lookahead
from cftokens.engine.drafts.lookup import LookupDraft
from cftokens.engine.drafts.models import Bigrams, Translator
from cftokens.engine.processors.base import Stretch, process
from cftokens.engine.row import Draft, Guess, Row
from cftokens.options.settings import Settings
from cftokens.sampling.filters import distribution

NGRAM = "ngram:"
_UNLIKELY = -1e4


def make_draft(source: Model | str, target: Model, settings: Settings) -> Draft:
    """`source` is a model, lookup or ngram:FILE."""

    def lookahead(prior: Sequence[float], cost: float) -> Lookahead:
        if isinstance(settings.lookahead, int):
            return Lookahead(settings.lookahead)
        return AutoLookahead(prior, cost, repeatable=rejection.applies(settings))

    if source == "lookup":
        return LookupDraft(lookahead(COUNTING_PRIOR, 0))
    if isinstance(source, str):
        bigrams = Bigrams(files.read_text(source.removeprefix(NGRAM)), target)
        return SampledDraft(bigrams.logits, lookahead(COUNTING_PRIOR, 0.03))
    if settings.accept == "rejection" and source.info.vocabulary != target.info.vocabulary:
        raise InputError(
            f"--accept rejection cannot go with the draft {source.info.label}, which has another"
            " tokenizer. Use --accept coupled."
        )
    return SampledDraft(Translator(source, target).logits, lookahead(MODEL_PRIOR, source.size / target.size))


def _next_stretch(row: Row, tokens: Tokens) -> Stretch:
    return Stretch(row.processors, tokens, range(len(tokens), len(tokens) + 1))


class SampledDraft:
    """For rows with the same settings. `logits` gives [rows, width] over the target's tokens, after their texts."""

    def __init__(self, logits: Callable[[Mapping[Row, Tokens]], torch.Tensor], lookahead: Lookahead) -> None:
        self._logits, self._lookahead, self.learn = logits, lookahead, lookahead.learn

    def propose(self, rows: Sequence[Row]) -> dict[Row, list[Guess]]:
        sampler, rejects = rows[0].sampler, rejection.applies(rows[0].sampler.settings)
        guesses: dict[Row, list[Guess]] = {row: [] for row in rows}
        texts = {row: list(row.tokens) for row in rows}
        couplings = {row: rejection.draft_noise(row.coupling) if rejects else row.coupling.fork() for row in rows}
        places, going = {row: at for at, row in enumerate(rows)}, list(rows)
        while going := self._lookahead.wanted({row: guesses[row] for row in going if len(guesses[row]) + 1 < row.room}):
            started = time.perf_counter()
            logits = self._logits(texts)[sampler.columns.tensor([places[row] for row in going])]
            is_constrained = sampler.settings.constraint is not None
            if is_constrained:  # the draft may lack every token that is allowed, and must still guess one
                logits = logits.clamp(min=_UNLIKELY)
            # Under rejection the draft's distribution is part of what a seed means, so a free text's stays unpenalised.
            if is_constrained or not rejects:
                logits = process(logits, [_next_stretch(row, texts[row]) for row in going], sampler.columns)
            q = distribution(logits, sampler.settings)
            indices = [row.index + len(guesses[row]) for row in going]
            steps = sampler.race(q, [couplings[row] for row in going], indices)
            for at, (row, step) in enumerate(zip(going, steps, strict=True)):
                margin = math.inf if step.margin is None else step.margin
                guesses[row].append(Guess(step.token_id, margin, q[at] if rejects else None))
                texts[row].append(step.token_id)
            going = [row for row in going if not row.ending(texts[row])]
            self._lookahead.drafted(time.perf_counter() - started)
        return guesses
