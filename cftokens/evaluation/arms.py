"""The arms of an evaluation, from its models, its --to- options or its arms file."""

import os
import re
import shlex
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cftokens.base import files
from cftokens.base.errors import InputError
from cftokens.base.keys import key_of
from cftokens.base.option import Option, check_names
from cftokens.base.spelling import flag
from cftokens.options.chat import ChatOptions
from cftokens.options.names import DEFAULT_MODEL, LoadOptions
from cftokens.options.option_set import OptionSet
from cftokens.options.program import ProgramOptions
from cftokens.options.prompt_file import FileOptions
from cftokens.options.settings import Settings, split_options
from cftokens.text import constraints

Models = Sequence[Any] | dict[str, Any]
Arms = Mapping[str, Mapping[str, Any]] | files.PathLike

_KINDS = (FileOptions, ChatOptions, Settings, LoadOptions, ProgramOptions)
_DECLARED = {name: declared for kind in _KINDS for name, declared in kind.declared().items()}
#: The options that have a --to- form.
VARYING: dict[str, Option] = {name: declared for name, declared in _DECLARED.items() if declared.varies}
_MERGED = ("chat_options", "backend_options")
_SHARED = (
    "id_column",
    "answer_column",
    "columns",
    "limit",
    "jobs",
    "max_calls",
    "program_timeout",
    "in_place",
    "upstream",
)


@dataclass(frozen=True)
class ArmPlan:
    label: str
    model: Any
    #: All its keyword options, those of the whole evaluation included.
    keywords: dict[str, Any]
    #: It tells apart the files of arms whose labels look alike.
    tag: str = ""

    @cached_property
    def options(self) -> OptionSet:
        return OptionSet.parse(self.keywords, *_KINDS)


def plan_arms(models: Models | None, arms: Arms | None, options: dict[str, Any]) -> list[ArmPlan]:
    """The first is the baseline."""
    check_names(options, [*_DECLARED, *(f"to_{name}" for name in VARYING)])
    given = {name: value for name, value in options.items() if value is not None}
    changes = {name: given.pop(f"to_{name}") for name in VARYING if f"to_{name}" in given}
    if arms is not None:
        if models or changes:
            raise InputError("--arms gives every arm. Put the models and the --to- options in it.")
        planned = [_described(label, table, given) for label, table in _tables(arms).items()]
    else:
        named = _labelled([models] if _is_one(models) else models or [DEFAULT_MODEL] * bool(changes))
        planned = [ArmPlan(label, model, given) for label, model in named.items()]
        planned = _with_changes(planned, changes) if changes else planned
    if len(planned) < 2:
        raise InputError(
            "An evaluation compares two or more arms. Give them as in --models smol smol:4bit, or add a --to- option."
        )
    if len({"program" in arm.keywords for arm in planned}) > 1:
        raise InputError("One arm has a program and another has none. Give every arm one, with --program.")
    return planned


def file_names(labels: Iterable[str]) -> list[str]:
    # Otherwise keep=0+2 and keep=0-2 would get the same file.
    labels = (label.replace("+", "_") if ":keep=" in label else label for label in labels)
    return _distinct((re.sub(r"[^\w.]+", "-", label).strip("-.")[-120:] or "model" for label in labels), "{}-{}")


def _with_changes(planned: list[ArmPlan], changes: dict[str, Any]) -> list[ArmPlan]:
    if len(planned) > 2:
        raise InputError(f"{flag('to_' + next(iter(changes)))} changes the second of two arms. For more, use --arms.")
    first, last = planned[0], planned[-1]
    settings, _ = split_options(Settings.among(first.keywords), Settings.among(changes), Settings())
    if "program" in changes:  # in any form, it is the same command
        changes = changes | {"program": shlex.join(ProgramOptions(changes["program"]).words)}
    notes = (_note(name, value) for name, value in changes.items())
    options = _changed(first.keywords, changes)
    own = {name: value for name, value in first.keywords.items() if name not in Settings.declared()} | settings
    is_plain = all(re.fullmatch(r"[a-z\d.]{1,40}", str(value)) for value in changes.values())
    tag = "" if is_plain else " " + key_of(changes)[:6]
    return [ArmPlan(first.label, first.model, own), ArmPlan(", ".join([last.label, *notes]), last.model, options, tag)]


