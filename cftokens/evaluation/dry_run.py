"""What a study would do, and how long that would take. Nothing is stored, and no scorer or judge is called."""

import math
import time
from dataclasses import replace

import numpy as np
import torch

from cftokens.base.option import check_count
from cftokens.datasets.prompts import Source
from cftokens.engine.session import Session
from cftokens.evaluation.arm_runs import arm_runs
from cftokens.evaluation.breakdown import Breakdown
from cftokens.evaluation.clusters import Clusters
from cftokens.evaluation.groups import clusters_of
from cftokens.evaluation.intervals import Estimate
from cftokens.evaluation.plan import StudyPlan
from cftokens.evaluation.text_logprobs import TextToScore, score_texts
from cftokens.runs.dry_run import DryRun, Limits
from cftokens.runs.preview import TriedArm, preview, try_arm
from cftokens.runs.shards import Shard
from cftokens.scoring.grader import Grader

_TEXTS_TIMED = 16
_SHARE_CHANGED = 0.1
_FOUR_IN_FIVE = 0.84  # standard errors


def preview_study(session: Session, prompts: Source, plan: StudyPlan, grader: Grader, breakdown: Breakdown) -> DryRun:
    check_count(plan.batch_size, "batch_size")
    runs = [arm.run for arm in arm_runs(session, prompts, plan)]
    clusters = clusters_of(runs[0].plan.items, plan.gates.cluster)
    grader.check(runs[0].plan.items)
    breakdown.check(runs[0].plan.items, plan.samples)
    for run in runs:
        run.plan.check_prompts()
    arms = []
    pass_seconds = []
    for arm, run in zip(plan.arms, runs, strict=True):
        arms.append(try_arm(arm.label, run, Shard.of(None), plan.batch_size, plan.progress))
        pass_seconds.append(_seconds_to_score_a_text(arms[-1]) if plan.cross_scores else 0)
    return replace(preview(arms, _cross_scoring_seconds(arms, pass_seconds)), limits=limits_for(plan, clusters))


def limits_for(plan: StudyPlan, clusters: Clusters) -> Limits:
    """Which --max-drop a study of this size can decide, at one look."""
    low, high = plan.gates.score_range or (0, 1)
    is_fixed = plan.gates.fixed_prompts
    unchanged = Estimate.of(np.zeros((len(clusters.labels), 1)), high - low, clusters=clusters)
    unchanged = replace(unchanged, samples=plan.samples, between=0, within=0)
    variance = _SHARE_CHANGED * (high - low) ** 2
    size = unchanged.prompts / clusters.effective_count  # the prompts of a cluster change together
    changed = replace(unchanged, between=variance * size, within=variance)
    error = math.sqrt(variance / (changed.prompts * changed.samples if is_fixed else clusters.effective_count))
    margins = unchanged.margin(fixed=is_fixed), changed.margin(fixed=is_fixed) + _FOUR_IN_FIVE * error
    smallest, usual = (float(np.fmin(margin, high - low)) for margin in margins)
    return Limits(clusters.count, smallest, usual)


@torch.inference_mode()
def _seconds_to_score_a_text(arm: TriedArm) -> float:
    """Its own trial rows stand in for the other arm's texts, while its model is still loaded."""
    traces = list(arm.trial.traces.values())
    if not traces or arm.run.plan.settings.decoder == "power" or traces[0].model.hides_tokens:
        return 0
    some = traces[:: max(len(traces) // _TEXTS_TIMED, 1)]
    texts = [TextToScore("", one.prompt, one.prompt_token_ids, one, False, {one.seed: []}) for one in some]
    with arm.run.checking():
        scorer = arm.run.plan.arm()
    started = time.perf_counter()
    score_texts(scorer, texts)
    return (time.perf_counter() - started) / len(texts)


def _cross_scoring_seconds(arms: list[TriedArm], pass_seconds: list[float]) -> float:
    """Each other arm scores the first arm's texts. The first arm scores those of theirs that differ from its own."""
    first, *others = arms
    first_texts = {position: trace.text for position, trace in first.trial.traces.items()}
    seconds = 0.0
    for other, own_seconds in zip(others, pass_seconds[1:], strict=True):
        vocabularies = {trace.model.vocabulary for arm in (first, other) for trace in arm.trial.traces.values()}
        if not own_seconds or len(vocabularies) > 1:
            continue
        traces = other.trial.traces
        differing = sum(first_texts.get(position) != trace.text for position, trace in traces.items()) / len(traces)
        seconds += max(first.missing, other.missing) * own_seconds
        seconds += differing * other.missing * (pass_seconds[0] or own_seconds)
    return seconds
