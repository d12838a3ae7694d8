"""Each arm's texts under the other arm's distribution. What is found is kept, so it needs a model only once."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from cftokens.backends.protocol import Tokens
from cftokens.core.errors import Error, warn
from cftokens.core.keys import key_of
from cftokens.core.progress import show_progress
from cftokens.engine.arm import Arm
from cftokens.evaluation.estimators import Likelihoods
from cftokens.evaluation.selection import Selection
from cftokens.evaluation.text_logprobs import TextToScore, ends_there, score_texts
from cftokens.runs.readings import PromptRun
from cftokens.runs.rows import StoredRow
from cftokens.scoring.ledger import Ledger

_TEXTS_AT_ONCE = 64
_MIXED_IN = 1e-6  # of the first arm's distribution into the other's, where a filter would make the KL infinite
_CERTAIN = 0.99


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
    return {number: reasons[run] or scorer.likelihoods(run) for number, run in enumerate(others, 1)}


def _obstacle(first: PromptRun, other: PromptRun, selection: Selection) -> str | None:
    """Why two arms cannot score each other's texts."""
    a, b = selection.row(first), selection.row(other)
    if a.model.vocabulary != b.model.vocabulary:
        return "the arms have different tokenizers"
    if "power" in (a.settings.decoder, b.settings.decoder):
        return "the probability of a power-sampled text cannot be computed"
    if a.settings.stop != b.settings.stop or a.prompt.raw != b.prompt.raw:
        return "the arms differ in --stop or --raw, so the same tokens can make different texts"
    if any(item.later for run in (first, other) for item in selection.items(run)):
        return "the prompts have several turns"
    for prompt in range(len(selection.prompts)):
        if selection.row(first, prompt).stats.opens_in_thought != selection.row(other, prompt).stats.opens_in_thought:
            return "one arm's prompt opens a thought, so the same tokens make different replies"
    return None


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
        mixed_in = _MIXED_IN if a.filters or b.filters else 0
        shape = (len(selection.prompts), selection.samples)
        weights = np.zeros((2, *shape))
        log_ratio, control, flips, tokens, own_logprob = np.zeros((5, *shape))
        for prompt in range(len(selection.prompts)):
            xs, ys = selection.rows(first, prompt), selection.rows(other, prompt)
            p_key, q_key = _distribution_key(first, xs[0]), _distribution_key(other, ys[0])
            for sample, (x, y) in enumerate(zip(xs, ys, strict=True)):
                p_of_x, p = self._logprobs(p_key, x)
                q_of_x, q = self._logprobs(q_key, x)
                p_of_y, _ = self._logprobs(p_key, y)
                q_of_y, _ = self._logprobs(q_key, y)
                weights[:, prompt, sample] = math.tanh((q_of_x - p_of_x) / 2), math.tanh((q_of_y - p_of_y) / 2)
                own_logprob[prompt, sample] = p_of_x

                p = p[: len(q)]  # the other arm's context may end sooner
                with np.errstate(divide="ignore", over="ignore"):
                    ratios = (1 - mixed_in) * np.exp(q - p) + mixed_in
                    log_ratio[prompt, sample] = -(np.log(ratios) if mixed_in else q - p).sum()
                control[prompt, sample] = (ratios - 1).sum()
                flips[prompt, sample] = np.not_equal(self._picks(p_key, x)[: len(p)], self._picks(q_key, x)).sum()
                tokens[prompt, sample] = len(p)
        infos = [selection.row(run).model for run in (first, other)]
        is_fine = all(info.dtype == "float32" and info.quantization != "8bit" for info in infos)
        return Likelihoods(
            weights=weights,
            log_ratio=log_ratio if a.temperature and b.temperature else None,
            control=None if a.filters else control,
            flips=flips,
            tokens=tokens,
            rounding=1e-3 if is_fine else 0.02,
            certain=float((own_logprob > math.log(_CERTAIN)).mean()),
        )

    def _missing(self, run: PromptRun, writers: Sequence[PromptRun]) -> Iterator[TextToScore]:
        """A text that repeats is scored once."""
        for prompt in range(len(self._selection.prompts)):
            own_row = self._selection.row(run, prompt)
            distribution_key = _distribution_key(run, own_row)
            texts: dict[str, TextToScore] = {}
            for writer in (run, *writers):
                for row in self._selection.rows(writer, prompt):
                    key = _text_key(distribution_key, row)
                    text = texts.setdefault(key, TextToScore(key, own_row.prompt_token_ids, row, is_own=writer is run))
                    if writer is run and (picks := _step_picks(row)):
                        text.noted_picks[row.seed] = picks
                    if writer is self._first and key_of(key, row.seed) not in self._ledger:
                        text.picks[row.seed] = []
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

    def _logprobs(self, distribution_key: str, row: StoredRow) -> tuple[float, np.ndarray]:
        """Of the whole text, which the arm must also end there, and of each token."""
        ends, values = self._ledger[_text_key(distribution_key, row)]
        logprobs = np.array([-math.inf if value is None else value for value in values])
        return float(logprobs.sum()) if ends else -math.inf, logprobs

    def _picks(self, distribution_key: str, row: StoredRow) -> Tokens:
        return self._ledger[key_of(_text_key(distribution_key, row), row.seed)]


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
