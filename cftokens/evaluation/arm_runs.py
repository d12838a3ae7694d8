"""The run of each arm of a study: which file it has, and which coupling."""

from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from typing import Any

from cftokens.core.errors import InputError, Note, warn
from cftokens.core.names import VLLM, LoadOptions
from cftokens.core.stored import coupling_of_runs
from cftokens.engine.session import Session
from cftokens.evaluation.arms import ArmPlan, file_names
from cftokens.runs.program_plan import plan_for
from cftokens.runs.prompt_plan import PromptPlan
from cftokens.runs.readings import PromptRun, Reader
from cftokens.runs.run import Run

#: The coupling that measures best, in docs/couplings.md.
COUPLING = "clock"


def arm_runs(
    session: Session, arms: Sequence[ArmPlan], samples: int, folder: Path, reader: Reader, prunes: bool
) -> list[PromptRun]:
    runs: list[PromptRun] = []
    for arm, path in zip(arms, _paths(arms, folder), strict=True):
        options = _with_coupling(session, arm, arms, path)
        plan = plan_for(session, arm.model, reader.read(options), samples, options)
        if runs and [item.id for item in plan.items] != [item.id for item in runs[0].plan.items]:
            raise InputError(f"The arm {arm.label!r} reads other prompts than the first. Give them the same columns.")
        if runs and not path.exists():
            plan.date = runs[0].plan.date
        runs.append(Run(plan, path, prunes))
    for run, other in permutations(runs, 2):
        if run.plan.shares_model(other.plan):
            run.plan.provenance.follow(other.plan.provenance)
    if len({run.plan.settings.coupling for run in runs}) > 1:
        warn("The arms have different couplings, so they do not share their noise.")
    runs[0].plan.is_baseline = True
    return runs


def is_greedy(plan: PromptPlan) -> bool:
    """Whether every sample of a prompt is the same text."""
    return plan.settings.temperature == 0 or plan.settings.top_k == 1


def are_twins(a: PromptPlan, b: PromptPlan) -> bool:
    """Whether two arms have the same model, prompts and settings, apart from the seed. Then their means are equal."""
    return a.shares_model(b) and a.asks_like(b)


def _paths(arms: Sequence[ArmPlan], folder: Path) -> list[Path]:
    names = file_names(arm.label + arm.tag for arm in arms)
    paths = []
    for number, (arm, name) in enumerate(zip(arms, names, strict=True), 1):
        path = folder / "runs" / f"{name}.jsonl"
        numbered = folder / "runs" / f"model-{number}.jsonl"  # as release 1 named the run of a model object
        is_numbered = not isinstance(arm.model, str) and numbered.exists() and numbered.stem not in names
        paths.append(numbered if is_numbered and not path.exists() else path)
    return paths


def _with_coupling(session: Session, arm: ArmPlan, arms: Sequence[ArmPlan], path: Path) -> dict[str, Any]:
    """The arm's options. Unless they name a coupling, it gets the one that the folder's runs have."""
    if arm.options.get("coupling") or arm.options.get("accept") == "rejection":
        return arm.options
    stored = coupling_of_runs([path, *sorted(path.parent.glob("*.jsonl"))])
    return arm.options | {"coupling": stored or arms[0].options.get("coupling") or _usual_coupling(session, arms)}


def _usual_coupling(session: Session, arms: Sequence[ArmPlan]) -> str:
    backends = {session.pool.backend(arm.model, LoadOptions(**LoadOptions.among(arm.options))) for arm in arms}
    if VLLM not in backends:
        return COUPLING
    warn(f"vLLM has no {COUPLING} coupling, so every arm uses step.", Note)
    return "step"
