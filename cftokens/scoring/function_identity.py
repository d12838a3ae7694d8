"""What a user's function is known by, in the keys of its stored results."""

import contextlib
import functools
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cftokens.base.keys import key_of

_PLAIN = (str, bytes, int, float, re.Pattern, Path)


def version_of(function: Any) -> str | None:
    """With a `version`, a function's author vouches for all that `identity_of` does not cover."""
    inner = getattr(function, "func", function)
    owners = function, inner, getattr(inner, "__self__", None)
    return next((repr(owner.version) for owner in owners if hasattr(owner, "version")), None)  # type: ignore[union-attr]


def identity_of(function: Any) -> str:
    """A key for its version, its name, its whole source file, and the plain values that it was made with."""
    inner = inspect.unwrap(getattr(function, "func", function))
    definition = inner if inspect.isroutine(inner) else type(inner)
    source: list[str] = []
    with contextlib.suppress(OSError, TypeError):  # it was typed at a prompt, or is compiled
        source, _ = inspect.findsource(definition)
    code = getattr(inner, "__code__", None)  # a notebook's cell may have been edited since it was run
    values = [repr(value) for value in _values(function, inner) if isinstance(value, _PLAIN)]
    place = code and (code.co_firstlineno, code.co_code.hex())
    return key_of(version_of(function), definition.__qualname__, source, place, values)


def _values(function: Any, inner: Any) -> Iterator[Any]:
    if isinstance(function, functools.partial):
        yield from (*function.args, *function.keywords.values())
    yield from getattr(getattr(inner, "__self__", inner), "__dict__", {}).values()
    if inspect.isfunction(inner):
        yield from (*inner.__code__.co_consts, *(inner.__defaults__ or ()))
        yield from inspect.getclosurevars(inner).nonlocals.values()
