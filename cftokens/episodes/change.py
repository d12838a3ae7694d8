"""What a counterfactual of an episode is to change. All that can be checked without the episode is checked here."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cftokens.backends.pool import ModelLike
from cftokens.base.errors import InputError
from cftokens.base.option import check_text
from cftokens.engine.session import Session, Setup
from cftokens.episodes.overrides import overrides_of, settings_of
from cftokens.options.chat import ChatOptions
from cftokens.options.edits import EditOptions
from cftokens.options.names import LoadOptions
from cftokens.options.program import CallOptions, ProgramOptions
from cftokens.options.settings import Settings
from cftokens.records.episode import Overrides


class EpisodeChange:
    def __init__(self, model: ModelLike, options: Mapping[str, Any]) -> None:
        """`options` are the keywords of `counterfactual`, with its `prompt` and `to_program`."""
        self._options = dict(options)
        #: None keeps the episode's own. So it is with the prompt.
        self.model = model
        self.prompt: str | None = self._options.pop("prompt", None)
        other_program = self._options.pop("to_program", None)
        self.changes_program = other_program is not None
        if self.changes_program:
            self._options["program"] = other_program
        self.load = LoadOptions.of(self._options, Settings, ChatOptions, EditOptions, ProgramOptions, CallOptions)
        self.edit = EditOptions(**EditOptions.among(self._options))
        self.where = CallOptions(**CallOptions.among(self._options))
        #: The keywords of `ProgramOptions` that were given.
        self.program_options = ProgramOptions.among(self._options)
        if self.prompt is not None:
            check_text(self.prompt, "A program's prompt")
        self._check_edit()
        self._check_place()

    @property
    def may_change_model(self) -> bool:
        """An option of loading, too, can make the episode's model another."""
        load = self.load
        if self.model is not None or load != load.without_variant():
            return True
        return load.int8_threshold is not None or bool(load.backend_options)

    def overrides(self, base: Overrides) -> Overrides:
        """Those of a call that had `base`, after the change."""
        overrides = overrides_of(self._options, base)
        if self.where.replace_input is None:
            return overrides
        old, new = self.where.replace_input
        return replace(overrides, replacements=(*overrides.replacements, (old, new)))

    def setup(self, base: Overrides) -> Setup:
        return Setup(settings_of(self.overrides(base)), self.load)

    def check(self, session: Session, model: ModelLike, overrides: Overrides) -> None:
        """Refuse what cannot be done to an episode of this model and these overrides. No weights are read."""
        session.check(model if self.model is None else self.model, self.setup(overrides))

    def _check_edit(self) -> None:
        edit = self.edit
        if edit.replace_token is not None or edit.replace_at is not None:
            raise InputError(
                "--replace-token and `replace_at` name a place in one text. For an episode, use --replace."
            )
        if edit.replace is None and edit.hold_until is not None:
            raise InputError("For an episode, --hold-until goes with --replace. Give that too.")

    def _check_place(self) -> None:
        """Another prompt or program may make other calls from its start, so a recorded call's number means nothing."""
        if self.where.from_call is None and self.where.only_call is None:
            return
        place = "--from-call" if self.where.only_call is None else "--only-call"
        if self.prompt is not None:
            raise InputError(
                f"The program reads its prompt at the start, so --to-prompt cannot go with {place}."
                " To change what the model sees in later calls, use --replace-input."
            )
        if self.changes_program:
            raise InputError(
                f"Another program runs from its start, so --to-program cannot go with {place}. Drop {place}:"
                " a request that is as it was gets its recorded reply anyway."
            )
