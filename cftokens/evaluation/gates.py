"""Gates for CI: an arm passes only if the evidence rules out that it is worse than allowed."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from cftokens.core.errors import InputError
from cftokens.core.options import Options, option
from cftokens.evaluation import wording
from cftokens.evaluation.intervals import Estimate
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.margin is not None and not self.sequential:
            raise InputError("--margin says when a sequential study stops. Add --sequential.")
        if self.sequential and self.max_drop is None and self.max_kl is None and self.margin is None:
            raise InputError("--sequential has nothing to decide. Add --max-drop, --max-kl or --margin.")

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


def lacks_answers(baseline: ModelScore, limit: float) -> bool:
    """Whether the first arm gave so few answers that no other arm could have dropped by more than the limit."""
    answered = 1 - (baseline.unanswered or 0)
    return answered <= min(limit, 0.5)


def _drop_gate(evaluation: Evaluation, pair: Pair, limit: float) -> Gate:
    gate = partial(_gate, pair, "max_drop", limit)
    baseline = evaluation.models[0]
    interval = evaluation.interval_of(pair)
    if lacks_answers(baseline, limit):
        return gate("undecided", _why_nothing_was_measured(baseline))
    if interval is None:
        return gate("undecided", f"too few samples to say whether the drop is over {limit:g}. Add prompts.")

    change, ends = wording.change_and_interval(pair.estimate.mean, interval)
    found = f"change {change}, {wording.level(evaluation.confidence)} interval {ends}"
    low, high = interval
    if low >= -limit:
        message = f"a drop of more than {limit:g} is ruled out ({found})."
        if evaluation.has_known_range and baseline.mean == 0:
            message += f" But {baseline.name} scored 0 on every output, so nothing could drop. Check the scorer."
        return gate("passed", message)
    if high < -limit:
        return gate("worse", f"worse than {pair.a} by more than the {limit:g} allowed ({found}).")
    advice = _advice(pair.estimate, limit + pair.estimate.mean, evaluation.alpha, evaluation.fixed_prompts)
    return gate("undecided", f"too few samples to say whether the drop is over {limit:g} ({found}). {advice}")


def _why_nothing_was_measured(baseline: ModelScore) -> str:
    how_many = "no" if baseline.unanswered == 1 else "hardly any"
    cause = f"nothing was measured, since {how_many} output of {baseline.name} holds an answer."
    if baseline.truncated > 0.5:
        return f"{cause} Most were cut off: raise --max-new-tokens."
    return f"{cause} Read some in scores.csv, and check the --scorer."


def _kl_gate(evaluation: Evaluation, pair: Pair, limit: float, has_every_prompt: bool) -> Gate:
    gate = partial(_gate, pair, "max_kl", limit)
    if pair.kl_estimate is None:
        return gate("undecided", f"no KL can be had, since {pair.cross_reason or 'an arm is greedy, or nearly so'}.")
    if not has_every_prompt:
        return gate("undecided", "the KL is decided only once every prompt has been run.")
    if pair.kl_ci is None:
        return gate("undecided", f"too few samples to say whether the KL is over {limit:g}. Add prompts.")

    low, high = pair.kl_ci
    found = f"KL {pair.kl:.3g} a token, {wording.level(evaluation.confidence)} interval {low:.3g} to {high:.3g}"
    if high <= limit:
        return gate("passed", f"a KL of more than {limit:g} is ruled out on these prompts ({found}).")
    if low > limit:
        return gate("worse", f"further from {pair.a} than the KL of {limit:g} allowed ({found}).")
    advice = _advice(pair.kl_estimate, limit - pair.kl_estimate.mean, evaluation.alpha, fixed=True)
    return gate("undecided", f"too few tokens to say whether the KL is over {limit:g} ({found}). {advice}")


def _gate(pair: Pair, option: str, limit: float, outcome: str, message: str) -> Gate:
    return Gate(pair.b, option, limit, outcome, f"{pair.b}: {message}")


def _advice(estimate: Estimate, room: float, alpha: float, fixed: bool) -> str:
    """How large a study would decide. `room` is how far the estimate lies on the good side of the limit."""

    def decides(prompts: int, samples: int) -> bool:
        return bool(estimate.resized(prompts, samples).margin(alpha, fixed) <= abs(room))

    prompts = _fewest(lambda n: decides(n, estimate.samples), estimate.prompts, _MOST_ROWS // estimate.samples)
    samples = _fewest(lambda n: decides(estimate.prompts, n), estimate.samples, _MOST_ROWS // estimate.prompts)
    if estimate.samples == 1 and not fixed:
        samples = None  # one sample does not tell how much of the spread more samples would remove
    aim = "rule it out" if room > 0 else "show that it is over"
    if fixed and samples:
        return f"About {samples:,} samples of each prompt would {aim}."
    if prompts and samples:
        return f"About {prompts:,} such prompts, or {samples:,} samples of each of these, would {aim}."
    if prompts:
        return f"About {prompts:,} such prompts would {aim}."
    return "It lies at the limit, so no practical study would decide."


def _fewest(is_enough: Callable[[int], bool], now: int, most: int) -> int | None:
    sizes = range(now + 1, most + 1)
    place = bisect.bisect_left(sizes, True, key=is_enough)
    return sizes[place] if place < len(sizes) else None