def _is_one(models: Any) -> bool:
    is_pair = isinstance(models, tuple) and len(models) == 2 and hasattr(models[1], "eos_token_id")
    return bool(models) and (is_pair or isinstance(models, str) or not isinstance(models, Iterable))


def _changed(options: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """An option for all arms is left out where this arm's decoder or prompt has no use for it."""
    _, settings = split_options(Settings.among(options), Settings.among(changes), Settings())
    replaced = ("template", "prompt_column") if changes.keys() & {"template", "prompt_column"} else ()
    kept = {name: value for name, value in options.items() if name not in (*Settings.declared(), *replaced)}
    merged = {name: {**kept[name], **changes[name]} for name in _MERGED if kept.get(name) and changes.get(name)}
    return kept | dict(changes) | merged | settings


def _note(name: str, value: Any) -> str:
    """What a --to- option adds to the second arm's label."""
    if name in constraints.OPTIONS and constraints.is_empty(value):
        return "no constraint"
    if name == "schema" and isinstance(value, type):
        return f"schema {value.__name__}"
    if name == "schema" and (isinstance(value, Mapping) or str(value).lstrip().startswith("{")):
        return "with a schema"
    return f"{name.replace('_', '-')} {_brief(value)}"


def _brief(value: Any) -> str:
    if isinstance(value, Mapping):
        return " ".join(f"{key}={part}" for key, part in value.items())
    if isinstance(value, list | tuple):
        return f"({len(value)})"
    text = str(value)
    return repr(text if len(text) <= 40 else text[:39] + "…") if isinstance(value, str) else text


def _tables(arms: Arms) -> Mapping[str, Any]:
    if isinstance(arms, Mapping):
        return arms
    if not isinstance(arms, str | os.PathLike):
        raise InputError('`arms` is a TOML file or a dict. Write {"LABEL": {"model": ...}, ...}.')
    try:
        return tomllib.loads(files.read_text(arms))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{arms} is not valid TOML ({error}). Mend it: text goes in quotes.") from None


def _described(label: str, table: Any, options: dict[str, Any]) -> ArmPlan:
    if not isinstance(table, Mapping):
        raise InputError(f'The arm {label!r} is no table. Write [LABEL], and under it model = "NAME" and any options.')
    own = {str(name).lower().replace("-", "_"): value for name, value in table.items()}
    if "model" not in own:
        raise InputError(f'The arm {label!r} has no model. Add model = "NAME", and quote a [LABEL] that has a dot.')
    try:
        check_names(own, ["model", *(name for name in _DECLARED if name not in _SHARED)])
        return ArmPlan(str(label), own.pop("model"), _changed(options, own))
    except InputError as error:
        raise InputError(f"The arm {label!r}: {error.message}") from None


def _labelled(models: Models) -> dict[str, Any]:
    if isinstance(models, dict):
        return {str(label): model for label, model in models.items()}
    labels = (_label(model) or f"model {number}" for number, model in enumerate(models, 1))
    return dict(zip(_distinct(labels, "{} ({})"), models, strict=True))


def _label(model: Any) -> str | None:
    if isinstance(model, tuple) and model:
        return getattr(model[0], "name_or_path", None)
    return model.info.label if hasattr(model, "info") else str(model)


def _distinct(names: Iterable[str], pattern: str) -> list[str]:
    """Names with a number after each repeat. Some file systems ignore case, so this does too."""
    taken: dict[str, str] = {}
    for name in names:
        tries = (name, *(pattern.format(name, number) for number in range(2, len(taken) + 2)))
        free = next(attempt for attempt in tries if attempt.lower() not in taken)
        taken[free.lower()] = free
    return list(taken.values())
