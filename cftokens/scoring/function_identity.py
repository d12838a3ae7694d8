"""Whether a user's function is still the one whose verdicts are kept."""

import dis
import functools
import inspect
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from cftokens.core.keys import key_of

_INSTALLED = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), str(Path(__file__).parents[1]))
_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "clear"}


def identity_of(function: Any) -> str:
    """A hash of its code, and of the constants and the helpers that it names. It changes when they are edited."""
    return key_of(_Facts(getattr(getattr(function, "func", function), "__module__", None)).of(function))


class _Facts:
    def __init__(self, module: str | None) -> None:
        self._module, self._seen = module, dict[int, Any]()

    def of(self, value: Any, is_fixed: bool = False) -> Any:
        """A list, a set or a dict counts only if it `is_fixed`. Otherwise it may be a log or a cache."""
        if isinstance(value, str | bytes | int | float | re.Pattern | Path | None):
            return repr(value)
        if isinstance(value, CodeType):
            return value.co_code.hex(), value.co_names, self.of(value.co_consts)
        if isinstance(value, tuple):
            return [self.of(part, is_fixed) for part in value]
        if id(value) in self._seen:
            return None
        self._seen[id(value)] = value
        if isinstance(value, frozenset) or (is_fixed and isinstance(value, set | list | dict)):
            parts = value.items() if isinstance(value, dict) else value
            return self.of(tuple(sorted(parts, key=repr) if isinstance(value, set | frozenset) else parts), is_fixed)
        if isinstance(value, functools.partial):
            is_fixed = inspect.isfunction(value.func) and not _mutates(value.func.__code__)
            return self.of((value.func, value.args, tuple(value.keywords.items())), is_fixed)
        if inspect.isfunction(value):
            return self._of_function(value)
        if not callable(value) or inspect.isclass(value):
            return None  # such as a client
        owner = getattr(value, "__self__", value)
        methods = tuple(one for kind in type(owner).__mro__ for one in vars(kind).values() if inspect.isfunction(one))
        state = tuple(getattr(owner, "__dict__", {}).items())
        return getattr(value, "__qualname__", type(value).__qualname__), self.of((methods, state))

    def _of_function(self, function: FunctionType) -> Any:
        code = function.__code__
        is_foreign = function.__module__ != self._module and code.co_filename.startswith(_INSTALLED)
        if is_foreign and not hasattr(function, "__wrapped__"):
            return function.__qualname__
        steps = list(_instructions(code))
        written = {step.argval for step in steps if step.opname in ("STORE_DEREF", "STORE_GLOBAL")}
        names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")}
        known = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
        for module in list(filter(inspect.ismodule, known.values())):
            if not (getattr(module, "__file__", None) or _INSTALLED[0]).startswith(_INSTALLED):
                known |= {f"{module.__name__}.{name}": vars(module)[name] for name in names & vars(module).keys()}
        known |= inspect.getclosurevars(function).nonlocals
        named = tuple((name, known[name]) for name in sorted(known.keys() - written))
        defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        return self.of((code, defaults, named), not _mutates(code))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of its comprehensions and inner functions too."""
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _instructions(inner)


def _mutates(code: CodeType) -> bool:
    steps = _instructions(code)
    return any(
        step.opname == "STORE_SUBSCR" or (isinstance(step.argval, str) and step.argval in _MUTATORS) for step in steps
    )
