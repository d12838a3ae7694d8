"""What a study would do, and how long that would take. Nothing is stored, and no scorer or judge is called."""

import time
from functools import partial

import torch

from cftokens.core.dry_run import DryRun
from cftokens.core.options import check_count
from cftokens.datasets.prompts import Source
from cftokens.engine.session import Session
from cftokens.evaluation.arm_runs import arm_runs
from cftokens.evaluation.breakdown import Breakdown
from cftokens.evaluation.study import StudyPlan
from cftokens.evaluation.text_logprobs import TextToScore, score_texts
from cftokens.runs.preview import TriedArm, preview, try_arm
from cftokens.runs.readings import inspect_runs
from cftokens.runs.shards import Shard
from cftokens.scoring.grader import Grader

_TEXTS_TIMED = 16


def preview_study(session: Session, prompts: Source, plan: StudyPlan, grader: Grader, breakdown: Breakdown) -> DryRun:
    check_count(plan.batch_size, "batch_size")
    runs = inspect_runs(prompts, partial(arm_runs, session, plan.arms, plan.samples, plan.folder), plan.prune)
    grader.check(runs[0].plan.items)
    breakdown.check(runs[0].plan.items, plan.samples)
    for run in runs:
        run.plan.check_prompts()
    arms = []
    pass_seconds = []
    for arm, run in zip(plan.arms, runs, strict=True):
        arms.append(try_arm(arm.label, run, Shard.of(None), plan.batch_size, plan.progress))
        pass_seconds.append(_seconds_to_score_a_text(arms[-1]) if plan.cross_scores else 0)
    return preview(arms, _cross_scoring_seconds(arms, pass_seconds))


@torch.inference_mode()
def _seconds_to_score_a_text(arm: TriedArm) -> float:
    """Its own trial rows stand in for the other arm's texts, while its model is still loaded."""
    traces = list(arm.trial.traces.values())
    if not traces or arm.run.plan.settings.decoder == "power":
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
