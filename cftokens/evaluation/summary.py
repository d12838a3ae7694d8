"""From what a study measured to its figures: each arm's mean, and each pair's difference."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from cftokens.evaluation import estimators, statistics
from cftokens.evaluation.estimators import Likelihoods
from cftokens.evaluation.evidence import evidence_for
from cftokens.evaluation.intervals import ALPHA, Estimate
from cftokens.evaluation.outcomes import Outcomes
from cftokens.evaluation.ranking import ArmPair, clear_pairs, ranks
from cftokens.evaluation.results import (
    Cross,
    CutOff,
    ErrorPoint,
    Evaluation,
    Example,
    Figures,
    Judgement,
    LengthChange,
    ModelScore,
    Pair,
)

#: The reason for no cross-scoring under --no-cross.
SKIPPED = "it was skipped"
_EXAMPLES = 5
#: Means of the same scores in another order can differ by so much.
_NO_GAP = 1e-12


def summarise(outcomes: Outcomes, scorer: str, coupling: str, alpha: float = ALPHA) -> Evaluation:
    """Every interval misses the truth with a chance of `alpha` at most."""
    (found,) = figures([outcomes], alpha)
    pairs = []
    for arms, pair in zip(combinations(range(len(outcomes.names)), 2), found.pairs, strict=True):
        pair = replace(pair, most_different=_most_different(outcomes, arms))
        if arms[0] == 0:
            pair = replace(pair, evidence=evidence_for(outcomes, arms[1]), worse_prompts=_worse(outcomes, arms))
        pairs.append(pair)
    return Evaluation(
        scorer=scorer,
        coupling=coupling,
        prompts=found.prompts,
        samples=outcomes.scores.shape[2],
        models=found.models,
        pairs=tuple(pairs),
        cut_off=_cut_off_examples(outcomes),
        confidence=1 - alpha,
        ranked_by=outcomes.ranked_by,
        has_known_range=outcomes.scale.range is not None or outcomes.ranked_by != "scorer",
    )


def figures(groups: Sequence[Outcomes], alpha: float) -> list[Figures]:
    """Those of each group of prompts. Holm's correction covers the pairs of all the groups together."""
    comparers = [_Comparer(outcomes, alpha) for outcomes in groups]
    count = len(groups[0].names)
    arm_pairs = list(combinations(range(count), 2))
    pairs = {(comparer, arms): comparer.pair(arms) for comparer in comparers for arms in arm_pairs}
    by_kl = groups[0].ranked_by == "kl"
    clear = set() if by_kl else clear_pairs({key: pair.estimate for key, pair in pairs.items()}, alpha)

    found = []
    for outcomes, comparer in zip(groups, comparers, strict=True):
        own = {arms: replace(pairs[comparer, arms], clear=(comparer, arms) in clear) for arms in arm_pairs}
        estimates = {arms: pair.estimate for arms, pair in own.items()}
        own_ranks = ranks(count, estimates, {arms for arms, pair in own.items() if pair.clear})
        if by_kl:
            own_ranks = _ranks_by_kl([own[0, arm] for arm in range(1, count)])
        models = tuple(comparer.arm(arm, rank) for arm, rank in enumerate(own_ranks))
        found.append(Figures(len(outcomes.items), models, tuple(own.values())))
    return found


def figures_by_group(outcomes: Outcomes, groups: Mapping[str, list[int]], alpha: float) -> dict[str, Figures]:
    parts = [outcomes.of_prompts(prompts) for prompts in groups.values()]
    return dict(zip(groups, figures(parts, alpha), strict=True)) if parts else {}


def _ranks_by_kl(pairs: Sequence[Pair]) -> list[int]:
    """The first arm, and then the others by their distance from it. Those without a KL come last."""
    distances = [(0, 0.0), *((1, -pair.identical) if pair.kl is None else (0, pair.kl) for pair in pairs)]
    return [1 + sum(other < own for other in distances) for own in distances]


