"""Options that several commands share, in groups. One that is not given is None, so the library decides."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast, get_args

import typer

from cftokens.core.settings import Settings, flag

Given = dict[str, Any]


@dataclass(frozen=True)
class Group:
    """Annotate a command's parameter with one, and it gets the group's given options as a dict."""

    panel: str
    #: Each option's type, its help, and any other spellings.
    options: dict[str, tuple]

    def parameters(self) -> list[inspect.Parameter]:
        parameters = []
        for name, (kind, text, *spellings) in self.options.items():
            default = getattr(Settings, name, None)
            shown = str(default) if default and name != "top_p" else False
            option = typer.Option(flag(name), *spellings, help=text, rich_help_panel=self.panel, show_default=shown)
            annotation = cast(Any, Annotated)[kind | None, option]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
        return parameters


_SAMPLING = {
    "seed": (int, "Decides the noise."),
    "temperature": (float, "0 is greedy."),
    "top_k": (int, "Keep the likeliest K tokens."),
    "top_p": (float, "Keep the likeliest tokens that hold this mass."),
    "min_p": (float, "Keep tokens with this share of the top probability."),
    "max_new_tokens": (int, "The most tokens to generate.", "--max_length"),
    "stop": (list[str], "End at this text, and leave it out. May be repeated."),
    "coupling": (str, "step, clock (the default of eval) or stream."),
}
_DECODER = {
    "decoder": (str, "plain, speculative or power."),
    "draft": (str, "Speculate with a model, lookup or ngram:FILE."),
    "lookahead": (str, "Guesses a round: auto or a number."),
    "accept": (str, "coupled (plain decoding's text) or rejection."),
    "alpha": (float, "Power sampling: the exponent."),
    "block_size": (int, "Power sampling: tokens a block."),
    "mcmc_steps": (int, "Power sampling: moves a block."),
    "token_metric": (str, "power_distribution, logprobs, entropy or likelihood_confidence."),
}
_CHAT = {"system": (str, "A system prompt."), "raw": (bool, "Skip the chat template.")}
_FOLDERS = {
    "vocab_dir": (Path, "The folder of models.json and the joint vocabulary, by default vocab.", "--vocab_dir"),
    "cache_dir": (Path, "Where downloads are kept.", "--cache_dir"),
    "trust_remote_code": (bool, "Let a model run code of its own."),
}
_MACHINE = {
    "device": (str, "auto (the default), cpu, cuda, cuda:N or mps."),
    **_FOLDERS,
    "int8_threshold": (float, "8-bit outlier threshold: 0 (the default) replays in any batch, 6 is stock."),
}
_SOURCE = {
    "prompt_file": (Path, "Read the prompt from a text file."),
    "messages": (Path, "Read a JSON list of messages, each with a role and a content."),
    "user": (str, "The prompt, as an option."),
}
_VARIANT = {"quantize": (int, "0, 4 or 8 bits."), "dtype": (str, "fp32, bf16 or fp16.")}
_COLUMNS = {
    "prompt_column": (str, "The column that holds the prompt."),
    "template": (str, 'Build the prompt from columns, as in "Q: {question}".'),
    "id_column": (str, "The column that holds the id."),
    "answer_column": (str, "The column that holds the answer."),
}
_TWINS = {
    f"to_{name}": (kind, "Fresh noise: the control." if name == "seed" else f"Another {name.replace('_', '-')}.")
    for name, (kind, *_) in {"prompt": (str,), "system": (str,), **_SAMPLING, **_DECODER}.items()
    if name in ("prompt", "system", "seed", "temperature", "top_k", "top_p", "min_p", "decoder", "draft")
}

Sampling = Annotated[Given, Group("Sampling", _SAMPLING)]
Decoder = Annotated[Given, Group("Decoder", _DECODER)]
Chat = Annotated[Given, Group("Prompt", _CHAT)]
Source = Annotated[Given, Group("Prompt", _SOURCE)]
Variant = Annotated[Given, Group("Options", _VARIANT)]
Columns = Annotated[Given, Group("Prompt file", _COLUMNS)]
Twins = Annotated[Given, Group("The second world alone", _TWINS)]
Folders = Annotated[Given, Group("Machine", _FOLDERS)]
Machine = Annotated[Given, Group("Machine", _MACHINE)]

MODEL_HELP = "An alias, a Hub id or a folder, then perhaps @REVISION and :4bit, :8bit, :fp32, :bf16 or :fp16."
Model = Annotated[str, typer.Option("--model", "--model_name", help=MODEL_HELP)]
Models = Annotated[list[str] | None, typer.Option(help="A B C, or A,B,C.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Html = Annotated[Path | None, typer.Option(help="Also write a self-contained page.")]
Log = Annotated[Path | None, typer.Option(help="Power sampling: write each move to a CSV.", rich_help_panel="Decoder")]
PromptArgument = Annotated[str | None, typer.Argument(help="The user's message.", show_default=False)]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Also write the new trace here.")]
TraceArgument = Annotated[str, typer.Argument(help="A trace's file, or `last`.")]


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer should see it, with each group spelled out."""
    own, groups = [], {}
    for parameter in inspect.signature(command).parameters.values():
        if group := next((part for part in get_args(parameter.annotation) if isinstance(part, Group)), None):
            groups[parameter.name] = group
        else:
            own.append(parameter)

    @functools.wraps(command)
    def gather(**values: Any) -> None:
        for name, group in groups.items():
            found = {option: values.pop(option) for option in group.options}
            values[name] = {option: _typed(option, v) for option, v in found.items() if v is not None and v != []}
        command(**values)

    parameters = own + [parameter for group in groups.values() for parameter in group.parameters()]
    vars(gather)["__signature__"] = inspect.Signature(parameters)
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gather


def _typed(option: str, value: Any) -> Any:
    return int(value) if option == "lookahead" and value.isdecimal() else value


def spread_models(arguments: Sequence[str]) -> list[str]:
    """`--models A B,C` as the repeated flag that the parser knows."""
    spread, listing = [], False
    for argument in arguments:
        if argument == "--models":
            listing = True
        elif argument.startswith("--models=") or (listing and not argument.startswith("-")):
            names, listing = argument.removeprefix("--models="), True
            spread += [f"--models={name.strip()}" for name in names.split(",") if name.strip()]
        else:
            spread, listing = [*spread, argument], False
    unnamed = "--models" in arguments and not any(argument.startswith("--models=") for argument in spread)
    return spread + ["--models"] * unnamed  # the parser says that it needs a value
