"""What a function's bytecode shows of the things that it reads and writes."""

import dis
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

_INSTALLED = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), str(Path(__file__).parents[1]))
_ADDERS = {"append", "extend", "insert", "add"}
_MUTATORS = {*_ADDERS, "update", "setdefault", "pop", "remove", "clear"}
_READERS = {"environ", "getenv", "load", "read", "readline", "readlines", "read_text", "read_bytes", "read_csv"}
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


class Code:
    """The instructions of some functions, with those of their comprehensions and inner functions."""

    def __init__(self, *functions: FunctionType) -> None:
        self._steps = [step for function in functions for step in _instructions(function.__code__)]
        #: The globals and the attributes that it loads.
        self.names = self._operands("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
        #: The globals and the variables of its closure that it assigns to.
        self.assigned = self._operands("STORE_DEREF", "STORE_GLOBAL")
        self.imports = sorted(self._operands("IMPORT_NAME"))

    @property
    def mutates(self) -> bool:
        """Whether it may change any list, set or dict."""
        words = {step.argval for step in self._steps if isinstance(step.argval, str)}
        return bool(words & _MUTATORS or self._operands("STORE_SUBSCR"))

    @property
    def reads_outside(self) -> bool:
        """Whether it reads a file or the environment. A file that it opens and writes to is taken for a log."""
        opens_to_read = "open" in self.names and not self.names & {"write", "print"}
        return opens_to_read or bool(self.names & _READERS)

    def only_writes(self, name: str) -> bool:
        """Whether it uses the name as a log or a counter, and in no other way."""
        loads = [
            at
            for at, step in enumerate(self._steps)
            if step.opname.startswith("LOAD_") and step.opname not in _CONSTANTS and step.argval == name
        ]
        return bool(loads) and all(_is_write(*self._steps[at + 1 : at + 3]) for at in loads)

    def _operands(self, *operations: str) -> set[Any]:
        return {step.argval for step in self._steps if step.opname in operations}


def is_installed(file: str) -> bool:
    """Code that came with Python or with a package is not edited between two runs."""
    return file.startswith(_INSTALLED)


def is_installed_module(name: str) -> bool:
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names:
        return True
    try:
        found = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return False
    return bool(found and found.origin and is_installed(found.origin))


def is_installed_class(value: Any) -> bool:
    if not inspect.isclass(value):
        return False
    is_in_its_module = getattr(sys.modules.get(value.__module__), value.__name__, None) is value
    is_compiled = not value.__flags__ & (1 << 9)  # Py_TPFLAGS_HEAPTYPE
    return is_compiled or (is_in_its_module and is_installed_module(value.__module__))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _instructions(inner)


def _is_write(first: dis.Instruction, second: dis.Instruction | None = None) -> bool:
    """Whether the two instructions that follow a name are those of `.append(...)`, `+= 1` or `["key"] += ...`."""
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return first.argval in _ADDERS
    if first.opname not in _CONSTANTS or second is None:
        return False
    return second.argrepr == "+=" or (second.opname == "COPY" and second.arg == 2)
