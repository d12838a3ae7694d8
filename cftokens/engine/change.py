"""What a counterfactual does differently. Three drivers apply it to a record.

`engine/counterfactuals.py` does so for a single call, `api/chat.py` for turns, and `episodes/rerun.py` for a program.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from cftokens.backends.pool import ModelLike
from cftokens.options.chat import ChatOptions
from cftokens.options.edits import EditOptions
from cftokens.options.option_set import OptionSet
from cftokens.options.program import CallOptions, ProgramOptions, refuse_without_episodes
from cftokens.options.settings import Settings
from cftokens.text.prompt import PromptLike

_DECLARED = Settings.declared() | ChatOptions.declared()
_VARYING = ("prompt", "seed", "steer", *(name for name, one in _DECLARED.items() if one.varies))


@dataclass(frozen=True)
class Change:
    """Whatever is None, or not among the options, stays as the factual has it."""

    model: ModelLike
    prompt: PromptLike | None
    options: OptionSet
    #: Whether the program among the options is another than the factual's.
    changes_program: bool = False

    @classmethod
    def parse(cls, model: ModelLike, keywords: Mapping[str, Any]) -> Self:
        """`keywords` are those of `counterfactual`, with its `prompt` and `to_program`."""
        rest = dict(keywords)
        for name in _VARYING:  # the factual exists, so an option and its `to_` form mean the same
            if (value := rest.pop(f"to_{name}", None)) is not None:
                rest[name] = value
        prompt, other_program = rest.pop("prompt", None), rest.pop("to_program", None)
        if other_program is not None:
            rest["program"] = other_program
        options = OptionSet.parse(rest, Settings, ChatOptions, EditOptions, ProgramOptions, CallOptions)
        return cls(model, prompt, options, other_program is not None)

    @property
    def may_change_model(self) -> bool:
        """An option of loading, too, can make the factual's model another."""
        load = self.options.load
        if self.model is not None or load != load.without_variant():
            return True
        return load.int8_threshold is not None or bool(load.backend_options)

    def refuse_program(self) -> None:
        """For a factual that is no episode."""
        refuse_without_episodes(["to_program"] if self.changes_program else self.options.names)
