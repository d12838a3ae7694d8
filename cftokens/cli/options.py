"""Options that several commands share, in groups. One that is not given is None, so the library decides."""

import copy
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, cast, get_args

import orjson
import typer
import typer.core

from cftokens.base.errors import InputError, warn
from cftokens.base.option import Option, Options, option
from cftokens.base.outputs import refuse_replacing
from cftokens.base.spelling import flag
from cftokens.datasets.prompt_files import SUFFIXES
from cftokens.evaluation.arms import VARYING
from cftokens.evaluation.compare_options import CompareOptions
from cftokens.evaluation.gates import GateOptions
from cftokens.options.chat import ChatOptions
from cftokens.options.edits import EditOptions
from cftokens.options.names import LoadOptions, is_folder
from cftokens.options.program import CallOptions, ProgramOptions
from cftokens.options.prompt_file import FileOptions
from cftokens.options.settings import Settings
from cftokens.options.urls import is_url
from cftokens.scoring.scorers import BUILT_IN

Given = dict[str, Any]
#: The options that name a file to write. Any other may name an input.
_OUTPUTS = ("output", "html", "markdown", "log")


@dataclass(frozen=True)
class Group:
    """Annotate a command's parameter with one, and it gets the group's given options as a dict."""

    panel: str
    #: Each option's declaration and default.
    options: dict[str, tuple[Option, Any]]

    @classmethod
    def of(cls, panel: str, kind: type[Options], *groups: str) -> "Group":
        declared = kind.declared().items()
        return cls(panel, {name: (one, getattr(kind, name)) for name, one in declared if one.group in (*groups, "")})

    def only(self, *names: str) -> "Group":
        return Group(self.panel, {name: self.options[name] for name in names})

    def after_program(self) -> "Group":
        """Its help says that what a program asks for comes before a default. A program cannot choose its noise."""
        options = dict(self.options)
        for name, (declared, default) in self.options.items():
            if default and name not in ("seed", "coupling"):
                options[name] = declared, f"the program's own, or else {default}"
        return Group(f"{self.panel}, in place of what the program asks for", options)

    def parameters(self) -> Iterator[inspect.Parameter]:
        for name, (declared, default) in self.options.items():
            details: Given = {"help": declared.help, "rich_help_panel": self.panel}
            details["show_default"] = str(default) if default else False
            kind = declared.kind
            if declared.choices and not declared.range:
                details["help"] += f" One of {', '.join(declared.choices)}."
            if declared.choices:
                kind = str
            elif kind is dict:
                kind = list[str]
                details["metavar"] = "KEY=VALUE"
            annotation = cast(Any, Annotated)[kind | None, typer.Option(flag(name), *declared.spellings, **details)]
            yield inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def given(self, values: Given) -> Given:
        """Take the group's values out of `values`. One that may be a word or a number comes as text."""
        given = {}
        for name, (declared, _) in self.options.items():
            value = values.pop(name)
            if value in (None, []):
                continue
            if declared.choices and value.isdecimal():
                value = declared.kind(value)
            elif declared.kind is dict:
                value = dict(_setting(pair, name) for pair in value)
            elif name.endswith(("stop", "template", "prefill")) and "\\n" in "".join(value):
                warn(f"In {flag(name)}, \\n is a backslash and an n. For a line break, write $'\\n' in bash.")
            given[name] = value
        return given


def _setting(pair: str, name: str) -> tuple[str, Any]:
    """A value is JSON, or else text."""
    key, equals, value = pair.partition("=")
    if not (key.strip() and equals):
        raise InputError(f"{flag(name)} takes KEY=VALUE, not {pair!r}.")
    try:
        return key.strip(), orjson.loads(value.lower() if value in ("True", "False") else value)
    except orjson.JSONDecodeError:
        return key.strip(), value


@dataclass(frozen=True)
class _Source(Options):
    prompt_file: Path | None = option(None, Path, "Read the prompt from a text file.")
    messages: Path | None = option(None, Path, "Read a JSON list of messages, each with a role and a content.")
    user: str | None = option(None, str, "The prompt, as an option.")


def _second_arm(panel: str, varying: dict[str, Option]) -> Group:
    helps = {name: f"Another {flag(name)}." for name in varying} | {
        "seed": "Other noise, to see what chance alone changes."
    }
    return Group(panel, {f"to_{name}": (Option(one.kind, helps[name]), None) for name, one in varying.items()})


