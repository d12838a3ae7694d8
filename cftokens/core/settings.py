"""How a text is sampled: the noise, the filters and the decoder."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from cftokens.core.errors import InputError
from cftokens.core.names import MachineOptions

CHOICES = {
    "coupling": ("step", "clock", "stream"),
    "decoder": ("plain", "speculative", "power"),
    "accept": ("coupled", "rejection"),
    "token_metric": ("power_distribution", "logprobs", "entropy", "likelihood_confidence"),
}

_FILTERS = ("temperature", "top_k", "top_p", "min_p")
#: The options that only some decoders take.
_TAKES = {
    "plain": _FILTERS,
    "speculative": (*_FILTERS, "draft", "lookahead", "accept"),
    "power": ("alpha", "block_size", "mcmc_steps", "token_metric"),
}
_SPECIFIC = {name for names in _TAKES.values() for name in names}

_COUNT = (int, lambda x: 1 <= x < 2**31, "a whole number from 1 to 2^31 - 1")
_RANGES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "seed": (int, lambda x: 0 <= x < 2**64, "a whole number from 0 to 2^64 - 1"),
    "temperature": (float, lambda x: x == 0 or x >= 1e-6, "0 (greedy) or a number of 1e-6 or more"),
    "top_k": (int, lambda x: 0 <= x < 2**31, "a whole number, or 0 for off"),
    "top_p": (float, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (float, lambda x: 0 <= x <= 1, "from 0 to 1"),
    "max_new_tokens": _COUNT,
    "lookahead": (int, lambda x: 1 <= x <= 1024, "auto, or a whole number from 1 to 1024"),
    "alpha": (float, lambda x: 1 <= x <= 1e6, "a number from 1 to 1e6"),
    "block_size": _COUNT,
    "mcmc_steps": (int, lambda x: 0 <= x < 2**31, "a whole number, 0 or more"),
}


class Options(MachineOptions, total=False):
    """The keyword arguments that change `Settings`, and those that describe the machine."""

    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    max_new_tokens: int
    stop: str | Sequence[str]
    coupling: str
    decoder: str
    draft: Any
    lookahead: int | str
    accept: str
    alpha: float
    block_size: int
    mcmc_steps: int
    token_metric: str


@dataclass(frozen=True)
class Settings:
    """Everything but the model and the prompt that decides a text."""

    seed: int = 42
    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    max_new_tokens: int = 512
    stop: tuple[str, ...] = ()
    coupling: str = "step"
    decoder: str = "plain"
    draft: str | None = None
    lookahead: int | str = "auto"
    accept: str = "coupled"
    alpha: float = 4.0
    block_size: int = 192
    mcmc_steps: int = 8
    token_metric: str = "power_distribution"

    def __post_init__(self) -> None:
        for name, (kind, holds, wanted) in _RANGES.items():
            value = getattr(self, name)
            if (name, value) == ("lookahead", "auto"):
                continue
            if not (_is_number(value, kind) and holds(value)):
                raise InputError(f"{flag(name)} must be {wanted}, not {value!r}.")
            object.__setattr__(self, name, kind(value))
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{flag(name)} must be one of {', '.join(choices)}, not {value!r}.")
        stop = tuple(self.stop) if isinstance(self.stop, list | tuple) else (self.stop,)
        if not all(check_text(text, "--stop") for text in stop):
            raise InputError("--stop is empty. Give the text to stop at.")
        object.__setattr__(self, "stop", stop)
        if self.decoder == "power":
            object.__setattr__(self, "temperature", 1 / self.alpha)
        if self.decoder == "speculative" and not self.draft:
            raise InputError("--decoder speculative needs --draft: a model, lookup or ngram:FILE.")
        if self.accept == "rejection" and self.coupling != "step":
            raise InputError(
                f"--accept rejection draws noise of its own, so it cannot go with --coupling {self.coupling}."
                " Drop one of them."
            )

    @property
    def follows_noise(self) -> bool:
        """Whether every token is the winner of its step under the coupling's noise."""
        return self.decoder != "power" and self.accept == "coupled"

    def options(self) -> dict[str, Any]:
        """The options that give these settings."""
        return {name: value for name, value in vars(self).items() if _applies(name, self.decoder)}

    def changed(self, options: Mapping[str, Any]) -> "Settings":
        """These settings with `options` applied. None leaves an option as it is."""
        given = given_options(options)
        decoder = _decoder_of(given, self.decoder)
        for name in given:
            if not _applies(name, decoder):
                raise InputError(_conflict(name, decoder))
        kept = {name: value for name, value in vars(self).items() if _applies(name, decoder)}
        return Settings(**{**kept, **given, "decoder": decoder})


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that have a value, once their names are known to be right."""
    known = [field.name for field in fields(Settings)]
    for name in options:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1, cutoff=0.5)
            raise InputError(f"There is no option {name!r}. Use {' '.join(near) or ', '.join(known)}.")
    return {name: value for name, value in options.items() if value is not None}


def split_options(
    both: Mapping[str, Any], second: Mapping[str, Any], base: Settings
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of two worlds. One meant for both goes to each world whose decoder takes it."""
    both, second = given_options(both), given_options(second)
    before = _decoder_of(both, base.decoder)
    after = _decoder_of(second, before)
    first = {name: value for name, value in both.items() if _applies(name, before) or not _applies(name, after)}
    inherited = {name: value for name, value in both.items() if _applies(name, after)}
    return first, {**inherited, **second, "decoder": after}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{what} must be text, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{what} is not valid Unicode. Give it as UTF-8.") from None
    return text


def _is_number(value: Any, kind: type) -> bool:
    fits = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    return fits and abs(value) < 1e300


def _decoder_of(given: Mapping[str, Any], current: str) -> str:
    return given.get("decoder", "speculative" if "draft" in given else current)


def _applies(name: str, decoder: str) -> bool:
    return name not in _SPECIFIC or name in _TAKES.get(decoder, _SPECIFIC)


def _conflict(name: str, decoder: str) -> str:
    if name in _FILTERS:
        return f"{flag(name)} cannot go with --decoder power, whose target is set by --alpha. Drop it."
    needed = "--decoder power" if name in _TAKES["power"] else "--decoder speculative and a --draft"
    return f"{flag(name)} cannot go with --decoder {decoder}. Drop it, or use {needed}."
