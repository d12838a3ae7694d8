"""Frozen dataclasses to and from plain JSON data. Reading checks every type and runs no code."""

import dataclasses
import functools
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")

#: Field metadata: left out of the JSON while it is None or empty.
SPARSE = {"sparse": True}
#: Field metadata: means something in this process only, so it is never written or read.
TRANSIENT = {"transient": True}


class Malformed(ValueError):
    """The data does not have the shape of the record."""


def to_data(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [to_data(item) for item in value]
    if isinstance(value, dict):
        return {key: to_data(item) for key, item in value.items()}
    if not hasattr(value, "__dataclass_fields__"):
        return value
    return {
        field.name: to_data(item)
        for field, _ in _stored_fields(value.__class__)
        if (item := getattr(value, field.name)) != field.default or "sparse" not in field.metadata
    }


def from_data(kind: type[T], data: Any) -> T:
    """Unknown keys are ignored, so a file may carry notes of its user's own."""
    return _read(kind, data, kind.__name__.lower())


@functools.cache
def _stored_fields(kind: type) -> list[tuple[dataclasses.Field, Any]]:
    hints = typing.get_type_hints(kind)
    return [(f, hints[f.name]) for f in dataclasses.fields(kind) if "transient" not in f.metadata]


def _read(kind: Any, data: Any, name: str) -> Any:
    if kind is Any or type(data) is kind:
        return data
    if kind is float and type(data) is int:
        return float(data)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return data if type(data) in arguments else _read(arguments[0], data, name)
    if origin in (list, tuple) and type(data) is list:
        return origin(_read(arguments[0], item, name) for item in data)
    if origin is dict and type(data) is dict:
        return {key: _read(arguments[1], item, key) for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and type(data) is dict:
        values = {}
        for field, hint in _stored_fields(kind):
            if field.name in data:
                values[field.name] = _read(hint, data[field.name], field.name)
            elif field.default is dataclasses.MISSING:
                raise Malformed(f"{field.name!r} is missing")
        return kind(**values)
    raise Malformed(f"{name!r} has the wrong type")
