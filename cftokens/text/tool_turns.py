"""Messages with tool calls, in the form that a chat template expects. Templates differ, and OpenAI's form fits few."""

import json
from collections.abc import Callable
from itertools import groupby
from typing import Any

from cftokens.base.errors import InputError
from cftokens.text import replies

Messages = list[dict[str, Any]]
#: Gives the template's text for some messages, or the error with which it refused them.
Render = Callable[[Messages], str | Exception]

# Arguments that show what a template does with each form.
_OBJECT_PROBE = {"qzcftoken": 1}
_TEXT_PROBE = json.dumps(_OBJECT_PROBE)


def reads_calls(template: str) -> bool:
    return "tool_calls" in template


def fitted(messages: Messages, template: str, render: Render) -> Messages:
    """The messages stay as they were given wherever the template takes them so."""
    messages = [_without_empty_calls(message) for message in messages]
    if not any("tool_calls" in message for message in messages):
        return messages
    if "tool_call_id" not in template:
        messages = _with_results_in_order(messages)
    if "<|tool_call_begin|>" in template:
        messages = _with_kimis_ids(messages)
    if not reads_calls(template):
        return [with_calls_as_content(message) for message in messages]

    # Each change is tried on messages that have the others already, so that one refusal does not hide another.
    if not _takes_ids(messages, render) and _takes_ids(_with_ids(messages, _short), render):
        messages = _with_ids(messages, _short)
    if not _takes_arguments_as_text(_with_content(messages), render):
        messages = _with_arguments(messages, _as_object)
    elif isinstance(render(_with_content(messages)), Exception):
        messages = _with_arguments(messages, _as_text)
    return messages if _takes_null_content(messages, render) else _with_content(messages)


def _without_empty_calls(message: dict[str, Any]) -> dict[str, Any]:
    """Some clients send an empty list, which a template would take for a call."""
    if message.get("tool_calls", True):
        return message
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": message["content"] or ""}


def with_calls_as_content(message: dict[str, Any]) -> dict[str, Any]:
    """For a template that knows no calls, they are written out in Hermes' form."""
    parts = [message["content"]] if message["content"] else []
    for call in message.get("tool_calls", ()):
        function = call.get("function", call)
        written = {"name": function.get("name"), "arguments": _as_object(function.get("arguments", {}))}
        parts.append(f"<tool_call>\n{json.dumps(written, ensure_ascii=False)}\n</tool_call>")
    return message | {"content": "\n".join(parts)}


def _with_content(messages: Messages) -> Messages:
    return [message | {"content": message["content"] or ""} for message in messages]


def _takes_null_content(messages: Messages, render: Render) -> bool:
    """Many templates refuse it, or print "None" for it."""
    with_null = render(messages)
    return isinstance(with_null, str) and with_null.count("None") <= str(render(_with_content(messages))).count("None")


def _takes_arguments_as_text(messages: Messages, render: Render) -> bool:
    """Most templates would encode the text a second time, or take it for one argument."""
    of_text = render(_with_arguments(messages, lambda _: _TEXT_PROBE))
    if isinstance(of_text, Exception) or _TEXT_PROBE not in of_text:
        return False
    of_object = render(_with_arguments(messages, lambda _: _OBJECT_PROBE))
    return isinstance(of_object, Exception) or of_object == of_text or repr(_OBJECT_PROBE) in of_object


def _with_arguments(messages: Messages, convert: Callable[[Any], Any]) -> Messages:
    def converted(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": converted(call["function"])}
        return call | {"arguments": convert(call["arguments"])} if "arguments" in call else call

    return [
        message | {"tool_calls": list(map(converted, message["tool_calls"]))} if "tool_calls" in message else message
        for message in messages
    ]


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _as_object(arguments: Any) -> Any:
    if not isinstance(arguments, str):
        return arguments
    try:
        return json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        raise InputError(
            f'The arguments of a tool call are not JSON: {arguments[:80]!r}. Give an object like {{"city": "Oslo"}}.'
        ) from None


def _takes_ids(messages: Messages, render: Render) -> bool:
    return isinstance(render(_with_arguments(_with_content(messages), lambda _: {})), str)


def _with_results_in_order(messages: Messages) -> Messages:
    """Where a template shows no ids, only its place says which call a result answers."""
    places = {str(call.get("id")): number for number, call in enumerate(_calls(messages))}
    ordered = []
    for _, group in groupby(messages, lambda message: message["role"]):
        ordered += sorted(group, key=lambda message: places.get(str(message.get("tool_call_id")), len(places)))
    return ordered


def _with_kimis_ids(messages: Messages) -> Messages:
    """There a call's id is what names its tool."""
    ids = {
        str(call.get("id")): f"functions.{call.get('function', call).get('name')}:{number}"
        for number, call in enumerate(_calls(messages))
    }
    return _with_ids(messages, lambda id: ids.get(str(id), id))


def _calls(messages: Messages) -> list[dict[str, Any]]:
    return [call for message in messages for call in message.get("tool_calls", ())]


def _with_ids(messages: Messages, new_id: Callable[[Any], str]) -> Messages:
    changed = []
    for message in messages:
        message = dict(message)
        if "tool_call_id" in message:
            message["tool_call_id"] = new_id(message["tool_call_id"])
        if "tool_calls" in message:
            calls = message["tool_calls"]
            message["tool_calls"] = [call | {"id": new_id(call["id"])} if "id" in call else call for call in calls]
        changed.append(message)
    return changed


def _short(id: Any) -> str:
    """Mistral's templates take only ids of nine characters, and other servers make longer ones."""
    return id if isinstance(id, str) and len(id) == 9 else replies.call_id(id)
