"""Each arm's texts under the other arm's distribution. What is found is kept, so it needs a model only once.

The probability of a conversation is the product over its turns, each of which is scored after the turns before it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from cftokens.backends.protocol import Tokens
from cftokens.core.errors import Error, warn
from cftokens.core.keys import key_of
from cftokens.core.progress import show_progress
from cftokens.core.prompt import Prompt
from cftokens.core.serialization import to_data
from cftokens.core.settings import Settings
from cftokens.engine.arm import Arm
from cftokens.evaluation.estimators import UNSEEN_NATS, Likelihoods, imbalance
from cftokens.evaluation.selection import Selection
from cftokens.evaluation.text_logprobs import TextToScore, ends_there, score_texts
from cftokens.runs.readings import PromptRun
from cftokens.runs.rows import StoredRow
from cftokens.scoring.ledger import Ledger

_TEXTS_AT_ONCE = 64
_MIXED_IN = 1e-6  # of the first arm's distribution into the other's, where a filter would make the KL infinite


def cross_score(
    runs: Sequence[PromptRun], selection: Selection, ledger: Ledger, progress: bool
) -> dict[int, Likelihoods | str]:
    """For each arm after the first, by its number: what cross-scoring against the first found, or why it could not."""
    first, *others = runs
    scorer = _CrossScorer(ledger, first, selection)
    reasons = {run: _obstacle(first, run, selection) for run in others}
    for run in reversed(runs):  # the last one's model is still in memory
        able = [other for other in others if not reasons[other]]
        if not able or (run is not first and run not in able):
            continue
        try:
            scorer.score(run, able if run is first else [first], progress)
        except Error as error:
            for other in able if run is first else [run]:
                reasons[other] = f"a model cannot score the texts: {error}"
            warn(f"Cross-scoring is left out. {error}")
    return {number: reasons[run] or _checked(scorer.likelihoods(run), run) for number, run in enumerate(others, 1)}


def _checked(likelihoods: Likelihoods, run: PromptRun) -> Likelihoods | str:
    reason = imbalance(likelihoods)
    if reason:
        warn(f"Cross-scoring of {run.file.path.stem} is withdrawn: {reason}.")
    return reason or likelihoods


def _obstacle(first: PromptRun, other: PromptRun, selection: Selection) -> str | None:
    """Why two arms cannot score each other's texts."""
    a, b = selection.row(first), selection.row(other)
    if a.model.vocabulary != b.model.vocabulary:
        return "the arms have different tokenizers"
    if "power" in (a.settings.decoder, b.settings.decoder):
        return "the probability of a power-sampled text cannot be computed"
    if a.settings.stop != b.settings.stop or a.prompt.raw != b.prompt.raw:
        return "the arms differ in --stop or --raw, so the same tokens can make different texts"
    for prompt, (item_a, item_b) in enumerate(zip(selection.items(first), selection.items(other), strict=True)):
        a, b = selection.row(first, prompt).turns[0], selection.row(other, prompt).turns[0]
        if a.stats.opens_in_thought != b.stats.opens_in_thought:
            return "one arm's prompt opens a thought, so the same tokens make different replies"
        if item_a.later != item_b.later or (item_a.later and a.prompt.prefill != b.prompt.prefill):
            return "the arms differ in their later turns or their prefill, so the same tokens make other conversations"
    return None


class _Turn(NamedTuple):
    """One turn of a row, as some arm would have met it."""

    #: What the arm's probabilities for it are kept under.
    key: str
    prompt: Prompt
    #: Empty if they are not known without the arm's model.
    prompt_ids: Tokens
    written: StoredRow


class _Reader:
    """How one arm meets the rows of one prompt, whichever arm wrote them."""

    def __init__(self, run: PromptRun, first_sample: StoredRow) -> None:
        self._key = _distribution_key(run, first_sample)
        self._opening = first_sample.turns[0]

    def turns(self, row: StoredRow) -> list[_Turn]:
        """The arm's own opening prompt, and after it whatever was said in the row."""
        opening = self._opening
        first, *later = row.turns
        turns = [_Turn(_text_key(self._key, first), opening.prompt, opening.prompt_token_ids, first)]
        for turn in later:
            said = turn.prompt.messages[len(first.prompt.messages) :]
            prompt = replace(opening.prompt, messages=(*opening.prompt.messages, *said))
            turns.append(_Turn(_text_key(key_of(self._key, to_data(said)), turn), prompt, [], turn))
        return turns