class _Comparer:
    def __init__(self, outcomes: Outcomes, alpha: float) -> None:
        self._outcomes = outcomes
        self._alpha = alpha
        self._scores = outcomes.filled_scores

    def arm(self, arm: int, rank: int) -> ModelScore:
        outcomes = self._outcomes
        estimate = outcomes.scale.mean(self._scores[arm], arm, outcomes.clusters)
        return ModelScore(
            name=outcomes.names[arm],
            mean=float(estimate.mean),
            ci=estimate.interval(self._alpha),
            rank=rank,
            truncated=float(outcomes.cut_off[arm].mean()),
            unanswered=float(np.isnan(outcomes.scores[arm]).mean()) if outcomes.finds_answers else None,
            win_rate=self._win_rate(arm),
            failed=None if outcomes.failed is None else float(outcomes.failed[arm].mean()),
            unknown=float(outcomes.unknown[arm].mean()),
            valid_calls=self._valid_calls(arm),
        )

    def pair(self, arms: ArmPair) -> Pair:
        pair = self._paired(arms)
        if arms[0] == 0:
            found = self._outcomes.likelihoods.get(arms[1], SKIPPED)
        else:
            found = "each arm is cross-scored against the first alone"
        if isinstance(found, str):
            pair = replace(pair, cross_reason=found)
        else:
            pair = self._with_kl(self._with_cross(pair, arms, found), arms, found)
        if self._outcomes.verdicts:
            pair = self._with_judge(pair, arms)
        if self._outcomes.ranked_by != "kl":
            gaps = _leads(self._outcomes, arms).mean(axis=1)
            pair = replace(pair, worse=int((gaps < -_NO_GAP).sum()), better=int((gaps > _NO_GAP).sum()))
        return replace(pair, length_change=self._length_change(arms))

    def _length_change(self, arms: ArmPair) -> LengthChange | None:
        """The guard allows for rows that were not drawn, and that differ by as much as the longest text seen."""
        outcomes = self._outcomes
        if outcomes.lengths is None:
            return None
        a, b = both = outcomes.lengths[list(arms)]
        if np.isnan(both).any() or not a.any():
            return None
        change = b.sum() / a.sum() - 1
        values = change + (b - (1 + change) * a) / a.mean()
        estimate = Estimate.of(
            values, both.max() / a.mean(), (-1, np.inf), outcomes.has_copies(arms), outcomes.clusters
        )
        return LengthChange(float(change), estimate.interval(self._alpha))

    def _valid_calls(self, arm: int) -> float | None:
        if self._outcomes.tool_calls is None:
            return None
        valid, total = self._outcomes.tool_calls[arm].sum(axis=(0, 1))
        return float(valid / total) if total else None

    def _paired(self, arms: ArmPair) -> Pair:
        first, second = arms
        outcomes = self._outcomes
        a, b = self._scores[first], self._scores[second]
        identical = float(np.mean(outcomes.texts[first] == outcomes.texts[second]))
        estimate = self._difference(b - a, arms)
        if arms in outcomes.twins and not (b - a).any():
            estimate = estimate.exactly_zero()
        is_shared = outcomes.shares_noise(arms)
        ratio, ratio_ci = statistics.variance_ratio(a, b, alpha=self._alpha) if is_shared else (None, None)
        return Pair(
            a=outcomes.names[first],
            b=outcomes.names[second],
            difference=float(estimate.mean),
            ci=estimate.interval(self._alpha),
            ci_fixed=estimate.interval(self._alpha, fixed=True),
            variance_ratio=ratio,
            variance_ratio_ci=ratio_ci,
            samples_saved=None if ratio is None else 1 - ratio,
            identical=identical,
            error_curve=tuple(ErrorPoint(*point) for point in statistics.error_curve(a, b) if is_shared),
            shared_noise=is_shared,
            estimate=estimate,
        )

    def _with_cross(self, pair: Pair, arms: ArmPair, found: Likelihoods) -> Pair:
        a, b = self._scores[list(arms)]
        values = estimators.blend(a, b, found.weights)
        estimate = self._difference(values, arms)
        if arms in self._outcomes.twins:
            estimate = estimate.exactly_zero()
        cross = Cross(
            difference=float(estimate.mean),
            ci=estimate.interval(self._alpha),
            ci_fixed=estimate.interval(self._alpha, fixed=True),
            variance_ratio=statistics.variance_ratio(a, b, values)[0],
        )
        return replace(pair, cross=cross, estimate=estimate if cross.ci else pair.estimate)

    def _with_kl(self, pair: Pair, arms: ArmPair, found: Likelihoods) -> Pair:
        pair = replace(pair, flip_rate=float(found.flips.sum() / found.tokens.sum()))
        estimate = estimators.kl_estimate(found)
        if estimate is None:
            return pair
        if arms in self._outcomes.twins:
            estimate = estimate.exactly_zero()
        kl = 0.0 if estimate.is_exact else estimators.sharper_kl(found, estimate)
        interval = estimate.interval(self._alpha, fixed=True)
        return replace(pair, kl=kl, kl_ci=interval, kl_estimate=estimate, ends_alike=found.ends_alike)

    def _with_judge(self, pair: Pair, arms: ArmPair) -> Pair:
        verdicts = self._outcomes.verdicts[arms]
        estimate = Estimate.of(verdicts, 1, (-1, 1), self._outcomes.has_copies(arms), self._outcomes.clusters)
        if arms in self._outcomes.twins and pair.identical == 1:
            estimate = estimate.exactly_zero()
        judgement = Judgement(
            win=float(np.mean(verdicts == 1)),
            tie=float(np.mean(verdicts == 0)),
            loss=float(np.mean(verdicts == -1)),
            ci=estimate.interval(self._alpha),
        )
        return replace(pair, judge=judgement, estimate=estimate if self._outcomes.judge_ranks else pair.estimate)

    def _difference(self, values: np.ndarray, arms: ArmPair) -> Estimate:
        outcomes = self._outcomes
        return outcomes.scale.difference(values, arms, outcomes.has_copies(arms), outcomes.clusters)

    def _win_rate(self, arm: int) -> float | None:
        leads = []
        for (first, second), verdicts in self._outcomes.verdicts.items():
            if arm == second:
                leads.append(verdicts.mean())
            elif arm == first:
                leads.append(-verdicts.mean())
        return float(1 + np.mean(leads)) / 2 if leads else None


