"""When a sequential study ends, and how it says so."""

import math
from collections.abc import Sequence

from cftokens.evaluation import wording
from cftokens.evaluation.gates import GateOptions
from cftokens.evaluation.intervals import Estimate
from cftokens.evaluation.results import Evaluation, Gate, Pair
from cftokens.evaluation.rounds import Round

#: So many samples that only the spread between prompts is left.
_ENDLESS = 10**12
_STANDARD_ERRORS = 2

#: Each value of an evaluation's `stopped`, in words.
_REASONS = {
    "decided": "every gate is decided",
    "margin": "each difference is known to within {margin:g}",
    "needs_prompts": "more samples would not help, and only more prompts could decide",
    "undecidable": "a gate lacks something that more texts would not give it",
    "exhausted": "--samples allows no more",
    "interrupted": "it was interrupted. The same command goes on from here",
}


class StopRule:
    def __init__(self, options: GateOptions, rounds: Sequence[Round]) -> None:
        self._options = options
        self._rounds = rounds

    def reason(self, evaluation: Evaluation, round: Round) -> str | None:
        """Why the study ends after this round, or None if it goes on."""
        open_gates = _undecided(evaluation)
        if evaluation.gates and not open_gates:
            return "decided"
        if self._reaches_margin(evaluation, round):
            return "margin"
        if self._options.margin is None and all(gate.is_stuck for gate in open_gates):
            return "undecidable"
        if round.has_every_prompt and not self._more_samples_could_help(evaluation):
            return "needs_prompts"
        if round is self._rounds[-1]:
            return "exhausted"
        return None

    def likely_end(self, evaluation: Evaluation, later_rounds: Sequence[Round]) -> Round | None:
        """The first round that would end the study, if the estimates stayed where they are."""
        for round in later_rounds:
            decided = [self._would_decide(evaluation, gate, round) for gate in evaluation.gates]
            if (decided and all(decided)) or self._reaches_margin(evaluation, round):
                return round
        return None

    def message(self, evaluation: Evaluation, round: Round, reason: str) -> str:
        last = self._rounds[-1]
        why = _REASONS[reason].format(margin=self._options.margin)
        if round is last:
            message = f"The study made all {last.rows:,} texts that were planned for each arm. It ended because {why}."
        else:
            share = wording.percent(round.rows / last.rows)
            used = f"{round.rows:,} of the {last.rows:,} texts planned for each arm ({share})"
            message = f"The study stopped after {used}, because {why}."
        if len(self._rounds) > 1:
            message += (
                f" Its intervals are at {wording.level(evaluation.confidence)},"
                f" so that the chance of error over all {len(self._rounds)} planned rounds is at most 5%."
            )
        return message

    def _reaches_margin(self, evaluation: Evaluation, round: Round) -> bool:
        wanted = self._options.margin
        if wanted is None:
            return False
        is_fixed = self._options.is_fixed(round.has_every_prompt)
        return all(_margin_at(pair.estimate, round, is_fixed) <= wanted for pair in evaluation.pairs)

    def _would_decide(self, evaluation: Evaluation, gate: Gate, round: Round) -> bool:
        pair = _pair_of(evaluation, gate)
        if gate.option == "max_drop":
            is_fixed = self._options.is_fixed(round.has_every_prompt)
            estimate = _deciding_estimate(evaluation, gate)
            return _margin_at(estimate, round, is_fixed) <= abs(estimate.mean + gate.limit)
        if pair.kl_estimate is None or not round.has_every_prompt:
            return False
        return _margin_at(pair.kl_estimate, round, is_fixed=True) <= abs(pair.kl_estimate.mean - gate.limit)

    def _more_samples_could_help(self, evaluation: Evaluation) -> bool:
        """Whether any number of samples could decide an open gate, or reach the margin."""
        if any(self._samples_could_decide(evaluation, gate) for gate in _undecided(evaluation)):
            return True
        wanted = self._options.margin
        return wanted is not None and all(self._least_margin(pair.estimate) <= wanted for pair in evaluation.pairs)

    def _samples_could_decide(self, evaluation: Evaluation, gate: Gate) -> bool:
        if gate.is_stuck:
            return False
        if gate.option == "max_kl":
            return True
        estimate = _deciding_estimate(evaluation, gate)
        # More samples also move the estimate, and they may move it away from the limit.
        most_room = abs(estimate.mean + gate.limit) + _STANDARD_ERRORS * _sampling_error(estimate)
        return self._least_margin(estimate) <= most_room

    def _least_margin(self, estimate: Estimate) -> float:
        """What is left of the margin after endless samples of the same prompts."""
        if estimate.is_exact or estimate.prompts * estimate.samples == 1:  # one value tells nothing of the spread
            return 0
        endless = estimate.resized(estimate.prompts, _ENDLESS)
        return float(endless.margin(self._rounds[-1].alpha, self._options.fixed_prompts))


def _undecided(evaluation: Evaluation) -> list[Gate]:
    return [gate for gate in evaluation.gates if gate.outcome == "undecided"]


def _pair_of(evaluation: Evaluation, gate: Gate) -> Pair:
    return next(pair for pair in evaluation.baseline_pairs if pair.b == gate.arm)


def _deciding_estimate(evaluation: Evaluation, gate: Gate) -> Estimate:
    """Of a gate on the score: the estimate that would pass it, or else the one that would find the arm worse."""
    evidence = _pair_of(evaluation, gate).evidence
    assert evidence
    return evidence.at_best if evidence.at_best.mean < -gate.limit else evidence.at_worst


def _margin_at(estimate: Estimate, round: Round, is_fixed: bool) -> float:
    """Half the width of the interval after a round. It is infinite where there is no interval."""
    if estimate.is_exact:
        return 0
    resized = estimate.resized(len(round.selection.prompts), round.selection.samples)
    margin = float(resized.margin(round.alpha, is_fixed))
    return margin if margin > 0 else math.inf


def _sampling_error(estimate: Estimate) -> float:
    if estimate.has_copies or math.isnan(estimate.within):
        return 0
    return math.sqrt(estimate.within / (estimate.prompts * estimate.samples))
