"""Users' scorers and judges: finding one, and calling it."""

import contextlib
import copy
import importlib
import math
import reprlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from cftokens.base.errors import Error, InputError, brief
from cftokens.datasets.items import Item


def load_function(spec: str | Callable[..., Any], role: str, built_in: str = "") -> Callable[..., Any]:
    if callable(spec):
        return spec
    location, _, name = str(spec).rpartition(":")
    if not location or not name:
        raise InputError(f"There is no {role} called {spec!r}. Use {built_in}module:function.")
    try:
        with contextlib.redirect_stdout(sys.stderr), contextlib.chdir("."):
            module = _import_file(Path(location)) if location.endswith(".py") else _import_module(location)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot import {location} ({_described(error)}). Check the {role}.") from error
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{location} has no function {name!r}. Check the {role}'s name.")
    return function


def _import_module(name: str) -> ModuleType:
    _make_importable(Path.cwd())  # an installed command does not look there by itself
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    _make_importable(path.resolve().parent)
    # The prefix keeps a file such as statistics.py from displacing the module of that name.
    module = ModuleType(f"cftokens_user_{path.stem}")
    module.__file__, sys.modules[module.__name__] = str(path.resolve()), module
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))  # cached bytecode can miss an edit
    return module


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def call(function: Callable[..., Any], item: Item, *texts: str, allow_bool: bool = True) -> float:
    name = getattr(function, "__name__", type(function).__name__)
    added: dict[str, Any] = {"columns": item.fields}
    if len(texts) == 1:
        added["reply"] = item.reply_in(texts[0])
    if item.seen:
        added["replies"] = ["\n\n".join(turns) for turns in item.seen]
    if item.letter:
        added["answer_letter"] = item.letter
    record = added | item.fields | {"id": item.id, "prompt": item.prompt, "answer": item.answer}
    try:
        # Nothing that it does in passing may change the study, or spoil what the command prints.
        with contextlib.redirect_stdout(sys.stderr), contextlib.chdir("."):
            value = function(*texts, {name: copy.deepcopy(cell) for name, cell in record.items()})
    except (Exception, SystemExit) as error:
        raise Error(f"{name} failed on prompt {item.id!r} ({_described(error)}). Mend it.") from error
    number = _finite(value, allow_bool)
    if number is None:
        wanted = "a finite number or a bool" if allow_bool else "a positive number, a negative number or 0"
        raise Error(f"{name} returned {reprlib.repr(value)} for prompt {item.id!r}. Return {wanted}.")
    return number


def _finite(value: Any, allow_bool: bool) -> float | None:
    try:
        value = value.item() if hasattr(value, "item") else value  # NumPy and torch scalars
        usable = math.isfinite(value) and (allow_bool or not isinstance(value, bool))
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return float(value) if usable else None


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {brief(error)}"
