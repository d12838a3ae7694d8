"""Frozen dataclasses as plain JSON data. msgspec reads them back, but has no way to leave their fields out."""

import dataclasses
import functools
from typing import Any

#: Field metadata: left out of the JSON while it has its default.
SPARSE = {"sparse": True}
#: Field metadata: means something in this process only, so it is never written.
TRANSIENT = {"transient": True}


def to_data(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [to_data(item) for item in value]
    if isinstance(value, dict):
        return {key: to_data(item) for key, item in value.items()}
    if not hasattr(value, "__dataclass_fields__"):
        return value
    data = {}
    for field in _stored_fields(value.__class__):
        item = getattr(value, field.name)
        if "sparse" not in field.metadata or item != field.default:
            data[field.name] = to_data(item)
    return data


@functools.cache
def _stored_fields(kind: type) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(kind) if "transient" not in field.metadata]
