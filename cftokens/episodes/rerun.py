"""From a recorded episode and a change to the script of its counterfactual."""

from dataclasses import replace
from typing import Any

from cftokens.base.errors import InputError, warn
from cftokens.engine.change import Change
from cftokens.engine.edits import Edit
from cftokens.engine.noise_source import origin_for
from cftokens.engine.session import Session
from cftokens.episodes.change import check_change, overrides_after, setup_after
from cftokens.episodes.folder import WorkingFolder
from cftokens.episodes.overrides import overridden
from cftokens.episodes.program import Program, describe
from cftokens.episodes.script import CallPlan, ForcedEdit, Script
from cftokens.options.option_set import OptionSet
from cftokens.options.program import ProgramOptions
from cftokens.records.changes import arrow
from cftokens.records.episode import Episode
from cftokens.records.episode_changes import episode_changes


class Rerun:
    """Making one checks the change against the episode, and loads no model."""

    def __init__(self, session: Session, episode: Episode, change: Change) -> None:
        self._session = session
        self._episode = episode
        self._change = change
        check_change(session, change, episode.model, episode.overrides)
        folder = WorkingFolder(inputs=[episode.model.name, session.pool.place(change.model, change.options.load)])
        self._repeat = Script.repeating(episode, _program_for(episode, change.options, folder))
        #: The numbers of the calls that the change applies to.
        self._numbers = change.options.calls.calls_among(len(episode.calls))
        #: The number of the call whose reply is edited, and the edit.
        self._edited_call = self._find_edited_call()
        self._edit = (
            None if self._edited_call is None else Edit.of(episode.calls[self._edited_call], change.options.edit)
        )
        self._check_input_edit()

    def script(self) -> Script:
        """This loads the new model, if there is one."""
        episode, change, repeat = self._episode, self._change, self._repeat
        self._session.pool.register(change.model, change.options.load)
        plans = list(repeat.plans.values())
        # The edits come first: their noise may need the recorded model, which can then leave before the new one comes.
        for number, plan in enumerate(plans):
            if number in self._numbers:
                plan = self._with_changed_overrides(plan)
            plans[number] = self._with_edit(number, plan)

        usual = replace(repeat.usual, overrides=overrides_after(change, episode.overrides))
        if change.may_change_model:
            target = self._session.pool.again(episode.model, change.model, change.options.load, keep_dtype=False)
            self._session.arm(target, setup_after(change, episode.overrides))  # a bad draft is refused now
            usual = replace(usual, model=target)
            for number in self._numbers:
                plan = plans[number]
                # A model that is given may have hooks, which its `info` does not show. So it always writes.
                is_same = target.info == plan.model_info and not target.info.has_other_content(plan.model_info)
                stands = change.model is None and is_same
                plans[number] = replace(plan, model=target, reply=plan.reply if stands else None)

        prompt = change.prompt if isinstance(change.prompt, str) else episode.prompt
        script = replace(
            repeat,
            prompt=prompt,
            usual=usual if change.options.calls.only_call is None else repeat.usual,
            plans=dict(zip(repeat.plans, plans, strict=True)),
            is_repeat=prompt == episode.prompt and not change.changes_program,
        )
        return replace(script, changes=self._changes(script))

    def warn_of_unused_edit(self, again: Episode) -> None:
        """Another change may have led the program elsewhere, before it came to the edited call."""
        if self._edited_call is None:
            return
        key = self._episode.requests[self._edited_call].key
        if all(request.key != key for request in again.requests):
            warn(f"--replace had no effect: it edits call {self._edited_call}, which the program did not make again.")

    def _with_changed_overrides(self, plan: CallPlan) -> CallPlan:
        """The recorded reply stands if the model would get the very same question, under the same noise."""
        assert plan.question
        overrides = overrides_after(self._change, plan.overrides)
        is_same = overridden(plan.question, overrides) == overridden(plan.question, plan.overrides)
        stands = is_same and overrides.seed == plan.overrides.seed
        return replace(plan, overrides=overrides, reply=plan.reply if stands else None)

    def _with_edit(self, number: int, plan: CallPlan) -> CallPlan:
        """A reply that an earlier counterfactual edited keeps its edit."""
        recorded = self._episode.calls[number]
        if self._edit and number == self._edited_call:
            edit = self._edit
            plan = replace(plan, reply=None)
        elif recorded.forced or recorded.start:
            edit = Edit.of(recorded)
        else:
            return plan
        then, now = self._episode.requests[number].overrides, plan.overrides
        has_same_noise = now.seed == then.seed and now.settings.get("coupling") == then.settings.get("coupling")
        origin = origin_for(recorded, edit.start) if has_same_noise else None
        noise = self._session.noise.inherited(origin, edit.start, self._change.options.load) if origin else None
        return replace(plan, edit=ForcedEdit(edit, origin, noise))

    def _find_edited_call(self) -> int | None:
        options = self._change.options.edit
        if options.replace is None:
            return None
        for number in self._numbers:
            if options.pattern.search(self._episode.calls[number].text):
                return number
        raise InputError(
            f"--replace: {options.replace[0]!r} is in no reply {self._place()}."
            " To change a tool's result or another message, use --replace-input."
        )

    def _check_input_edit(self) -> None:
        """The edit reaches the program's messages, and not a system prompt that the user put in place of its own."""
        if self._change.options.calls.replace_input is None:
            return
        old, _ = self._change.options.calls.replace_input
        remedy = "Copy it from the episode's transcript."
        for number in self._numbers:
            request = self._episode.requests[number]
            system = overrides_after(self._change, request.overrides).system
            before = replace(request.overrides, system=None if system is None else "")
            if any(old in (message.content or "") for message in before.applied_to(request.question.prompt).messages):
                return
            if old in (system or ""):
                remedy = "It is in the system prompt that replaced the program's own. Change that with --to-system."
        raise InputError(
            f"--replace-input: {old!r} is in no message {self._place()}. {remedy}", in_python={"to_system": "system"}
        )

    def _place(self) -> str:
        where = self._change.options.calls
        if where.only_call is not None:
            return f"of call {where.only_call}"
        return f"from call {where.from_call} on" if where.from_call else "of the episode"

    def _changes(self, script: Script) -> tuple[str, ...]:
        """In words. Each call is looked at, since an earlier counterfactual may have changed only some."""
        episode, where = self._episode, self._change.options.calls
        before, after = list(self._repeat.plans.values()), list(script.plans.values())
        pairs = [(self._repeat.usual, script.usual), *((before[number], after[number]) for number in self._numbers)]
        changes = []
        for pair in pairs:
            then, now = (replace(episode, model=plan.model_info, overrides=plan.overrides) for plan in pair)
            changes += [words for words in episode_changes(then, now) if words not in changes]
        if changes and where.only_call is not None:
            changes[-1] += f", in call {where.only_call} only"
        elif changes and where.from_call:
            changes[-1] += f", from call {where.from_call} on"
        changes += episode_changes(episode, replace(episode, program=script.program.info, prompt=script.prompt))
        if self._edit and self._edit.words:
            changes.append(f"the reply of call {self._edited_call}: {arrow(*self._edit.words)}")
        return tuple(changes)


def _program_for(episode: Episode, options: OptionSet, folder: WorkingFolder) -> Program:
    """The program that the caller names, within the episode's limits unless others are given."""
    if not episode.calls:
        raise InputError("The episode has no call, so there is nothing to change. Record one that has.")
    if episode.finish_reason == "interrupted":
        raise InputError("The episode was interrupted, so it has no outcome. Record it again.")
    if options.program.program is None:
        raise InputError(
            "This needs the program to run again, and a command is never taken from a file."
            ' Give it, as in --program "python agent.py".'
        )
    limits: dict[str, Any] = {"max_calls": episode.program.max_calls, "program_timeout": episode.program.timeout}
    return describe(ProgramOptions(**limits | options.given(options.program)), folder, options.load)
