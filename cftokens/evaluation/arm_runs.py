"""The run of each arm of a study: which file it has, which coupling, and whether its stored rows are fresh."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from pathlib import Path

from cftokens.base.errors import InputError, Note, warn
from cftokens.base.outputs import refuse_replacing
from cftokens.datasets.prompts import Source
from cftokens.engine.session import Session
from cftokens.episodes.folder import WorkingFolder
from cftokens.evaluation.arms import ArmPlan, file_names
from cftokens.evaluation.attempts import Attempt
from cftokens.evaluation.plan import StudyPlan
from cftokens.options.names import SERVER, VLLM
from cftokens.options.option_set import OptionSet
from cftokens.options.settings import SERVER_NOISE
from cftokens.records.stored import coupling_of_runs
from cftokens.records.upgrade import run_of_object
from cftokens.runs.opening import PromptRun, Reader, tell_of_unused
from cftokens.runs.plan import StaleRow
from cftokens.runs.program_plan import plan_for
from cftokens.runs.prompt_plan import PromptPlan
from cftokens.runs.provenance import Difference
from cftokens.runs.run import CannotResume, Run
from cftokens.sampling.coupling import coupling_named

#: The coupling that measures best, in docs/causal-model.md.
COUPLING = "clock"


@dataclass(frozen=True)
class ArmRun:
    label: str
    run: PromptRun
    attempt: Attempt
    #: If the arm has changed since its rows were made: how, and the inode of the file that holds them.
    change: tuple[Difference, int] | None = None

    def set_aside_old_rows(self) -> None:
        """Call it once all arms have passed their checks, so that a mistyped command moves nothing."""
        if self.change:
            difference, inode = self.change
            place = self.run.file.set_aside(inode)
            if place:
                warn(
                    f"The arm {self.label} is made again: {difference.message}. Its old rows are now in {place}.", Note
                )
        self.run.prune()
        if self.run.plan.is_on_server and not self.run.plan.provenance.info:
            self.attempt.begin()
        elif not self.attempt.can_resume:
            self.attempt.end()


def arm_runs(session: Session, prompts: Source, study: StudyPlan) -> list[ArmRun]:
    """Every stored row of these runs is one that its arm would make now. Nothing is written."""
    arms, paths = study.arms, _paths(study.arms, study.folder)
    named = [prompts] if isinstance(prompts, str | os.PathLike) else []
    refuse_replacing([*study.outputs, *paths], [*named, *(arm.keywords for arm in arms)])
    reader = Reader(prompts)
    folder = WorkingFolder(study.outputs, [*named, *(session.pool.place(arm.model, arm.options.load) for arm in arms)])
    session.pool.forget_commits()

    opened: list[ArmRun] = []
    for arm, path in zip(arms, paths, strict=True):
        options = _with_coupling(session, arm, arms, path)
        items = reader.read(options.file)
        new_plan = partial(plan_for, session, arm.model, items, study.samples, options, folder, path)
        opened.append(_opened(arm.label, new_plan, path, study, Attempt(path, paths)))
        if [item.id for item in opened[-1].run.plan.items] != [item.id for item in opened[0].run.plan.items]:
            raise InputError(f"The arm {arm.label!r} reads other prompts than the first. Give them the same columns.")

    plans = [arm.run.plan for arm in opened]
    for plan, other in permutations(plans, 2):
        plan.date = plan.date or other.date
        if plan.shares_model(other):
            plan.provenance.follow(other.provenance)
    if len({coupling_named(plan.settings.coupling) for plan in plans}) > 1:
        warn("The arms have different couplings, so they do not share their noise.")
    plans[0].is_baseline = True
    tell_of_unused(opened[0].run)
    return opened


def _opened(label: str, new_plan: Callable[[], PromptPlan], path: Path, study: StudyPlan, attempt: Attempt) -> ArmRun:
    """An arm that has changed starts anew. A changed prompt is no change of the arm, and needs --prune."""
    inode = path.stat().st_ino if path.exists() else 0
    try:
        return ArmRun(label, _checked(Run(new_plan(), path, study.prune), study, attempt), attempt)
    except CannotResume as refusal:
        if isinstance(refusal.difference, StaleRow):
            raise
        difference = Difference(refusal.difference.message)  # its traceback would keep the old model in memory
    return ArmRun(label, _checked(Run(new_plan(), path, is_new=True), study, attempt), attempt, (difference, inode))


def _checked(run: PromptRun, study: StudyPlan, attempt: Attempt) -> PromptRun:
    if study.gates.has_gates:
        with run.checking():
            run.plan.check_for_gate()
            if run.plan.is_on_server and run.plan.provenance.info and not attempt.can_resume:
                raise Difference("what is behind a URL may have changed, so a gate does not rest on earlier rows")
    run.confirm_model()
    return run


def is_greedy(plan: PromptPlan) -> bool:
    """Whether every sample of a prompt is the same text."""
    return plan.settings.temperature == 0 or plan.settings.top_k == 1


def are_twins(a: PromptPlan, b: PromptPlan) -> bool:
    """Whether two arms have the same model, prompts and settings, apart from the seed. Then their means are equal."""
    return a.shares_model(b) and a.asks_like(b)


def _paths(arms: Sequence[ArmPlan], folder: Path) -> list[Path]:
    names = file_names(arm.label + arm.tag for arm in arms)
    paths = [folder / "runs" / f"{name}.jsonl" for name in names]
    return [
        path if isinstance(arm.model, str) else run_of_object(path, number, paths)
        for number, (arm, path) in enumerate(zip(arms, paths, strict=True), 1)
    ]


def _with_coupling(session: Session, arm: ArmPlan, arms: Sequence[ArmPlan], path: Path) -> OptionSet:
    """The arm's options. Unless they name a coupling, it gets the one that the folder's runs have."""
    if "coupling" in arm.options.sampling or arm.options.sampling.get("accept") == "rejection":
        return arm.options
    stored = coupling_of_runs([path, *sorted(path.parent.glob("*.jsonl"))])
    if stored == SERVER_NOISE or (stored and session.pool.backend(arm.model, arm.options.load) == SERVER):
        stored = "step"
    of_first = arms[0].options.sampling.get("coupling")
    return arm.options.with_usual(coupling=stored or of_first or _usual_coupling(session, arms))


def _usual_coupling(session: Session, arms: Sequence[ArmPlan]) -> str:
    backends = {session.pool.backend(arm.model, arm.options.load) for arm in arms}
    if SERVER in backends:
        return "step"
    if VLLM not in backends:
        return COUPLING
    warn(f"vLLM has no {COUPLING} coupling, so every arm uses step.", Note)
    return "step"
