"""What an evaluation found: each model's mean, each pair's difference, and what coupling bought."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import orjson

from cftokens.core.errors import InputError, warn
from cftokens.core.results import Viewable
from cftokens.datasets.items import Item
from cftokens.evaluation import estimators, statistics
from cftokens.evaluation.estimators import Cross, Likelihoods
from cftokens.evaluation.statistics import Interval
from cftokens.scoring.scorers import Judge

FORMAT = 1
EXAMPLES = 5
_SAME_DISTRIBUTION = 1e-4  # weights that rounding explains
_ONLY_THE_FIRST = "each arm is cross-scored against the first alone"

TextOf = Callable[[int, int, int], str]


@dataclass(frozen=True)
class ModelScore:
    name: str
    mean: float
    ci: Interval | None
    rank: int
    #: The shares of outputs that were cut off, and in which the scorer found no answer.
    truncated: float = 0
    unanswered: float | None = None
    #: How it differs from the first arm, in words.
    changes: tuple[str, ...] = ()


@dataclass(frozen=True)
class ErrorPoint:
    """The standard error of the mean difference, given this many samples per prompt."""

    samples: int
    coupled: float
    independent: float


@dataclass(frozen=True)
class Example:
    """A prompt on which two models differ, and the sample that shows it best."""

    id: str | int
    prompt: str
    mean_a: float
    mean_b: float
    sample: int
    text_a: str
    text_b: str
    answer: str | None = None


@dataclass(frozen=True)
class CutOff:
    """An output that reached a limit before it ended."""

    arm: str
    id: str | int
    sample: int
    text: str


@dataclass(frozen=True)
class Judgement:
    """How often b wins, ties and loses against a. `ci` is the interval for win minus loss."""

    win: float
    tie: float
    loss: float
    ci: Interval | None


@dataclass(frozen=True)
class Pair:
    """Two models on shared noise. `difference` is the mean of b minus the mean of a."""

    a: str
    b: str
    difference: float
    ci: Interval | None
    variance_ratio: float | None
    variance_ratio_ci: Interval | None
    samples_saved: float | None
    identical: float
    error_curve: tuple[ErrorPoint, ...]
    most_different: tuple[Example, ...]
    judge: Judgement | None
    #: The blend of cross-scoring and the paired difference, or why there is none.
    cross: Cross | None = None
    cross_reason: str | None = None
    kl: float | None = None
    kl_ci: Interval | None = None
    flip_rate: float | None = None

    @property
    def best(self) -> tuple[float, Interval | None]:
        """The better-founded difference and its interval."""
        return (self.cross.difference, self.cross.ci) if self.cross and self.cross.ci else (self.difference, self.ci)

    def best_error(self, samples: int) -> float:
        """Its standard error on these prompts, given so many samples of each. 0 if that is not known."""
        ratio = self.cross.variance_ratio if self.cross else self.variance_ratio
        return self.error_curve[0].independent * math.sqrt(ratio / samples) if ratio and self.error_curve else 0

    @property
    def differs(self) -> bool:
        return statistics.excludes_zero(self.best[1])

    @property
    def verdict(self) -> str:
        """What cross-scoring and coupling bought."""
        ratio = self.cross.variance_ratio if self.cross else None
        if not ratio:
            return self._coupling_verdict
        share = f"{ratio:.0%}" if ratio >= 0.01 else "under 1%"
        return (
            f"Cross-scored, the same error on these prompts takes {share} of the samples that independent runs need."
            f" The spread between prompts stays. Without cross-scoring: {self._coupling_verdict}"
        )

    @property
    def _coupling_verdict(self) -> str:
        ratio, unknown = self.variance_ratio, "Whether coupling helped cannot be told"
        if ratio is None:
            cause = "no score varied between samples" if self.error_curve else "that takes 2 samples a prompt"
            return f"{unknown}: {cause}."
        if self.variance_ratio_ci is None:
            return f"{unknown}: too few scores varied (variance ratio {ratio:.2f}, with no interval)."
        if ratio == 0:
            return "Coupling removed all the noise seen here: the scores varied, but never their difference."
        low, high = (round(bound, 2) for bound in self.variance_ratio_ci)  # judged as they are shown
        figures = f"variance ratio {ratio:.2f}, 95% interval {low:.2f} to {high:.2f}"
        if high < 1:
            return f"Coupling helped: the same precision takes {1 - ratio:.0%} fewer samples ({figures})."
        if low > 1:
            return f"Coupling did not help: the same precision takes {ratio - 1:.0%} more samples ({figures})."
        return f"Coupling did not help measurably ({figures})."


@dataclass(frozen=True)
class Gate:
    arm: str
    #: max_drop or max_kl.
    option: str
    limit: float
    #: passed, worse or undecided.
    outcome: str
    message: str


@dataclass(frozen=True)
class Evaluation(Viewable):
    scorer: str
    coupling: str
    prompts: int
    samples: int
    models: tuple[ModelScore, ...]
    pairs: tuple[Pair, ...]
    gates: tuple[Gate, ...] = ()
    #: The first few of each arm's.
    cut_off: tuple[CutOff, ...] = ()

    @property
    def passed(self) -> bool:
        return all(gate.outcome == "passed" for gate in self.gates)

    @property
    def shown_pairs(self) -> tuple[Pair, ...]:
        """What views show: with more than three arms, each against the first."""
        return self.pairs if len(self.models) <= 3 else self.pairs[: len(self.models) - 1]

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, in which a figure that cannot be had is None."""
        pairs = [{**asdict(pair), "verdict": pair.verdict} for pair in self.pairs]
        return orjson.loads(orjson.dumps({"format": FORMAT, **asdict(self), "pairs": pairs, "passed": self.passed}))


