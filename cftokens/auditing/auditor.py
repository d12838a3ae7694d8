"""One audit: the model reads the texts, then each rival does, and the evidence is added up."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from cftokens.auditing import greedy
from cftokens.auditing.evidence import ALPHA, RIVALS_SHARE, Bets, log_ratios, weights_for
from cftokens.auditing.logprobs import logprob_fit
from cftokens.auditing.readings import Reading, other_settings, read
from cftokens.auditing.results import Audit, Misfit
from cftokens.auditing.texts import Claim, GivenTokens, in_tokens
from cftokens.backends.protocol import Model
from cftokens.base.errors import InputError
from cftokens.base.progress import progress_bar
from cftokens.engine.arm import Arm, Request
from cftokens.engine.generation import generate
from cftokens.options.settings import BATCH_SIZE, Settings
from cftokens.runs.seeds import sample_seed

_WORST = 10
#: To measure what splitting a text adds, the model writes so many texts of its own, of up to so many tokens.
_OWN_TEXTS, _OWN_TOKENS = 32, 48
#: In nats a token: what splitting is taken to add, even if those texts show nothing.
_LEAST_ALLOWANCE = 0.002


class Auditor:
    def __init__(self, load_model: Callable[[], Model], claims: Sequence[Claim], progress: bool) -> None:
        """The model is not held, so that a rival can take its place in memory."""
        model = load_model()
        self._load_model = load_model
        self._progress = progress
        self._label, self._vocabulary, self._table = model.info.label, model.info.vocabulary, model.table
        self._texts = [text for text in (in_tokens(claim, model) for claim in claims) if text.tokens[text.forced :]]
        if not self._texts:
            raise InputError("Every response is empty, so there is nothing to audit. Check the file's columns.")
        self._is_greedy = not self._texts[0].settings.temperature
        if any(self._is_greedy == bool(text.settings.temperature) for text in self._texts):
            raise InputError("Some texts are greedy and some are sampled. Audit each kind by itself.")
        self._readings = self._read(model, self._texts, with_others=True)
        if self._is_greedy:
            self._split_again(model)
        self._rivals: dict[str, list[Reading]] = {}

    def add_rival(self, rival: Model) -> None:
        if rival.info.vocabulary != self._vocabulary:
            raise InputError(f"The rival {rival.info.label} has another tokenizer. Audit it as the --model instead.")
        self._rivals[rival.info.label] = self._read(rival, self._texts, with_others=False)

    def result(self) -> Audit:
        tokens = sum(len(text.tokens) - text.forced for text in self._texts)
        found = Audit(
            model=self._label,
            consistent=True,
            p_value=1,
            texts=len(self._texts),
            tokens=tokens,
            best_fit=self._label,
            ruled_out=(),
            detectable_kl=None,
            strays=None,
            detectable_strays=None,
            logprob_error=None,
            kl=None,
            logprobs_taken_as=None,
            logprob_strays=None,
            worst=self._worst(),
            split_by_us=sum(text.is_split_by_us for text in self._texts),
        )
        if self._is_greedy:
            found = self._by_strays(found)
        else:
            found = self._by_bets(found, _LEAST_ALLOWANCE)
            if found.p_value <= ALPHA and found.split_by_us:
                found = self._by_bets(found, _LEAST_ALLOWANCE + self._gain_from_splitting(self._load_model()))
        found = self._by_logprobs(found)
        if found.p_value > ALPHA:
            return found
        # Once the model has failed, it says little that the model with other settings fails too.
        return replace(found, consistent=False, ruled_out=tuple(one for one in found.ruled_out if one in self._rivals))

    def _by_logprobs(self, found: Audit) -> Audit:
        fit = logprob_fit(self._texts, self._readings)
        if fit is None:
            return found
        return replace(
            found,
            p_value=min(found.p_value, fit.p_value),
            logprob_error=fit.error,
            kl=fit.kl,
            logprobs_taken_as=fit.taken_as,
            logprob_strays=fit.strays,
        )

    def _by_bets(self, found: Audit, allowance: float) -> Audit:
        """The `allowance` is taken off each gain in a text that we split."""
        gains = []
        for at, (text, reading) in enumerate(zip(self._texts, self._readings, strict=True)):
            others = np.hstack([reading.chances[:, 1:], *(own[at].chances for own in self._rivals.values())])
            ratios = log_ratios(reading.chances[:, 0], others, text.is_split_by_us)[text.forced :]
            gains.append(ratios - allowance * text.is_split_by_us)
        settings = self._texts[0].settings
        names = [_in_words(other, settings) for other in other_settings(settings)]
        bets = Bets(np.concatenate(gains), weights_for(len(names), len(self._rivals)), not found.split_by_us)
        names += self._rivals
        return replace(
            found,
            p_value=bets.p_value,
            best_fit=self._label if bets.best is None else names[bets.best],
            ruled_out=tuple(names[at] for at in bets.ruled_out),
            detectable_kl=math.log(1 / (RIVALS_SHARE * ALPHA)) / found.tokens + allowance * bool(found.split_by_us),
        )

    def _by_strays(self, found: Audit) -> Audit:
        readings = {self._label: self._readings, **self._rivals}
        strays = {name: self._count(own, lambda behind: behind > greedy.ROUNDING) for name, own in readings.items()}
        misses = {name: self._count(own, lambda behind: behind > 0) for name, own in readings.items()}
        enough = greedy.fewest_to_fail(found.tokens)
        return replace(
            found,
            p_value=greedy.p_value(strays[self._label], found.tokens),
            best_fit=min(misses, key=misses.__getitem__),
            ruled_out=tuple(name for name in self._rivals if strays[name] >= enough),
            strays=strays[self._label],
            detectable_strays=enough,
        )

    def _count(self, readings: Sequence[Reading], counts: Callable[[np.ndarray], np.ndarray]) -> int:
        pairs = zip(self._texts, readings, strict=True)
        return sum(int(counts(reading.behind[text.forced :]).sum()) for text, reading in pairs)

    def _split_again(self, model: Model) -> None:
        """A greedy text that strays may only have been split otherwise than it was written."""
        doubtful = [
            at for at, text in enumerate(self._texts) if text.is_split_by_us and self._readings[at].behind.any()
        ]
        texts = greedy.split_as_the_model_would(model, [self._texts[at] for at in doubtful])
        for at, text, reading in zip(doubtful, texts, self._read(model, texts, with_others=False), strict=True):
            self._texts[at], self._readings[at] = text, reading

    def _gain_from_splitting(self, model: Model) -> float:
        """Twice the nats a token that any alternative gains on the model's own texts, once we have split them."""
        written = self._own_texts(model)
        claims = [
            Claim(text.id, "", text.settings, text.prompt, text.prompt_ids, _text_of(model, text)) for text in written
        ]
        pairs = [(text, in_tokens(claim, model)) for text, claim in zip(written, claims, strict=True)]
        # A text that is cut at a broken character lacks its last tokens.
        pairs = [(true, split) for true, split in pairs if split.tokens != true.tokens[: len(split.tokens)]]
        if not pairs:
            return 0
        readings = self._read(model, [text for pair in pairs for text in pair], with_others=True)
        totals = np.array([log_ratios(one.chances[:, 0], one.chances[:, 1:], True).sum(0) for one in readings])
        gains = (totals[1::2] - totals[::2]).clip(min=0).sum(0)
        return 2 * float(gains.max()) / sum(len(text.tokens) for text in written)

    def _own_texts(self, model: Model) -> list[GivenTokens]:
        """Answers to the prompts of the texts that we had to split."""
        asked = list(islice(cycle(text for text in self._texts if text.is_split_by_us), _OWN_TEXTS))
        arms = {
            text.settings: Arm(model, replace(text.settings, max_new_tokens=_OWN_TOKENS), rivals=0) for text in asked
        }
        requests = [
            Request(arms[text.settings], text.prompt, text.prompt_ids, sample_seed(0, "audit", number))
            for number, text in enumerate(asked)
        ]
        written = []
        for number, trace in generate(requests, BATCH_SIZE):
            tokens = [token for token in trace.token_ids if token not in model.table.stop_ids]
            written.append(replace(asked[number], tokens=tokens, logprobs=None))
        return written

    def _read(self, model: Model, texts: Sequence[GivenTokens], with_others: bool) -> list[Reading]:
        readings: dict[int, Reading] = {}
        with progress_bar(f"Reading with {model.info.label}", len(texts), self._progress) as meter:
            for number, reading in read(model, texts, with_others):
                readings[number] = reading
                meter.update(len(readings))
        return [readings[number] for number in range(len(texts))]

    def _worst(self) -> tuple[Misfit, ...]:
        """The tokens that trail the model's best by the most."""
        places = (
            (float(reading.behind[step]), -number, step)
            for number, (text, reading) in enumerate(zip(self._texts, self._readings, strict=True))
            for step in np.argsort(-reading.behind)[:_WORST].tolist()
            if step >= text.forced and reading.behind[step] > 0
        )
        misfits = []
        for _, number, step in heapq.nlargest(_WORST, places):
            text, reading, label = self._texts[-number], self._readings[-number], self._table.label
            before = self._table.join(text.tokens[max(step - 8, 0) : step]).decode(errors="replace")
            chance = math.exp(reading.sampled[step])
            misfits.append(
                Misfit(text.id, step, label(text.tokens[step]), chance, label(int(reading.best[step])), before)
            )
        return tuple(sorted(misfits, key=lambda misfit: misfit.probability))


def _text_of(model: Model, text: GivenTokens) -> str:
    data = model.table.join(text.tokens)
    return (data.removeprefix(b" ") if model.strips_space(text.prompt) else data).decode(errors="replace")


def _in_words(other: Settings, given: Settings) -> str:
    if other.temperature != given.temperature:
        return f"temperature {other.temperature:.2g}"
    return f"top-k {other.top_k} and top-p {other.top_p}" if other.filters else "no filters"
