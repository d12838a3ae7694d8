"""Gates for CI: an arm passes only if the evidence rules out that it is worse than allowed."""

import math
from dataclasses import dataclass

from cftokens.core.options import Options, option
from cftokens.evaluation.results import Evaluation, Gate, Pair
from cftokens.evaluation.statistics import Interval

_AMOUNT = (lambda x: x >= 0, "0 or more")


@dataclass(frozen=True)
class GateOptions(Options):
    max_drop: float | None = option(None, float, "Exit 3 unless a larger drop in score is ruled out.", range=_AMOUNT)
    max_kl: float | None = option(None, float, "Exit 3 unless a larger KL a token is ruled out.", range=_AMOUNT)

    def gates(self, evaluation: Evaluation) -> tuple[Gate, ...]:
        made = []
        for pair in (pair for pair in evaluation.pairs if pair.a == evaluation.models[0].name):
            if self.max_drop is not None:
                difference, ci = pair.best
                made.append(_gate(evaluation, pair, "drop", self.max_drop, -difference, ci and (-ci[1], -ci[0])))
            if self.max_kl is not None:
                made.append(_gate(evaluation, pair, "KL", self.max_kl, pair.kl, pair.kl_ci))
        return tuple(made)


def _gate(study: Evaluation, pair: Pair, what: str, limit: float, value: float | None, ci: Interval | None) -> Gate:
    def gate(outcome: str, message: str) -> Gate:
        return Gate(pair.b, f"max_{what.lower()}", limit, outcome, f"{pair.b}: {message}")

    if value is None:
        return gate("undecided", f"no KL can be had, since {pair.cross_reason or 'an arm is greedy, or nearly so'}.")
    if ci is None:
        return gate("undecided", f"too few samples to say whether the {what} is over {limit:g}. Add prompts.")
    found = f"{what} {value:z.3g}, 95% interval {ci[0]:z.3g} to {ci[1]:z.3g}"
    if ci[1] <= limit:
        return gate("passed", f"a {what} of more than {limit:g} is ruled out ({found}).")
    if ci[0] > limit:
        return gate("worse", f"worse than {pair.a} by more than the {limit:g} allowed ({found}).")
    leaning = "rule it out" if value < limit else "show that it is worse"
    needed = _needed(study, pair if what == "drop" else None, ci[1] - value, abs(limit - value))
    return gate(
        "undecided", f"too few samples to say whether the {what} is over {limit:g} ({found}). {needed} {leaning}."
    )


def _needed(study: Evaluation, pair: Pair | None, margin: float, gap: float) -> str:
    """More samples shrink only the variance within prompts. Where that is not enough, it takes more prompts."""
    if gap < margin / 100:
        return "It lies at the limit, so no practical study would"
    now, wanted = (margin / 2) ** 2, (gap / 2) ** 2
    within = min(pair.best_error(study.samples) ** 2, now) if pair else 0
    prompts = f"About {math.ceil(study.prompts * now / wanted):,} such prompts"
    if wanted < 1.5 * (now - within) or not within:
        return f"{prompts} would"
    return f"{prompts}, or {math.ceil(study.samples * within / (wanted - now + within)):,} samples of each, would"
