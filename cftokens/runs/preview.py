"""Puts together what a dry run shows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cftokens.base.errors import InputError, Note, warn
from cftokens.records.trace import CUT_OFF
from cftokens.runs.dry_run import ArmPreview, DryRun
from cftokens.runs.opening import PromptRun
from cftokens.runs.program_plan import ProgramPlan
from cftokens.runs.shards import Shard
from cftokens.runs.trial import Trial, try_rows


@dataclass(frozen=True)
class TriedArm:
    name: str
    run: PromptRun
    #: How many rows it has still to make.
    missing: int
    trial: Trial


def try_arm(name: str, run: PromptRun, shard: Shard, batch_size: int, progress: bool) -> TriedArm:
    if isinstance(run.plan, ProgramPlan):
        raise InputError(
            "--dry-run tries a few rows, and a program's tools would really act. Try it with --limit 1 --samples 1."
        )
    missing = run.missing_when_last_read(shard=shard)
    if missing and progress:
        warn(f"Timing a few rows of {name}.", Note)
    return TriedArm(name, run, len(missing), try_rows(run, missing, batch_size))


def preview(arms: Sequence[TriedArm], more_seconds: float = 0) -> DryRun:
    """`more_seconds` is the forecast for the work that follows the rows."""
    plans = [arm.run.plan for arm in arms]
    first = plans[0].items[0]
    return DryRun(
        prompts=len(plans[0].items),
        id=first.id,
        later=first.later,
        answer=first.answer_text or None,
        notes=tuple(dict.fromkeys(note for plan in plans for note in plan.notes)),
        unused_columns=tuple(dict.fromkeys(column.name for plan in plans for column in plan.unused_columns)),
        total=sum(plan.size for plan in plans),
        missing=sum(arm.missing for arm in arms),
        seconds=round(sum(arm.trial.seconds for arm in arms) + more_seconds, 3),
        assumes_limit=any(len(arm.trial.traces) < arm.trial.rows for arm in arms),
        arms=tuple(map(_arm_preview, arms)),
    )


def _arm_preview(arm: TriedArm) -> ArmPreview:
    trial = arm.trial
    cut_off = sum(trace.finish_reason in CUT_OFF for trace in trial.traces.values())
    shown = ArmPreview(arm.name, arm.run.plan.first_prompt(), arm.missing, round(trial.seconds, 3), trial.rows, cut_off)
    if not (arm.run.plan.is_on_server and trial.traces):
        return shown
    calls = [call for trace in trial.traces.values() for call in trace.calls]
    scale = arm.missing / len(trial.traces)
    read, written = (round(scale * sum(counts)) for counts in zip(*(call.token_counts for call in calls), strict=True))
    # With our noise, each token is a request.
    requests = round(scale * len(calls)) if calls[0].model.hides_tokens else written
    return replace(shown, requests=requests, prompt_tokens=read or None, tokens=written or None)
