"""Whether a user's function is still the one whose scores are stored.

Its key is a hash of its code, and of the constants and the helpers that it names. Stored scores rely on the key, so
what goes into it must not change. Whatever else the function reads is listed beside the key.
"""

import functools
import inspect
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from cftokens.core.keys import key_of
from cftokens.scoring.bytecode import Code, is_installed, is_installed_class, is_installed_module


@dataclass(frozen=True)
class Identity:
    key: str
    #: The names of what the function reads, and what could change without changing the key.
    unseen: tuple[str, ...] = ()


def identity_of(function: Any) -> Identity:
    """With a `version` attribute, its author vouches for all that the key does not cover."""
    inner = getattr(function, "func", function)
    walk = _Walk(getattr(inner, "__module__", None))
    facts = walk.facts(function, name="its own state")
    owners = function, inner, getattr(inner, "__self__", None)
    versions = [owner.version for owner in owners if hasattr(owner, "version")]  # type: ignore[union-attr]
    if versions:
        return Identity(key_of(facts, repr(versions[0])))
    return Identity(key_of(facts), tuple(dict.fromkeys(walk.unseen)))


class _Walk:
    """Follows a function to all that it names. Each value is visited once."""

    def __init__(self, module: str | None) -> None:
        self._module = module
        self._visited: dict[int, Any] = {}
        self._left_out: set[int] = set()
        self.unseen: list[str] = []

    def facts(self, value: Any, is_fixed: bool = False, name: str = "") -> Any:
        """A list, a set or a dict counts only if it `is_fixed`. Otherwise it may be a log or a cache.

        `name` is the one by which the value is read. It is empty if the value cannot affect a score.
        """
        if isinstance(value, str | bytes | int | float | re.Pattern | Path | None):
            return repr(value)
        if isinstance(value, CodeType):
            return value.co_code.hex(), value.co_names, self.facts(value.co_consts)
        if isinstance(value, tuple):
            return [self.facts(part, is_fixed, name) for part in value]
        if id(value) in self._visited:
            return self._leave_out(value, name) if id(value) in self._left_out else None
        self._visited[id(value)] = value
        if isinstance(value, frozenset) or (is_fixed and isinstance(value, set | list | dict)):
            return self.facts(_parts(value), is_fixed, name)
        if isinstance(value, functools.partial):
            return self._of_partial(value)
        if inspect.isfunction(value):
            return self._of_function(value, name)
        if callable(value) and not inspect.isclass(value):
            return self._of_object(value, name)
        return self._leave_out(value, name)

    def _leave_out(self, value: Any, name: str) -> None:
        self._left_out.add(id(value))
        is_harmless = inspect.ismodule(value) or isinstance(value, logging.Logger) or is_installed_class(value)
        if name and not is_harmless:
            self.unseen.append(name)

    def _of_partial(self, partial: functools.partial) -> Any:
        is_fixed = inspect.isfunction(partial.func) and not Code(partial.func).mutates
        parts = partial.func, partial.args, tuple(partial.keywords.items())
        return self.facts(parts, is_fixed, "an argument that was bound to it")

    def _of_object(self, value: Any, name: str) -> Any:
        """Of a bound method, or of an object that can be called."""
        owner = getattr(value, "__self__", value)
        kinds = type(owner).__mro__
        methods = tuple(one for kind in kinds for one in vars(kind).values() if inspect.isfunction(one))
        facts = [self.facts(methods)]

        code = Code(*methods)
        state = []
        for key, part in getattr(owner, "__dict__", {}).items():
            is_unread = inspect.ismodule(owner) or key.startswith("__") or code.only_writes(key)
            state.append([repr(key), self.facts(part, name="" if is_unread else key)])
        facts.append(state)

        for kind in kinds:
            if not is_installed_class(kind):
                self.unseen += [f"{kind.__name__}.{key}" for key in _class_attributes(kind, code)]
        if owner is not value and owner is not None and not hasattr(owner, "__dict__"):  # such as a dict's `get`
            self._leave_out(owner, name)
        return getattr(value, "__qualname__", type(value).__qualname__), facts

    def _of_function(self, function: FunctionType, name: str) -> Any:
        is_foreign = function.__module__ != self._module and is_installed(function.__code__.co_filename)
        if is_foreign and not hasattr(function, "__wrapped__"):
            if function.__closure__ and name and not function.__module__.startswith("cftokens."):
                self.unseen.append(name)  # a library made it, from arguments that the key does not have
            return function.__qualname__

        code = Code(function)
        is_fixed = not code.mutates
        defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        facts = [self.facts(function.__code__), self.facts(defaults, is_fixed, "a default argument")]
        named = []
        for key, value in sorted(_named_values(function, code).items()):
            read_as = "" if code.only_writes(key.rpartition(".")[2]) else key
            if key not in code.assigned:
                named.append([repr(key), self.facts(value, is_fixed, read_as)])
            elif read_as:
                self.unseen.append(key)

        attributes = [key for key in vars(function) if not key.startswith("__") and not code.only_writes(key)]
        self.unseen += [f"{function.__name__}.{key}" for key in attributes if key in code.names]
        self.unseen += [f"the module {module}" for module in code.imports if not is_installed_module(module)]
        if code.reads_outside:
            self.unseen.append("a file or the environment")
        return [*facts, named]


def _parts(box: Any) -> tuple:
    if isinstance(box, dict):
        return tuple(box.items())
    return tuple(box if isinstance(box, list) else sorted(box, key=repr))


def _named_values(function: FunctionType, code: Code) -> dict[str, Any]:
    """The globals that it names, what it takes from the user's own modules, and its closure."""
    values = {name: function.__globals__[name] for name in code.names & function.__globals__.keys()}
    for module in list(filter(inspect.ismodule, values.values())):
        file = getattr(module, "__file__", None)
        if file and not is_installed(file):
            values |= {f"{module.__name__}.{name}": vars(module)[name] for name in code.names & vars(module).keys()}
    return values | dict(inspect.getclosurevars(function).nonlocals)


def _class_attributes(kind: type, methods: Code) -> list[str]:
    """Those that are no plain methods, and so are not in the key."""
    names = [name for name, value in vars(kind).items() if not inspect.isfunction(value)]
    return [name for name in names if not name.startswith(("__", "_abc_")) and not methods.only_writes(name)]
