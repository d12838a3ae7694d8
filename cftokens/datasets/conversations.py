"""The forms in which files hold conversations and tools."""

import json
from typing import Any

from cftokens.datasets.records import Record, as_text

Messages = list[dict[str, Any]]

LAST_REPLY_NOTE = "a conversation's last reply is its answer"
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"}


def is_conversation(value: Any, role: str = "role") -> bool:
    return _is_list_of(value, dict) and all(role in message for message in value)


def is_turns(value: Any) -> bool:
    """Whether it is a list of texts, as a user's turns are in MT-Bench."""
    return isinstance(value, list) and _is_list_of(value, str)


def is_nested(value: Any) -> bool:
    """Whether it is a list of turns that are each a list of messages, as in BFCL."""
    return _is_list_of(value, list) and is_conversation(value[0])


def are_tools(value: Any) -> bool:
    return isinstance(value, list) and _is_list_of(value, dict)


def from_sharegpt(turns: Any) -> Messages:
    return [{"role": _ROLES.get(as_text(turn["from"]), turn["from"]), "content": turn.get("value")} for turn in turns]


def unnested(turns: list[Any], row: Record) -> list[Any]:
    """The first turn's messages, and then the text of each later turn. The model's replies come between them."""
    first, *later = turns
    for number, turn in enumerate(later, 1):
        if not is_conversation(turn) or [message["role"] for message in turn] != ["user"]:
            raise row.error(
                f"turn {number}, counted from 0, is not one message of the user, and only such a turn can follow the"
                " model's reply. Mend it, or remove the record."
            )
    return [first, *(turn[0].get("content") for turn in later)]


def ends_in_reply(messages: Messages) -> bool:
    return len(messages) > 1 and messages[-1]["role"] == "assistant"


def reply_text(message: dict[str, Any]) -> str | None:
    """A reply that only calls tools is given as the JSON of its calls."""
    if message["content"] or "tool_calls" not in message:
        return message["content"]
    return json.dumps(message["tool_calls"], ensure_ascii=False)


def without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(part) for key, part in value.items() if part is not None}
    if isinstance(value, list):
        return [without_nulls(part) for part in value]
    return value


def has_null_parameter(tools: Any) -> bool:
    """No schema describes a parameter as null. Such a record has passed through Parquet on its way to this file."""
    for tool in tools if are_tools(tools) else ():
        schema = tool
        for key in ("function", "parameters", "properties"):
            if isinstance(schema.get(key), dict):
                schema = schema[key]
                if key == "properties" and None in schema.values():
                    return True
    return False


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(part, kind) for part in value)
