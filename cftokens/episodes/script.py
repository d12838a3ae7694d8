"""What an episode is to be: which program runs, and how each of its calls is answered."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cftokens.backends.protocol import Model
from cftokens.engine.edits import Edit
from cftokens.episodes.program import Program
from cftokens.records.episode import CallKey, Episode, Overrides
from cftokens.records.question import Question
from cftokens.records.trace import ModelInfo, Trace
from cftokens.sampling.coupling import Coupling


class ForcedEdit(NamedTuple):
    """An edit to a recorded reply, and the noise that follows it, where the seed alone does not give that."""

    edit: Edit
    origin: Trace | None
    noise: Coupling | None


@dataclass(frozen=True)
class CallPlan:
    """How one call is answered."""

    #: One that is known by its `ModelInfo` is loaded only if it has to write.
    model: Model | ModelInfo
    overrides: Overrides
    #: If the call was recorded: what the program asked then, and what it got.
    question: Question | None = None
    recorded: Trace | None = None
    #: If the program asks the same again, it gets this, and no model is needed.
    reply: Trace | None = None
    edit: ForcedEdit | None = None

    @property
    def model_info(self) -> ModelInfo:
        return self.model if isinstance(self.model, ModelInfo) else self.model.info


@dataclass(frozen=True)
class Script:
    program: Program
    prompt: str
    #: The day that a chat template takes for today.
    date: str
    #: For any call that `plans` lacks.
    usual: CallPlan
    plans: Mapping[CallKey, CallPlan] = field(default_factory=dict)
    #: Whether the program and its prompt are those that `plans` were recorded from.
    is_repeat: bool = False
    #: Whether its command and its files are as they were too. Only then is a difference in a request its own luck.
    is_same_program: bool = False
    # These go into the episode as they are.
    changes: tuple[str, ...] = ()
    id: str | int | None = None
    sample: int | None = None

    @classmethod
    def repeating(cls, episode: Episode, program: Program) -> "Script":
        """Every call is answered as it was in the episode."""
        plans = {}
        for request, trace in zip(episode.requests, episode.calls, strict=True):
            plans[request.key] = CallPlan(trace.model, request.overrides, request.question, trace, reply=trace)
        date = episode.calls[0].prompt.date
        usual = CallPlan(episode.model, episode.overrides)
        is_same = program.info.command == episode.program.command and not episode.program.changed_files(program.info)
        return cls(program, episode.prompt, date, usual, plans, is_repeat=True, is_same_program=is_same)

    def plan_for(self, key: CallKey) -> CallPlan:
        return self.plans.get(key, self.usual)
