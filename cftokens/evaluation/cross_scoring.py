"""Each arm's rows under the other arm's distribution. What is found is kept, so it needs a model only once."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np

from cftokens.backends.protocol import Tokens
from cftokens.base.errors import Error, warn
from cftokens.base.keys import key_of
from cftokens.base.progress import show_progress
from cftokens.engine.arm import Arm
from cftokens.evaluation.cross_arms import Call, CrossArm
from cftokens.evaluation.estimators import UNSEEN_NATS, Likelihoods, imbalance
from cftokens.evaluation.text_logprobs import TextToScore, ends_there, score_texts
from cftokens.options.settings import Settings
from cftokens.records.record import StoredCall
from cftokens.records.trace import Trace
from cftokens.scoring.ledger import Ledger

_TEXTS_AT_ONCE = 64
_MIXED_IN = 1e-6  # of the first arm's distribution into the other's, where a filter would make the KL infinite


def cross_score(arms: Sequence[CrossArm], ledger: Ledger, progress: bool) -> dict[int, Likelihoods | str]:
    """For each arm after the first, by its number: what cross-scoring against the first found, or why it could not."""
    first, *others = arms
    scorer = _Scorer(ledger, first)
    reasons = {arm: arm.obstacle(first) for arm in others}
    for arm in reversed(arms):  # the last one's model is still in memory
        able = [other for other in others if not reasons[other]]
        if not able or (arm is not first and arm not in able):
            continue
        try:
            scorer.score(arm, able if arm is first else [first], progress)
        except Error as error:
            for other in able if arm is first else [arm]:
                reasons[other] = f"a model cannot score the texts: {error.message}"
            warn(f"Cross-scoring is left out. {error.message}")
    return {number: reasons[arm] or _checked(ledger, first, arm) for number, arm in enumerate(others, 1)}


def _checked(ledger: Ledger, first: CrossArm, other: CrossArm) -> Likelihoods | str:
    likelihoods = _Comparer(ledger).likelihoods(first, other)
    if not likelihoods.tokens.any():
        return "the first arm wrote no tokens"
    reason = imbalance(likelihoods)
    if reason:
        warn(f"Cross-scoring of {other.name} is withdrawn: {reason}.")
    return reason or likelihoods


class _Scorer:
    """Puts an arm's probabilities into the ledger."""

    def __init__(self, ledger: Ledger, first: CrossArm) -> None:
        self._ledger = ledger
        self._first = first

    def score(self, arm: CrossArm, writers: Sequence[CrossArm], progress: bool) -> None:
        """Have an arm score its own rows and the writers'. Its model is loaded only if something is missing."""
        total = sum(1 for _ in self._missing(arm, writers))
        if not total:
            return
        settings, _ = next(self._missing(arm, writers))
        loaded = {settings: arm.load(settings)}
        counts = self._fill_ledger(arm, loaded, self._missing(arm, writers))
        show_progress(f"Cross-scoring with {loaded[settings].model.info.label}", total, counts, progress)

    def _missing(self, arm: CrossArm, writers: Sequence[CrossArm]) -> Iterator[tuple[Settings, TextToScore]]:
        for prompt in range(arm.prompts):
            for settings, text in self._texts(arm, writers, prompt):
                if text.picks or text.key not in self._ledger:
                    yield settings, text

    def _texts(self, arm: CrossArm, writers: Sequence[CrossArm], prompt: int) -> list[tuple[Settings, TextToScore]]:
        """A text that repeats is scored once."""
        texts: dict[str, tuple[Settings, TextToScore]] = {}
        for writer in (arm, *writers):
            for call in chain.from_iterable(arm.calls(prompt, writer)):
                new = TextToScore(call.key, call.prompt, call.prompt_ids or [], call.written, is_own=writer is arm)
                _, text = texts.setdefault(call.key, (call.settings, new))
                seed = call.written.seed
                if writer is arm and (picks := _step_picks(call.written)):
                    text.noted_picks[seed] = picks
                if writer is self._first and key_of(call.key, seed) not in self._ledger:
                    text.picks[seed] = []
        return list(texts.values())

    def _fill_ledger(
        self, arm: CrossArm, loaded: dict[Settings, Arm], missing: Iterator[tuple[Settings, TextToScore]]
    ) -> Iterator[int]:
        """Yields how many texts are done."""
        done = 0
        while some := list(islice(missing, _TEXTS_AT_ONCE)):
            by_settings = defaultdict(list)
            for settings, text in some:
                by_settings[settings].append(text)
            for settings, texts in by_settings.items():
                if settings not in loaded:
                    loaded[settings] = arm.load(settings)
                self._score_and_keep(loaded[settings], texts)
            done += len(some)
            yield done

    def _score_and_keep(self, arm: Arm, texts: list[TextToScore]) -> None:
        score_texts(arm, texts)
        for text in texts:
            rounded = [None if value == -math.inf else round(value, 7) for value in text.logprobs]
            self._ledger[text.key] = [ends_there(arm, text), rounded]
            for seed, picks in text.picks.items():
                self._ledger[key_of(text.key, seed)] = picks