_OF_ONE_TEXT = {"prompt": Option(str, "")} | {
    name: one for name, one in VARYING.items() if name not in FileOptions.declared()
}

Sampling = Annotated[Given, Group.of("Sampling", Settings, "sampling")]
Decoder = Annotated[Given, Group.of("Decoder", Settings, "decoder")]
ChatFlags = Annotated[Given, Group.of("Prompt", ChatOptions)]
Source = Annotated[Given, Group.of("Prompt", _Source)]
Variant = Annotated[Given, Group.of("Loading", LoadOptions, "variant")]
Columns = Annotated[Given, Group.of("Prompt file", FileOptions)]
_OF_A_RECORD = ("limit", "prompt_column", "template", "id_column", "answer_column", "columns")
AuditColumns = Annotated[Given, Group.of("File", FileOptions).only(*_OF_A_RECORD)]
_OF_A_DISTRIBUTION = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "schema")
AuditSampling = Annotated[Given, Group.of("How the texts were sampled", Settings, "sampling").only(*_OF_A_DISTRIBUTION)]
SecondArm = Annotated[Given, _second_arm("For the second text only", _OF_ONE_TEXT)]
StudyArm = Annotated[Given, _second_arm("For the second arm only", VARYING)]
EditFlags = Annotated[Given, Group.of("Edit", EditOptions)]
OneProgram = Annotated[Given, Group.of("Program", ProgramOptions)]
Programs = Annotated[Given, Group.of("Program", ProgramOptions, "many")]
CallFlags = Annotated[Given, Group.of("Program", CallOptions)]
ProgramChat = Annotated[Given, Group.of("Prompt", ChatOptions).only("system", "chat_options")]
ProgramSampling = Annotated[Given, Group.of("Sampling", Settings, "sampling").after_program()]
Gates = Annotated[Given, Group.of("Gates", GateOptions)]
CompareFlags = Annotated[Given, Group.of("Scores and gates", CompareOptions)]
Folders = Annotated[Given, Group.of("Loading", LoadOptions, "folders")]
Loading = Annotated[Given, Group.of("Loading", LoadOptions, "device", "folders")]