@dataclass(frozen=True)
class _Outputs:
    """One model's side of a pair."""

    name: str
    index: int
    scores: np.ndarray  # [prompts, samples]
    text_of: TextOf

    def text(self, prompt: int, sample: int) -> str:
        return self.text_of(self.index, prompt, sample)


def summarise(
    names: list[str],
    items: list[Item],
    scores: np.ndarray,
    text_of: TextOf,
    *,
    scorer: str,
    coupling: str,
    judge: Judge | None = None,
    likelihoods: Mapping[int, Likelihoods | str] | None = None,
) -> Evaluation:
    """Summarise scores[models, prompts, samples]. `text_of(model, prompt, sample)` fetches one output.

    `likelihoods` has, for each model after the first, what cross-scoring against that found, or why it did not.
    """
    scores = np.asarray(scores, dtype=float)
    if scores.ndim != 3 or scores.shape[:2] != (len(names), len(items)) or not scores.size:
        raise InputError(f"Scores of shape {scores.shape} do not fit. Give [models, prompts, samples].")
    if not np.isfinite(scores).all():
        raise InputError("Some scores are missing or infinite. Score every sample first.")

    limits = statistics.limits_of(scores)
    span = 1 if limits == (0, 1) else None
    sides = [_Outputs(name, index, scores[index], text_of) for index, name in enumerate(names)]
    pairs, differs = [], np.zeros((len(names), len(names)), dtype=bool)
    for a, b in combinations(sides, 2):
        found = (likelihoods or {}).get(b.index, "it was skipped") if not a.index else _ONLY_THE_FIRST
        pairs.append(_crossed(_pair(a, b, items, judge, span), a.scores, b.scores, found, span))
        differs[a.index, b.index] = pairs[-1].differs
    means, intervals = zip(
        *(statistics.mean_interval(own, statistics.spread(own, own, span), limits) for own in scores), strict=True
    )
    models = map(ModelScore, names, means, intervals, statistics.ranks(means, differs))
    return Evaluation(scorer, coupling, len(items), scores.shape[2], tuple(models), tuple(pairs))


