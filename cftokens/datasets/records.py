"""A record of a prompt file, with the place where it stands, and its cells by name."""

import ast
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import orjson

from cftokens.base.errors import InputError

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LONGEST_LITERAL = 100_000


@dataclass(frozen=True)
class Record:
    source: str
    position: str
    value: Any
    #: Whether it comes from Parquet or Arrow, where each object has the keys of all the others in its column.
    is_padded: bool = False

    def error(self, cause_and_remedy: str) -> InputError:
        return InputError(f"{self.source}, {self.position}: {cause_and_remedy}")

    def columns(self, *names: str) -> list[Any]:
        """Those of its columns that have one of these names."""
        return [key for key in self.value if column_key(key) in names]

    def cell(self, name: str, required_by: str | None = None) -> Any:
        """A column's value, or None if it is blank. A column that an option names has to exist."""
        keys = [name] if name in self.value else self.columns(column_key(name))
        if len(keys) > 1:
            raise self.error(f"the columns {quoted(keys)} could each be {name!r}. Rename all but one.")
        if not keys and required_by:
            raise self.error(f"no column {name!r} among {quoted(self.value)}. Check {required_by}.")
        value = _without_arrays(self.value[keys[0]]) if keys else None
        return None if is_blank(value) else value

    def first_filled(self, *names: str) -> str | None:
        return next((name for name in names if len(self.columns(name)) == 1 and self.cell(name) is not None), None)


def column_key(name: object) -> str:
    """Column names match whatever their letter case and padding."""
    return str(name).strip().casefold()


def as_text(value: Any) -> str:
    """A cell's text, the same whether the file held 18, 18.0 or "18"."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def parsed(value: Any) -> Any:
    """A table holds a list as JSON text. Any other value is returned as it is."""
    try:
        return orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError:
        return value


def literal(value: Any) -> Any:
    """pandas writes a list into a table as Python prints it, and NumPy prints one without commas."""
    if not (isinstance(value, str) and len(value) < _LONGEST_LITERAL and value.lstrip().startswith(("[", "{"))):
        return value
    text = value.strip()
    if re.fullmatch(r"\[\s*\]", re.sub(_STRING, "", text)):
        text = re.sub(_STRING, r"\g<0>,", text)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return value


def quoted(names: Iterable[Any]) -> str:
    shown = [repr(str(name)[:40]) for name in names]
    return ", ".join(shown[:12]) + (", ..." if len(shown) > 12 else "") or "no columns"


def _without_arrays(value: Any) -> Any:
    """A DataFrame holds lists as NumPy arrays."""
    if getattr(value, "ndim", 0):
        return list(map(_without_arrays, value.tolist()))
    return {key: _without_arrays(part) for key, part in value.items()} if isinstance(value, dict) else value
