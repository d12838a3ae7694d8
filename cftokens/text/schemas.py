"""A JSON schema, from any form in which a user gives one to the text that a trace stores.

It is kept as text because the order of its properties decides the reply, and a dict's order is lost in comparisons.
"""

import json
import os
from collections.abc import Mapping
from typing import Any

from cftokens.base import files
from cftokens.base.errors import InputError, brief

MOST_CHARACTERS = 1_000_000
MOST_LEVELS = 64
#: llguidance follows references by recursion, so a long enough chain of them would overflow its stack.
MOST_REFERENCE_LEVELS = 3_000

#: A schema that has none of these at its top says nothing about the reply.
_KEYWORDS = {"type", "properties", "items", "prefixItems", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


def schema_text(given: Any) -> str:
    """`given` is a dict, a pydantic class, a file's path, or JSON text."""
    if isinstance(given, str) and given.lstrip().startswith("{"):
        schema = parse_schema(given, "--schema")
    elif isinstance(given, str | os.PathLike):
        schema = parse_schema(files.read_text(given), str(given))
    elif hasattr(given, "model_json_schema"):
        schema = given.model_json_schema()
    elif isinstance(given, Mapping):
        schema = dict(given)
    else:
        raise InputError(f"`schema` must be a dict, a file's path or a pydantic class, not {type(given).__name__}.")
    check_schema(schema)
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise InputError(f"The schema is not JSON ({brief(error)}). Use only JSON's own types in it.") from None
    _check_size(text)
    return text


def parse_schema(text: str, name: str = "The schema") -> Any:
    _check_size(text)
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON ({brief(error)}). Mend it.") from None
    except RecursionError:
        raise _too_deep() from None


def check_schema(schema: Any) -> None:
    """What llguidance would not refuse, or not safely."""
    if not isinstance(schema, dict):
        raise InputError('A schema is a JSON object, such as {"type": "integer"}. Give one.')
    if schema and not _KEYWORDS & schema.keys():
        advice = 'Describe the reply, as in {"type": "object", "properties": {"age": {"type": "integer"}}}'
        if "schema" in schema or "parameters" in schema:
            advice = 'Give only the part under "schema" or "parameters"'
        raise InputError(f'The schema has no "type", "properties" or the like, so any JSON would fit it. {advice}.')
    if sum(_reference_levels(schema).values()) > MOST_REFERENCE_LEVELS:
        raise InputError(
            "The schema has too many different `$ref`s: the levels at which they are nested may add up to"
            f" {MOST_REFERENCE_LEVELS:,}. Leave out the definitions that the reply does not need."
        )


def _reference_levels(schema: dict[str, Any]) -> dict[str, int]:
    """For each different reference, the deepest level at which it stands."""
    levels: dict[str, int] = {}
    unvisited: list[tuple[Any, int]] = [(schema, 1)]
    while unvisited:
        value, level = unvisited.pop()
        if level > MOST_LEVELS:
            raise _too_deep()
        if isinstance(value, dict):
            reference = value.get("$ref")
            if isinstance(reference, str):
                levels[reference] = max(levels.get(reference, 0), level)
            value = value.values()
        unvisited += [(part, level + 1) for part in value if isinstance(part, dict | list | tuple)]
    return levels


def _check_size(text: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"The schema has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}. Shorten it.")


def _too_deep() -> InputError:
    return InputError(f"The schema is nested more than {MOST_LEVELS} levels deep. Move its inner parts to `$defs`.")