def _crossed(pair: Pair, a: np.ndarray, b: np.ndarray, found: Likelihoods | str, span: float | None) -> Pair:
    if isinstance(found, str):
        return replace(pair, cross_reason=found)
    if imbalance := estimators.imbalance(found):
        warn(f"Cross-scoring of {pair.b} against {pair.a} is withdrawn: {imbalance}.")
        return replace(pair, cross_reason=imbalance)
    kl, kl_ci = estimators.kl_estimate(found)
    pair = replace(pair, kl=kl, kl_ci=kl_ci, flip_rate=float(found.flips.sum() / found.tokens.sum()))
    cross = estimators.cross_estimate(a, b, found.weights, span, found.certain)
    if (
        found.certain < 0.5 and np.abs(found.weights).max() < _SAME_DISTRIBUTION
    ):  # of no width, but not for want of data
        if pair.identical == 1:
            return replace(pair, ci=(0, 0), cross=Cross(0, (0, 0), pair.variance_ratio))
        cross = replace(cross, difference=0, ci=(0, 0))
    return replace(pair, cross=cross)


def _pair(a: _Outputs, b: _Outputs, items: list[Item], judge: Judge | None, span: float | None) -> Pair:
    difference, ci = statistics.difference_interval(a.scores, b.scores, span)
    ratio, ratio_ci = statistics.variance_ratio(a.scores, b.scores)
    identical, outcomes = _compare_texts(a, b, items, judge)
    return Pair(
        a=a.name,
        b=b.name,
        difference=difference,
        ci=ci,
        variance_ratio=ratio,
        variance_ratio_ci=ratio_ci,
        samples_saved=None if ratio is None else 1 - ratio,
        identical=float(identical.mean()),
        error_curve=tuple(ErrorPoint(*point) for point in statistics.error_curve(a.scores, b.scores)),
        most_different=_most_different(a, b, items),
        judge=None if judge is None else _judgement(outcomes),
    )


def _compare_texts(a: _Outputs, b: _Outputs, items: list[Item], judge: Judge | None) -> tuple[np.ndarray, np.ndarray]:
    """Which outputs are identical, and b's outcome (1, 0 or -1) for each. Identical outputs always tie."""
    identical, outcomes = np.zeros(a.scores.shape, dtype=bool), np.zeros(a.scores.shape)
    for prompt, sample in np.ndindex(a.scores.shape):
        text_a, text_b = a.text(prompt, sample), b.text(prompt, sample)
        if text_a == text_b:
            identical[prompt, sample] = True
        elif judge is not None:
            outcomes[prompt, sample] = -judge(text_a, text_b, items[prompt])
    return identical, outcomes


def _judgement(outcomes: np.ndarray) -> Judgement:
    win, tie, loss = (float(np.mean(outcomes == outcome)) for outcome in (1, 0, -1))
    return Judgement(win, tie, loss, statistics.mean_interval(outcomes, 1, (-1, 1))[1])


def _most_different(a: _Outputs, b: _Outputs, items: list[Item]) -> tuple[Example, ...]:
    gaps = np.abs((b.scores - a.scores).mean(axis=1))
    widest = np.argsort(-gaps, kind="stable")[:EXAMPLES].tolist()
    return tuple(_example(a, b, prompt, items[prompt]) for prompt in widest if gaps[prompt] > 0)


def _example(a: _Outputs, b: _Outputs, prompt: int, item: Item) -> Example:
    mean_a, mean_b = float(a.scores[prompt].mean()), float(b.scores[prompt].mean())
    sample = int(np.argmax((b.scores[prompt] - a.scores[prompt]) * np.sign(mean_b - mean_a)))
    texts = a.text(prompt, sample), b.text(prompt, sample)
    return Example(item.id, item.prompt_text, mean_a, mean_b, sample, *texts, item.answer_text or None)
