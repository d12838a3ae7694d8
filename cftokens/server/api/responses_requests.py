"""A request to OpenAI's Responses API, as the body of a chat completion."""

from typing import Any

from cftokens.server.api.bodies import lacking, typed
from cftokens.server.api.refusals import Refusal

Json = dict[str, Any]

#: Its own parameters that change no text. `max_tool_calls` is about hosted tools, and a long prompt is refused.
_HARMLESS = ("max_tool_calls", "stream_options", "truncation", "previous_response_id", "prompt_cache_options")
_TRANSLATED = ("input", "instructions", "tools", "tool_choice", "text", "reasoning", "max_output_tokens", "include")
_NEUTRAL = {"background": False, "top_logprobs": 0, "n": 1}


def chat_body(given: Json, messages: list[Json]) -> Json:
    """`messages` are the whole conversation. What is not translated stays, to be honoured or refused."""
    for name, neutral in _NEUTRAL.items():
        if given.get(name) not in (None, neutral):
            raise lacking(f"`{name}` in the Responses API", name)
    for wanted in typed(given.get("include") or [], list[str], "include"):
        if wanted != "reasoning.encrypted_content":
            raise lacking(f"`{wanted}` to include", "include")
    text, reasoning = (typed(given.get(name) or {}, Json, name) for name in ("text", "reasoning"))
    instructions = typed(given.get("instructions") or "", str, "instructions")
    body = {name: value for name, value in given.items() if name not in (*_HARMLESS, *_TRANSLATED, *_NEUTRAL)}
    return body | {
        "messages": [{"role": "system", "content": instructions}, *messages] if instructions else messages,
        "tools": list(map(_tool, typed(given.get("tools") or [], list[Json], "tools"))),
        "tool_choice": _tool_choice(given.get("tool_choice")),
        "response_format": _format(typed(text.get("format") or {}, Json, "text.format")),
        "verbosity": text.get("verbosity"),
        "reasoning_effort": reasoning.get("effort"),
        "max_completion_tokens": given.get("max_output_tokens"),
    }


def messages_of(items: Any) -> list[Json]:
    """One turn of the model may be several items: its thinking, its text and each call. They make one message."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if items is None:
        raise Refusal(400, "The request lacks `input`. Give a text, or a list of messages.", "input")
    messages: list[Json] = []
    for number, item in enumerate(typed(items, list[Json], "input")):
        place, kind = f"input[{number}]", item.get("type") or "message"
        if kind == "message" and item.get("role") != "assistant":
            messages.append({"role": item.get("role"), "content": _text(item.get("content"), place)})
        elif kind == "message":
            _turn(messages, before=("content",))["content"] = _text(item.get("content"), place) or None
        elif kind == "reasoning":
            thought = _text(item.get("content") or item.get("summary") or "", place)
            _turn(messages, before=("reasoning_content", "content", "tool_calls"))["reasoning_content"] = thought
        elif kind == "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            _turn(messages).setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            result = _text(item.get("output"), place)
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": result})
        else:
            raise lacking(f"items of the type `{kind}`", place)
    return messages


def _turn(messages: list[Json], before: tuple[str, ...] = ()) -> Json:
    """The model's message that an item belongs to. It is a new one if the last has any of the parts `before`."""
    if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, before)):
        messages.append({"role": "assistant", "content": None})
    return messages[-1]


def _text(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in typed(content, list[Json], place):
        text = part.get("text", part.get("refusal"))
        if not isinstance(text, str):
            raise lacking(f"content of the type `{part.get('type')}`", place)
        texts.append(text)
    return "".join(texts)


def _tool(tool: Json) -> Json:
    if tool.get("type", "function") != "function":
        raise lacking(f"tools of the type `{tool['type']}`", "tools")
    function = {name: tool[name] for name in ("name", "description", "parameters", "strict") if tool.get(name)}
    return {"type": "function", "function": function}


def _tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return _tool(choice)
    tools = list(map(_tool, typed(choice.get("tools"), list[Json], "tool_choice.tools")))
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": tools}}


def _format(wanted: Json) -> Json | None:
    if wanted.get("type") != "json_schema":
        return wanted or None
    return {"type": "json_schema", "json_schema": {name: part for name, part in wanted.items() if name != "type"}}
