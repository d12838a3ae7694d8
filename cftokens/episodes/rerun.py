"""From a recorded episode and a change to the script of its counterfactual."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cftokens.backends.pool import ModelLike
from cftokens.backends.protocol import Model
from cftokens.core.changes import arrow
from cftokens.core.edit_options import EditOptions
from cftokens.core.episode import Episode, Overrides, ProgramInfo
from cftokens.core.episode_changes import episode_changes
from cftokens.core.errors import InputError
from cftokens.core.names import LoadOptions
from cftokens.core.program_options import CallOptions, ProgramOptions
from cftokens.core.prompt import ChatOptions
from cftokens.core.settings import Settings
from cftokens.core.trace import ModelInfo
from cftokens.engine.edits import Edit
from cftokens.engine.noise_source import origin_for
from cftokens.engine.session import Session, Setup
from cftokens.episodes.overrides import overridden, overrides_of, settings_of
from cftokens.episodes.program import describe
from cftokens.episodes.script import CallPlan, ForcedEdit, Script


def program_for(episode: Episode, options: Mapping[str, Any]) -> ProgramInfo:
    """The program that the caller names, within the episode's limits unless others are given."""
    if not episode.calls:
        raise InputError("The episode has no call, so there is nothing to change. Record one that has.")
    if episode.finish_reason == "interrupted":
        raise InputError("The episode was interrupted, so it has no outcome. Record it again.")
    if options.get("program") is None:
        raise InputError(
            "This needs the program to run again, and a command is never taken from a file."
            ' Give it, as in --program "python agent.py".'
        )
    limits: dict[str, Any] = {"max_calls": episode.program.max_calls, "program_timeout": episode.program.timeout}
    return describe(ProgramOptions(**limits | ProgramOptions.among(options)))


class Rerun:
    """Making one checks the change, and loads no model."""

    def __init__(self, session: Session, episode: Episode, model: ModelLike, options: Mapping[str, Any]) -> None:
        self.load = LoadOptions.of(options, Settings, ChatOptions, EditOptions, ProgramOptions, CallOptions)
        self._session = session
        self._episode = episode
        self._model = model
        self._options = options
        self._where = CallOptions(**CallOptions.among(options))
        self._repeat = Script.repeating(episode, program_for(episode, options))
        self._numbers = self._where.calls_among(len(episode.calls))
        self._changes_model = model is not None or self.load != self.load.without_variant()
        self._edit = self._find_edit(EditOptions(**EditOptions.among(options)))
        self._check_input_edit()
        self._overrides = self._changed_overrides(episode.overrides)
        self._setup = Setup(settings_of(self._overrides), self.load)
        session.check(episode.model if model is None else model, self._setup)

    def script(self, prompt: str | None) -> Script:
        """This loads the new model, if there is one."""
        episode, repeat, pool = self._episode, self._repeat, self._session.pool
        pool.register(self._model, self.load)
        plans = list(repeat.plans.values())
        # The edits come first: their noise may need the recorded model, which can then leave before the new one comes.
        for number, plan in enumerate(plans):
            if number in self._numbers:
                plan = self._with_changed_overrides(plan)
            plans[number] = self._with_edit(number, plan)

        usual = replace(repeat.usual, overrides=self._overrides)
        if self._changes_model:
            target = pool.again(episode.model, self._model, self.load, keep_dtype=False)
            self._session.arm(target, self._setup)  # a bad draft is refused before the program starts
            usual = replace(usual, model=target)
            for number in self._numbers:
                plans[number] = replace(plans[number], model=target, reply=None)

        prompt = episode.prompt if prompt is None else prompt
        return replace(
            repeat,
            prompt=prompt,
            usual=usual if self._where.only_call is None else repeat.usual,
            plans=dict(zip(repeat.plans, plans, strict=True)),
            changes=self._changes(usual.model, prompt),
        )

    def _changed_overrides(self, base: Overrides) -> Overrides:
        overrides = overrides_of(self._options, base)
        if self._where.replace_input is None:
            return overrides
        old, new = self._where.replace_input
        return replace(overrides, replacements=(*overrides.replacements, (old, new)))

    def _with_changed_overrides(self, plan: CallPlan) -> CallPlan:
        """The recorded reply stands if the model would get the very same question, under the same noise."""
        assert plan.question
        overrides = self._changed_overrides(plan.overrides)
        is_same = overridden(plan.question, overrides) == overridden(plan.question, plan.overrides)
        stands = is_same and overrides.seed == plan.overrides.seed
        return replace(plan, overrides=overrides, reply=plan.reply if stands else None)

    def _with_edit(self, number: int, plan: CallPlan) -> CallPlan:
        """A reply that an earlier counterfactual edited keeps its edit."""
        recorded = self._episode.calls[number]
        if self._edit and self._edit.factual is recorded:
            edit = self._edit
            plan = replace(plan, reply=None)
        elif recorded.forced or recorded.start:
            edit = Edit.of(recorded)
        else:
            return plan
        then = self._episode.requests[number].overrides
        has_same_noise = plan.overrides.seed == then.seed
        has_same_noise = has_same_noise and plan.overrides.settings.get("coupling") == then.settings.get("coupling")
        origin = origin_for(recorded, edit.start) if has_same_noise else None
        noise = self._session.noise.inherited(origin, edit.start, self.load) if origin else None
        return replace(plan, edit=ForcedEdit(edit, origin, noise))

    def _find_edit(self, options: EditOptions) -> Edit | None:
        if options.replace_token is not None or options.replace_at is not None:
            raise InputError(
                "--replace-token and `replace_at` name a place in one text. For an episode, use --replace."
            )
        if options.replace is None:
            if options.hold_until is not None:
                raise InputError("For an episode, --hold-until goes with --replace. Give that too.")
            return None
        for number in self._numbers:
            if options.pattern.search(self._episode.calls[number].text):
                return Edit.of(self._episode.calls[number], options)
        raise InputError(
            f"--replace: {options.replace[0]!r} is in no reply {self._place()}."
            " To change a tool's result or another message, use --replace-input."
        )

    def _check_input_edit(self) -> None:
        if self._where.replace_input is None:
            return
        old = self._where.replace_input[0]
        for number in self._numbers:
            request = self._episode.requests[number]
            shown = overridden(request.question, replace(request.overrides, system=None))
            if any(old in (message.content or "") for message in shown.prompt.messages):
                return
        raise InputError(
            f"--replace-input: {old!r} is in no message {self._place()}. Copy it from the episode's transcript."
        )

    def _place(self) -> str:
        if self._where.only_call is not None:
            return f"of call {self._where.only_call}"
        return f"from call {self._where.from_call} on" if self._where.from_call else "of the episode"

    def _changes(self, model: Model | ModelInfo, prompt: str) -> tuple[str, ...]:
        info = model if isinstance(model, ModelInfo) else model.info
        changed = replace(self._episode, model=info, overrides=self._overrides)
        changes = list(episode_changes(self._episode, changed))
        if changes and self._where.only_call is not None:
            changes[-1] += f", in call {self._where.only_call} only"
        elif changes and self._where.from_call:
            changes[-1] += f", from call {self._where.from_call} on"
        changes += episode_changes(self._episode, replace(self._episode, program=self._repeat.program, prompt=prompt))
        if self._edit and self._edit.words:
            number = next(number for number in self._numbers if self._episode.calls[number] is self._edit.factual)
            changes.append(f"the reply of call {number}: {arrow(*self._edit.words)}")
        return tuple(changes)