def _leads(outcomes: Outcomes, arms: ArmPair) -> np.ndarray:
    """[prompts, samples]: how far the second arm is ahead. Without a scorer, that is in characters."""
    a, b = outcomes.filled_scores[list(arms)]
    return outcomes.verdicts[arms] if outcomes.judge_ranks else b - a


def _most_different(outcomes: Outcomes, arms: ArmPair) -> tuple[Example, ...]:
    """The prompts on which the arms are furthest apart."""
    leads = _leads(outcomes, arms)
    gaps = np.abs(leads.mean(axis=1))
    prompts = np.argsort(-gaps, kind="stable")[:_EXAMPLES]
    return tuple(_example(outcomes, arms, prompt, leads[prompt]) for prompt in prompts if gaps[prompt] > _NO_GAP)


def _worse(outcomes: Outcomes, arms: ArmPair) -> tuple[Example, ...]:
    if outcomes.ranked_by == "kl":
        return ()
    leads = _leads(outcomes, arms)
    prompts = np.flatnonzero(leads.mean(axis=1) < -_NO_GAP)
    return tuple(_example(outcomes, arms, prompt, leads[prompt]) for prompt in prompts)


def _example(outcomes: Outcomes, arms: ArmPair, prompt: int, leads: np.ndarray) -> Example:
    """With the sample that shows the difference best."""
    first, second = arms
    item = outcomes.items[prompt]
    sample = int(np.argmax(leads * np.sign(leads.sum())))
    verdict = outcomes.verdicts[arms][prompt, sample] if outcomes.verdicts else 0
    return Example(
        id=item.id,
        prompt=item.prompt_text,
        mean_a=float(outcomes.filled_scores[first, prompt].mean()),
        mean_b=float(outcomes.filled_scores[second, prompt].mean()),
        sample=sample,
        text_a=outcomes.texts[first, prompt, sample],
        text_b=outcomes.texts[second, prompt, sample],
        answer=item.answer_text or None,
        winner={-1: outcomes.names[first], 0: None, 1: outcomes.names[second]}[int(verdict)],
        replies=(None, None) if outcomes.replies is None else tuple(outcomes.replies[list(arms), prompt, sample]),
    )


def _cut_off_examples(outcomes: Outcomes) -> tuple[CutOff, ...]:
    examples = []
    for name, texts, cut_off in zip(outcomes.names, outcomes.texts, outcomes.cut_off, strict=True):
        for prompt, sample in np.argwhere(cut_off)[:_EXAMPLES].tolist():
            examples.append(CutOff(name, outcomes.items[prompt].id, sample, texts[prompt, sample]))
    return tuple(examples)
