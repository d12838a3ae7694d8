"""How an option is declared: once, as a field of a dataclass that Python, the command line and the trace all read."""

import difflib
import functools
import os
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

from cftokens.base.errors import InputError
from cftokens.base.spelling import flag


@dataclass(frozen=True)
class Option:
    #: Its type on the command line. There, a dict is a repeated KEY=VALUE.
    kind: Any
    help: str
    #: Commands take options by the group.
    group: str = ""
    #: A number's range, as a test and in words.
    range: tuple[Callable[[Any], bool], str] | None = None
    #: The words that it takes: these alone, unless it has a range too.
    choices: tuple[str, ...] = ()
    #: The one decoder that takes it, or the one that does not.
    only: str | None = None
    never: str | None = None
    #: Whether `counterfactual` has a --to- form of it.
    varies: bool = False
    #: Other flags that mean the same.
    spellings: tuple[str, ...] = ()

    def checked(self, name: str, value: Any) -> Any:
        if not (self.range or self.choices) or (isinstance(value, str) and value in self.choices):
            return value
        if not self.range:
            raise InputError(f"{flag(name)} must be one of {', '.join(self.choices)}, not {value!r}.")
        holds, wanted = self.range
        is_number = isinstance(value, Integral if self.kind is int else Real) and not isinstance(value, bool)
        if not (is_number and abs(value) < 1e300 and holds(value)):
            raise InputError(f"{flag(name)} must be {wanted}, not {value!r}.")
        return self.kind(value)

    def goes_with(self, decoder: str) -> bool:
        return self.only in (None, decoder) and self.never != decoder


def option(default: Any, *what: Any, **details: Any) -> Any:
    return field(default=default, metadata={"option": Option(*what, **details)})


@dataclass(frozen=True)
class Options:
    """A dataclass whose fields are options. Making one checks them."""

    def __post_init__(self) -> None:
        for name, declared in self.declared().items():
            if (value := getattr(self, name)) is not None or getattr(type(self), name) is not None:
                object.__setattr__(self, name, declared.checked(name, value))

    @classmethod
    @functools.cache
    def declared(cls) -> dict[str, Option]:
        return {one.name: one.metadata["option"] for one in fields(cls)}

    @classmethod
    def among(cls, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords that are options of this class, and have a value."""
        return {name: value for name, value in keywords.items() if name in cls.declared() and value is not None}

    @classmethod
    def of(cls, keywords: Mapping[str, Any], *others: type["Options"]) -> Self:
        """The options among `keywords`, the rest of which must be those of `others`."""
        check_names(keywords, [*cls.declared(), *(name for kind in others for name in kind.declared())])
        return cls(**cls.among(keywords))


def check_names(names: Iterable[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
            advice = f"Use {near[0]}" if near else f"The options are {', '.join(known)}"
            raise InputError(f"There is no option {name!r} here. {advice}.")


def file_names(folder: str, first: str) -> tuple[str, ...]:
    """The choices that a folder of the package holds, one a file. They are not imported, since they need torch."""
    names = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parents[1] / folder)]))
    return tuple(sorted(names, key=lambda name: name != first))


def check_count(value: Any, name: str) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{flag(name)} must be a whole number, 1 or more, not {value!r}.")
    return int(value)


def check_path(value: object, name: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{flag(name)} must be a path, not {value!r}.")
    return Path(value)


def check_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{what} must be text, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{what} is not valid Unicode. Give it as UTF-8.") from None
    return text