class _Comparer:
    """Reads two arms' probabilities from the ledger. The first has the distribution p, and the other has q."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        #: The settings under which the two arms met the first one's calls.
        self._settings: set[tuple[Settings, Settings]] = set()
        #: Whether either model rounds more coarsely than fp32.
        self._is_coarse = False

    def likelihoods(self, first: CrossArm, other: CrossArm) -> Likelihoods:
        x_weights = []
        y_weights = []
        sums = []
        ends_alike = True
        for prompt in range(first.prompts):
            xs = list(zip(first.calls(prompt, first), other.calls(prompt, first), strict=True))
            ys = list(zip(first.calls(prompt, other), other.calls(prompt, other), strict=True))
            x_weights.append([self._weight(p, q) for p, q in xs])
            y_weights.append([self._weight(p, q) for p, q in ys])
            sums.append([self._token_sums(p, q) for p, q in xs])
            ends_alike &= all(self._would_end(q) or not self._would_end(p) for p, q in xs)
        log_ratio, control, flips, tokens = np.moveaxis(np.array(sums), -1, 0)

        is_sampled = all(p.temperature and q.temperature for p, q in self._settings)
        first_rules_out = any(_rules_out_tokens(p, q) for p, q in self._settings)
        is_mixed = any(_mixed_in(p, q) for p, q in self._settings)
        return Likelihoods(
            weights=np.array([x_weights, y_weights]),
            log_ratio=log_ratio if is_sampled else None,
            control=None if first_rules_out else control,
            flips=flips,
            tokens=tokens,
            rounding=0.02 if self._is_coarse else 1e-3,
            unseen_nats=-math.log(_MIXED_IN) if is_mixed else UNSEEN_NATS,
            ends_alike=ends_alike,
        )

    def _weight(self, p_calls: list[Call], q_calls: list[Call]) -> float:
        """(q - p) / (q + p) of one row."""
        for model in (call.written.model for call in p_calls):
            self._is_coarse |= model.dtype != "float32" or model.quantization == "8bit" or bool(model.kv_cache)
        return math.tanh((self._logprob(q_calls) - self._logprob(p_calls)) / 2)

    def _token_sums(self, p_calls: list[Call], q_calls: list[Call]) -> np.ndarray:
        """Over the tokens of a row of the first arm: the sums of log(p / q), of q / p - 1, of flips, and of 1."""
        sums = np.zeros(4)
        for p_call, q_call in zip(p_calls, q_calls, strict=True):
            self._settings.add((p_call.settings, q_call.settings))
            mixed_in = _mixed_in(p_call.settings, q_call.settings)
            q = self._token_logprobs(q_call)
            p = self._token_logprobs(p_call)[: len(q)]  # the other arm's context may end sooner
            with np.errstate(divide="ignore", over="ignore"):
                ratios = (1 - mixed_in) * np.exp(q - p) + mixed_in
                log_ratios = np.log(ratios) if mixed_in else q - p
            flips = np.not_equal(self._picks(p_call)[: len(p)], self._picks(q_call))
            sums += (-log_ratios.sum(), (ratios - 1).sum(), flips.sum(), len(p))
        return sums

    def _logprob(self, calls: list[Call]) -> float:
        """Of a whole row. The arm must also end each call where the row does."""
        if not self._would_end(calls):
            return -math.inf
        return sum(float(self._token_logprobs(call).sum()) for call in calls)

    def _would_end(self, calls: list[Call]) -> bool:
        return all(self._ledger[call.key][0] for call in calls)

    def _token_logprobs(self, call: Call) -> np.ndarray:
        _, values = self._ledger[call.key]
        return np.array([-math.inf if value is None else value for value in values])

    def _picks(self, call: Call) -> Tokens:
        return self._ledger[key_of(call.key, call.written.seed)]


def _rules_out_tokens(settings: Settings, other: Settings) -> bool:
    """Whether an arm may give no probability to a token that the other arm can write."""
    return settings.filters or settings.constraint not in (None, other.constraint)


def _mixed_in(p: Settings, q: Settings) -> float:
    return _MIXED_IN if p.filters or _rules_out_tokens(q, p) else 0


def _step_picks(text: StoredCall | Trace) -> Tokens | None:
    """Under `step` noise, an arm's picks on its own text are that text."""
    if text.settings.coupling == "step" and text.settings.accept == "coupled":
        return text.token_ids
    return text.stats.get("step_picks") if isinstance(text, Trace) else text.stats.step_picks
