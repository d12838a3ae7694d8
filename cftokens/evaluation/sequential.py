"""A study that is run in growing rounds, and stops as soon as it knows."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from cftokens.base.progress import duration, show_line
from cftokens.evaluation import wording
from cftokens.evaluation.arm_runs import is_greedy
from cftokens.evaluation.clusters import Clusters
from cftokens.evaluation.gates import GateOptions
from cftokens.evaluation.results import Evaluation
from cftokens.evaluation.rounds import Round, planned_rounds
from cftokens.evaluation.selection import Selection
from cftokens.evaluation.stopping import StopRule
from cftokens.runs.opening import PromptRun


class Growing(Protocol):
    """What is needed of a `Study`. A simulated one has no models."""

    runs: list[PromptRun]

    def extend(self, selection: Selection) -> None: ...

    def summarise(self, selection: Selection, alpha: float) -> Evaluation: ...


def rounds_for(runs: Sequence[PromptRun], clusters: Clusters, fewest_samples: int = 1) -> list[Round]:
    """The first arm's seed shuffles the prompts. Greedy arms get no further samples, which would only be copies."""
    baseline = runs[0].plan
    most_samples = fewest_samples if all(is_greedy(run.plan) for run in runs) else baseline.samples
    ids = [item.id for item in baseline.items]
    return planned_rounds(ids, baseline.settings.seed, fewest_samples, most_samples, clusters.labels)


def run_rounds(
    study: Growing, rounds: Sequence[Round], options: GateOptions, progress: bool = False
) -> tuple[Evaluation, Selection]:
    """The result of the round that ended the study, and its rows. After Ctrl-C, that is the last finished round."""
    rule = StopRule(options, rounds)
    results: list[Evaluation] = []
    reason = None
    try:
        for round in rounds:
            rows_before, started = _stored_rows(study), time.monotonic()
            study.extend(round.selection)
            evaluation = options.decided(study.summarise(round.selection, round.alpha), round.has_every_prompt)
            results.append(evaluation)
            reason = rule.reason(evaluation, round)
            if reason:
                break
            if progress:
                show_line(f"Round {len(results)} of at most {len(rounds)}. {_running_figures(evaluation)}")
                made = (_stored_rows(study) - rows_before) / len(evaluation.models)
                if made >= round.rows / 4:  # a resumed round says little about the pace
                    likely_end = rule.likely_end(evaluation, rounds[len(results) :])
                    show_line(_forecast(round, likely_end, rounds[-1], (time.monotonic() - started) / made))
    except KeyboardInterrupt:
        if not results:
            raise
    evaluation, round = results[-1], rounds[len(results) - 1]
    reason = reason or "interrupted"
    return replace(evaluation, stopped=reason, stop_message=rule.message(evaluation, round, reason)), round.selection


def _stored_rows(study: Growing) -> int:
    return sum(run.file.done for run in study.runs)


def _running_figures(evaluation: Evaluation) -> str:
    changes = []
    for pair in evaluation.baseline_pairs:
        if evaluation.ranked_by == "kl":
            changes.append(f"{pair.b} has {'no KL' if pair.kl is None else f'a KL of {pair.kl:.3g}'}")
            continue
        change, interval = wording.change_and_interval(pair.estimate.mean, evaluation.interval_of(pair))
        changes.append(f"{pair.b} minus {pair.a}: {change} ({interval})")
    return f"After {evaluation.prompts * evaluation.samples:,} texts from each arm, {'; '.join(changes)}."


def _forecast(done: Round, likely_end: Round | None, last: Round, seconds_a_row: float) -> str:
    """`seconds_a_row` is the time for one more row of every arm, scoring included."""

    def time_until(round: Round) -> str:
        return duration((round.rows - done.rows) * seconds_a_row)

    whole = f"The whole study, of {last.rows:,}, would end in {time_until(last)}."
    if likely_end is None:
        return f"  So far it is too close to call. {whole}"
    return f"  It may stop at {likely_end.rows:,} texts, in {time_until(likely_end)}. {whole}"
