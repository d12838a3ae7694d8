"""How many of a row's tool calls could be carried out."""

import json
from typing import Any

from cftokens.records.record import Record


def count_valid_calls(row: Record) -> tuple[int, int]:
    """Those that parse, name a tool and fit its schema, and then all of them. One that cannot be read counts too."""
    valid = total = 0
    for call in row.calls:
        if not call.prompt.tools:
            continue
        functions = (tool.get("function", tool) for tool in call.prompt.tools)
        schemas = {function.get("name"): function.get("parameters") or {} for function in functions}
        valid += sum(_is_valid(made["function"], schemas) for made in call.tool_calls)
        is_listed = call.model.hides_tokens and call.tool_calls  # a server lists a malformed call with the others
        total += len(call.tool_calls) + (call.has_unread_call and not is_listed)
    return valid, total


def _is_valid(function: dict[str, str], schemas: dict[str, Any]) -> bool:
    import jsonschema  # slow to import
    import referencing

    try:
        arguments = json.loads(function["arguments"])
    except (ValueError, RecursionError):
        return False
    if function["name"] not in schemas or not isinstance(arguments, dict):
        return False
    # With an empty registry, a reference to another document is not fetched.
    validator = jsonschema.Draft202012Validator(_standard(schemas[function["name"]]), registry=referencing.Registry())
    try:
        return validator.is_valid(arguments)
    except Exception:  # a broken schema raises anything at all, and is no fault of the call
        return True


#: Some benchmarks give types by Python's names.
_TYPES = {"dict": "object", "float": "number", "int": "integer", "str": "string", "bool": "boolean"}
_TYPES |= {"list": "array", "tuple": "array"}


def _standard(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_standard, schema))
    if not isinstance(schema, dict):
        return schema
    standard = {key: _standard(value) for key, value in schema.items() if (key, value) != ("type", "any")}
    if isinstance(standard.get("type"), str):
        standard["type"] = _TYPES.get(standard["type"], standard["type"])
    return standard