MODEL_HELP = (
    "An alias such as smol, a Hub id, a folder, a .gguf file or a server's URL."
    " Add @REVISION or a variant, such as :4bit, :8bit, :bf16, :vllm or :kv8."
)
ModelFlag = Annotated[str, typer.Option("--model", "--model_name", help=MODEL_HELP)]
Models = Annotated[list[str] | None, typer.Option(help="The models, as A B C or A,B,C.")]
SCORER = typer.Option(help=f"How to score a text: {BUILT_IN}file.py:function.")
ScorerFlag = Annotated[str | None, SCORER]
BatchSize = Annotated[int, typer.Option(help="Rows at a time. It shrinks by itself if memory runs out.")]
Shard = Annotated[str | None, typer.Option(metavar="I/N", help="Do only part I of N parts of the job.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Html = Annotated[Path | None, typer.Option(help="Also write the result as an HTML page.")]
Log = Annotated[Path | None, typer.Option(help="Power sampling: write each move to a CSV.", rich_help_panel="Decoder")]
PromptArgument = Annotated[str | None, typer.Argument(help="The user's message.", show_default=False)]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Also write the new trace here.")]
TraceArgument = Annotated[str, typer.Argument(help="A trace's file or id, `last`, or RUN.jsonl#ID/SAMPLE.")]


class ShortHelp(typer.core.TyperCommand):
    """Its --help shows only the common options, which are those without a panel, in their usual spelling."""

    def format_help(self, context: Any, formatter: Any) -> None:
        cast(Any, self.get_help_option(context)).metavar = ""  # typer would show <bool>
        if "help_all" not in context.meta:
            for one in cast(Any, self.params):
                one.hidden = bool(one.rich_help_panel)
                one.opts = [name for name in one.opts if not (name.startswith("--") and "_" in name)]
        super().format_help(context, formatter)


def _show_all(context: typer.Context, asked: bool) -> None:
    if asked:
        context.meta["help_all"] = True
        typer.echo(context.get_help())
        raise typer.Exit


_HELP_ALL = inspect.Parameter(
    "help_all",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[
        bool, typer.Option("--help-all", help="Show every option.", metavar="", callback=_show_all, is_eager=True)
    ],
)


def with_groups(command: Callable[..., None], common: Sequence[str]) -> Callable[..., None]:
    """The command as typer should see it, with each group spelled out, and the `common` options first."""
    own = []
    groups = {}
    for parameter in inspect.signature(command).parameters.values():
        group = next((part for part in get_args(parameter.annotation) if isinstance(part, Group)), None)
        if group:
            groups[parameter.name] = group
        else:
            own.append(parameter)

    @functools.wraps(command)
    def gather(help_all: bool, **values: Any) -> None:
        inputs = [value for name, value in values.items() if name not in _OUTPUTS]
        refuse_replacing(map(values.get, _OUTPUTS), inputs)
        given = {name: group.given(values) for name, group in groups.items()}
        command(**values, **given)

    parameters = own + [parameter for group in groups.values() for parameter in group.parameters()]
    named = {parameter.name: _placed(parameter, parameter.name in common) for parameter in parameters}
    arguments = [named.pop(one.name) for one in own if one.kind is not one.KEYWORD_ONLY]
    parameters = [*arguments, *map(named.pop, common), _HELP_ALL, *named.values()]
    vars(gather)["__signature__"] = inspect.Signature(parameters)
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gather


def _placed(parameter: inspect.Parameter, is_common: bool) -> inspect.Parameter:
    """Typer shows the options that have no panel first."""
    if parameter.kind is not parameter.KEYWORD_ONLY:
        return parameter
    kind, declared = get_args(parameter.annotation)
    placed = copy.copy(declared)
    placed.rich_help_panel = None if is_common else declared.rich_help_panel or "More options"
    if kind in (bool, bool | None):
        placed.metavar = ""  # typer would show <bool>, as if the flag took a value
    return parameter.replace(annotation=cast(Any, Annotated)[kind, placed])


def refuse_repeats(arguments: Sequence[str], commands: Mapping[str, Any]) -> None:
    """The parser keeps the last of a repeated option, and whoever repeats one expects both to count."""
    if not arguments or arguments[0] not in commands:
        return
    takes_value = {
        name: one
        for one in commands[arguments[0]].params
        for name in one.opts
        if one.param_type_name == "option" and not one.is_flag
    }
    seen = set()
    words = iter(takewhile(lambda word: word != "--", arguments[1:]))
    for word in words:
        name, has_value, _ = word.partition("=")
        if name not in takes_value:
            continue
        option = takes_value[name]
        if option in seen and not option.multiple:
            remedy = "With eval, give each further scorer as a --metric." if name == "--scorer" else "Choose one."
            raise InputError(f"{name} can be given only once. {remedy}")
        seen.add(option)
        for _ in range(option.nargs - bool(has_value)):
            next(words, None)


def spread_models(arguments: Sequence[str]) -> list[str]:
    """`--models A B,C` as the repeated flag that the parser knows. A file of prompts ends the list."""
    spread = []
    is_listing = False
    for argument in arguments:
        continues_list = is_listing and not argument.startswith("-") and not _is_prompts(argument)
        if argument == "--models":
            is_listing = True
        elif argument.startswith("--models=") or continues_list:
            is_listing = True
            names = _listed(argument.removeprefix("--models="))
            spread += [f"--models={name.strip()}" for name in names if name.strip()]
        else:
            is_listing = False
            spread.append(argument)
    if "--models" in arguments and not any(argument.startswith("--models=") for argument in spread):
        spread.append("--models")  # the parser then says that it needs a value
    return spread


def _is_prompts(argument: str) -> bool:
    if is_url(argument) or is_folder(argument) or argument.lower().endswith(".gguf"):
        return False
    return os.path.exists(argument) or argument.lower().endswith(SUFFIXES)  # noqa: PTH110


def _listed(names: str) -> Iterator[str]:
    """The parts between commas, except where the commas belong to the name of a folder."""
    parts = names.split(",")
    while parts:
        joined = (",".join(parts[:count]) for count in range(len(parts), 1, -1))
        name = next(
            (name for name in joined if is_folder(name) or is_folder(re.sub(r"(:[\w=+-]+)+$", "", name))), parts[0]
        )
        parts = parts[name.count(",") + 1 :]
        yield name