class _CrossScorer:
    def __init__(self, ledger: Ledger, first: PromptRun, selection: Selection) -> None:
        self._ledger = ledger
        self._first = first
        self._selection = selection

    def score(self, run: PromptRun, writers: Sequence[PromptRun], progress: bool) -> None:
        """Have a run's arm score its own texts and the writers'. Its model is loaded only if something is missing."""
        total = sum(1 for _ in self._missing(run, writers))
        if total:
            with run.checking():
                arm = run.plan.arm()
            counts = self._fill_ledger(arm, self._missing(run, writers))
            show_progress(f"Cross-scoring with {arm.model.info.label}", total, counts, progress)

    def likelihoods(self, other: PromptRun) -> Likelihoods:
        """The first arm has the distribution p and wrote each x. The other has q, and wrote each y."""
        first, selection = self._first, self._selection
        a, b = first.plan.settings, other.plan.settings
        a_rules_out = _rules_out_tokens(a, b)
        mixed_in = _MIXED_IN if a.filters or _rules_out_tokens(b, a) else 0
        shape = (len(selection.prompts), selection.samples)
        weights = np.zeros((2, *shape))
        log_ratio, control, flips, tokens = np.zeros((4, *shape))
        for prompt in range(len(selection.prompts)):
            xs, ys = selection.rows(first, prompt), selection.rows(other, prompt)
            p_reader, q_reader = _Reader(first, xs[0]), _Reader(other, ys[0])
            for sample, (x, y) in enumerate(zip(xs, ys, strict=True)):
                for side, row in enumerate((x, y)):
                    log_odds = self._logprob(q_reader.turns(row)) - self._logprob(p_reader.turns(row))
                    weights[side, prompt, sample] = math.tanh(log_odds / 2)  # (q - p) / (q + p)

                for p_turn, q_turn in zip(p_reader.turns(x), q_reader.turns(x), strict=True):
                    q = self._token_logprobs(q_turn)
                    p = self._token_logprobs(p_turn)[: len(q)]  # the other arm's context may end sooner
                    with np.errstate(divide="ignore", over="ignore"):
                        ratios = (1 - mixed_in) * np.exp(q - p) + mixed_in
                        log_ratio[prompt, sample] -= (np.log(ratios) if mixed_in else q - p).sum()
                    control[prompt, sample] += (ratios - 1).sum()
                    flips[prompt, sample] += np.not_equal(self._picks(p_turn)[: len(p)], self._picks(q_turn)).sum()
                    tokens[prompt, sample] += len(p)
        infos = [selection.row(run).model for run in (first, other)]
        is_fine = all(info.dtype == "float32" and info.quantization != "8bit" for info in infos)
        return Likelihoods(
            weights=weights,
            log_ratio=log_ratio if a.temperature and b.temperature else None,
            control=None if a_rules_out else control,
            flips=flips,
            tokens=tokens,
            rounding=1e-3 if is_fine else 0.02,
            unseen_nats=-math.log(mixed_in) if mixed_in else UNSEEN_NATS,
        )

    def _missing(self, run: PromptRun, writers: Sequence[PromptRun]) -> Iterator[TextToScore]:
        """A text that repeats is scored once."""
        for prompt in range(len(self._selection.prompts)):
            reader = _Reader(run, self._selection.row(run, prompt))
            texts: dict[str, TextToScore] = {}
            for writer in (run, *writers):
                rows = self._selection.rows(writer, prompt)
                for key, asked, prompt_ids, turn in chain.from_iterable(map(reader.turns, rows)):
                    text = texts.setdefault(key, TextToScore(key, asked, prompt_ids, turn, is_own=writer is run))
                    if writer is run and (picks := _step_picks(turn)):
                        text.noted_picks[turn.seed] = picks
                    if writer is self._first and key_of(key, turn.seed) not in self._ledger:
                        text.picks[turn.seed] = []
            yield from (text for text in texts.values() if text.picks or text.key not in self._ledger)

    def _fill_ledger(self, arm: Arm, texts: Iterator[TextToScore]) -> Iterator[int]:
        """Yields how many texts are done."""
        done = 0
        while some := list(islice(texts, _TEXTS_AT_ONCE)):
            score_texts(arm, some)
            for text in some:
                rounded = [None if value == -math.inf else round(value, 7) for value in text.logprobs]
                self._ledger[text.key] = [ends_there(arm, text), rounded]
                for seed, picks in text.picks.items():
                    self._ledger[key_of(text.key, seed)] = picks
            done += len(some)
            yield done

    def _logprob(self, turns: list[_Turn]) -> float:
        """Of a whole row. The arm must also end each turn where the row does."""
        if not all(self._ledger[turn.key][0] for turn in turns):
            return -math.inf
        return sum(float(self._token_logprobs(turn).sum()) for turn in turns)

    def _token_logprobs(self, turn: _Turn) -> np.ndarray:
        _, values = self._ledger[turn.key]
        return np.array([-math.inf if value is None else value for value in values])

    def _picks(self, turn: _Turn) -> Tokens:
        return self._ledger[key_of(turn.key, turn.written.seed)]


def _rules_out_tokens(settings: Settings, other: Settings) -> bool:
    """Whether an arm may give no probability to a token that the other arm can write."""
    return settings.filters or settings.constraint not in (None, other.constraint)


def _distribution_key(run: PromptRun, first_sample: StoredRow) -> str:
    """What decides an arm's distribution for a prompt. The probabilities that it gave stand for any hooks."""
    written = first_sample.as_written()
    logprobs = [step["logprob"] for step in written["steps"]]
    return key_of(run.file.path.name, written["model"], written["settings"], first_sample.prompt_token_ids, logprobs)


def _text_key(distribution_key: str, row: StoredRow) -> str:
    """Which stop token ended a text makes no difference."""
    stopped = row.finish_reason == "stop"
    return key_of(distribution_key, row.token_ids[:-1] if stopped else row.token_ids, stopped)


def _step_picks(row: StoredRow) -> Tokens | None:
    """Under `step` noise, an arm's picks on its own text are that text."""
    if row.settings.coupling == "step" and row.settings.accept == "coupled":
        return row.token_ids
    return row.stats.step_picks
