"""Gates for CI: an arm passes only if the evidence rules out that it is worse than allowed."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real

from cftokens.base.errors import InputError
from cftokens.base.option import Options, check_text, option
from cftokens.evaluation import wording
from cftokens.evaluation.evidence import Evidence
from cftokens.evaluation.intervals import Estimate, Interval
from cftokens.evaluation.results import Evaluation, Gate, ModelScore, Pair

_AMOUNT = (lambda x: x >= 0, "0 or more")
_WIDTH = (lambda x: x > 0, "more than 0")
_MOST_ROWS = 10**7  # a larger study is no practical advice


@dataclass(frozen=True)
class GateOptions(Options):
    max_drop: float | None = option(
        None, float, "Fail, with status 3, unless a larger drop in score is ruled out.", range=_AMOUNT
    )
    max_kl: float | None = option(
        None, float, "Fail, with status 3, unless a larger KL per token is ruled out.", range=_AMOUNT
    )
    fixed_prompts: bool = option(False, bool, "Decide for exactly these prompts, and not for all prompts like them.")
    sequential: bool = option(False, bool, "Stop as soon as every gate is decided. --samples is then the most to use.")
    margin: float | None = option(
        None, float, "With --sequential: stop once each difference is known to within this.", range=_WIDTH
    )
    score_range: Interval | None = option(
        None, tuple[float, float], "LOW HIGH: the scorer's range, if its scores do not lie between 0 and 1."
    )
    cluster: str | None = option(None, str, "Prompts that share a value in this column count as one.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cluster is not None:
            check_text(self.cluster, "--cluster")
        if self.score_range is not None:
            object.__setattr__(self, "score_range", _checked_range(self.score_range))
        if self.margin is not None and not self.sequential:
            raise InputError("--margin says when a sequential study stops. Add --sequential.")
        if self.sequential and not self.has_gates and self.margin is None:
            raise InputError("--sequential has nothing to decide. Add --max-drop, --max-kl or --margin.")

    @property
    def has_gates(self) -> bool:
        return self.max_drop is not None or self.max_kl is not None

    def is_fixed(self, has_every_prompt: bool) -> bool:
        """A part of the prompts is only a sample of them, so `ci_fixed` does not speak for the whole file."""
        return self.fixed_prompts and has_every_prompt

    def decided(self, evaluation: Evaluation, has_every_prompt: bool = True) -> Evaluation:
        """The evaluation with its gates."""
        evaluation = replace(evaluation, fixed_prompts=self.is_fixed(has_every_prompt))
        gates = []
        for pair in evaluation.baseline_pairs:
            if self.max_drop is not None:
                gates.append(_drop_gate(evaluation, pair, self.max_drop))
            if self.max_kl is not None:
                gates.append(_kl_gate(evaluation, pair, self.max_kl, has_every_prompt))
        return replace(evaluation, gates=tuple(gates))


def _checked_range(given: object) -> Interval:
    ends = list(given) if isinstance(given, tuple | list) else []
    is_pair = len(ends) == 2 and all(isinstance(end, Real) and math.isfinite(end) for end in ends)
    if not (is_pair and ends[0] < ends[1]):
        raise InputError(f"--score-range takes the lowest score and then the highest, as in 0 10, not {given!r}.")
    return float(ends[0]), float(ends[1])


def _drop_gate(evaluation: Evaluation, pair: Pair, limit: float) -> Gate:
    gate = partial(_gate, pair, "max_drop", limit)
    evidence, baseline = pair.evidence, evaluation.models[0]
    assert evidence
    if evidence.obstacle:
        return gate("undecided", evidence.obstacle, is_stuck=True)
    at_worst, at_best = (
        estimate.interval(evaluation.alpha, evaluation.fixed_prompts)
        for estimate in (evidence.at_worst, evidence.at_best)
    )
    if at_worst is None or at_best is None:
        return gate("undecided", f"too few samples to say whether the drop is over {limit:g}. Add prompts.")

    def found(estimate: Estimate, interval: Interval, side: str) -> str:
        change, ends = wording.change_and_interval(estimate.mean, interval)
        doubt = f"with what is in doubt counted {side}: " if evidence.doubts else ""
        return f"({doubt}change {change}, {wording.level(evaluation.confidence)} interval {ends})"

    if at_best[1] < -limit:
        figures = found(evidence.at_best, at_best, "in its favour")
        return gate("worse", f"worse than {pair.a} by more than the {limit:g} allowed {figures}.")
    is_stuck = at_worst[1] < -limit <= at_best[0]  # the doubt alone spans the limit
    if evidence.room_to_drop <= limit:
        message = " ".join([_why_nothing_could_drop(baseline), *evidence.doubts])
        return gate("undecided", message, is_stuck=is_stuck or baseline.unanswered == 1)
    figures = found(evidence.at_worst, at_worst, "against it")
    if at_worst[0] >= -limit:
        return gate("passed", f"a drop of more than {limit:g} is ruled out {figures}.")
    opening = "this study cannot" if evidence.doubts else "too few samples to"
    sentences = [f"{opening} say whether the drop is over {limit:g} {figures}.", *evidence.doubts]
    return gate("undecided", " ".join(sentences + _how_to_decide(evaluation, evidence, limit)), is_stuck=is_stuck)


def _why_nothing_could_drop(baseline: ModelScore) -> str:
    if (baseline.unanswered or 0) > 0.5 and not baseline.failed:
        how_many = "no" if baseline.unanswered == 1 else "hardly any"
        cause = f"nothing was measured, since {how_many} output of {baseline.name} holds an answer."
    else:
        cause = f"{baseline.name} scored so low that no arm could drop by more than the limit."
    if baseline.truncated > 0.5:
        return f"{cause} Most of its texts were cut off: raise --max-new-tokens."
    return f"{cause} Read some of its texts in scores.csv, and check the --scorer."


def _how_to_decide(evaluation: Evaluation, evidence: Evidence, limit: float) -> list[str]:
    """How large a study it would take. None would do if the doubt lies on both sides of the limit."""
    if evidence.at_worst.mean < -limit < evidence.at_best.mean:
        return []
    estimate = evidence.at_worst if evidence.at_worst.mean > -limit else evidence.at_best
    advice = _advice(estimate, limit + estimate.mean, evaluation.alpha, evaluation.fixed_prompts)
    if estimate.clusters is None or evaluation.fixed_prompts:
        return [advice]
    clusters = (
        f"The {estimate.prompts:,} prompts count as {estimate.clusters.count:,}, since some are the same, or share a"
        " passage or a value of --cluster."
    )
    return [clusters, advice, "--fixed-prompts decides for exactly these prompts."]


def _kl_gate(evaluation: Evaluation, pair: Pair, limit: float, has_every_prompt: bool) -> Gate:
    gate = partial(_gate, pair, "max_kl", limit)
    if pair.kl_estimate is None:
        reason = pair.cross_reason or "an arm is greedy, or nearly so"
        return gate("undecided", f"no KL can be had, since {reason}.", is_stuck=True)
    if not has_every_prompt:
        return gate("undecided", "the KL is decided only once every prompt has been run.")
    if pair.kl_ci is None:
        return gate("undecided", f"too few samples to say whether the KL is over {limit:g}. Add prompts.")

    low, high = pair.kl_ci
    found = f"KL {pair.kl:.3g} a token, {wording.level(evaluation.confidence)} interval {low:.3g} to {high:.3g}"
    if low > limit:
        return gate("worse", f"further from {pair.a} than the KL of {limit:g} allowed ({found}).")
    if not pair.ends_alike:
        message = (
            f"it would end some texts of {pair.a} elsewhere, and the KL does not show that. Give both arms the same"
            " --stop, and a --max-new-tokens that both contexts hold."
        )
        return gate("undecided", message, is_stuck=True)
    if high <= limit:
        return gate("passed", f"a KL of more than {limit:g} is ruled out on these prompts ({found}).")
    advice = _advice(pair.kl_estimate, limit - pair.kl_estimate.mean, evaluation.alpha, fixed=True)
    return gate("undecided", f"too few tokens to say whether the KL is over {limit:g} ({found}). {advice}")


def _gate(pair: Pair, option: str, limit: float, outcome: str, message: str, is_stuck: bool = False) -> Gate:
    return Gate(pair.b, option, limit, outcome, f"{pair.b}: {message}", is_stuck)


def _advice(estimate: Estimate, room: float, alpha: float, fixed: bool) -> str:
    """How large a study would decide. `room` is how far the estimate lies on the good side of the limit."""

    def decides(prompts: int, samples: int) -> bool:
        return bool(estimate.resized(prompts, samples).margin(alpha, fixed) <= abs(room))

    prompts = _fewest(lambda n: decides(n, estimate.samples), estimate.prompts, _MOST_ROWS // estimate.samples)
    samples = _fewest(lambda n: decides(estimate.prompts, n), estimate.samples, _MOST_ROWS // estimate.prompts)
    if estimate.samples == 1 and not fixed:
        samples = None  # one sample does not tell how much of the spread more samples would remove
    if fixed and samples:
        size = f"{samples:,} samples of each prompt"
    elif prompts and samples:
        size = f"{prompts:,} such prompts, or {samples:,} samples of each of these,"
    elif prompts:
        size = f"{prompts:,} such prompts"
    else:
        return "It lies at the limit, so no practical study would decide."
    aim = "rule it out" if room > 0 else "show that it is over"
    return f"If the estimate holds, about {size} would {aim}."


def _fewest(is_enough: Callable[[int], bool], now: int, most: int) -> int | None:
    sizes = range(now + 1, most + 1)
    place = bisect.bisect_left(sizes, True, key=is_enough)
    return sizes[place] if place < len(sizes) else None
