"""A request to Anthropic's Messages API, as a `Call`."""

import json
from dataclasses import replace
from typing import Any

from cftokens.server.api.bodies import lacking, typed
from cftokens.server.api.calls import Call, chat_call
from cftokens.server.api.refusals import Refusal

Json = dict[str, Any]

_HARMLESS = ("cache_control", "inference_geo", "speed", "thread")
_TRANSLATED = (
    "messages",
    "system",
    "tools",
    "tool_choice",
    "stop_sequences",
    "thinking",
    "output_config",
    "output_format",
)


def messages_call(given: Json) -> Call:
    """What is not translated stays, to be honoured or refused. A last message of the assistant's is a prefill."""
    for name in ("n", "logprobs", "mcp_servers", "container"):
        if given.get(name):
            raise lacking(f"`{name}` in the Messages API", name)
    messages = [{"role": "system", "content": _text(given["system"], "system")}] if given.get("system") else []
    for number, message in enumerate(typed(given.get("messages"), list[Json], "messages")):
        messages += _messages(message, f"messages[{number}]")
    is_prefill = len(messages) > 1 and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    prefill = messages.pop()["content"] if is_prefill else None

    output = typed(given.get("output_config") or {}, Json, "output_config")
    choice = typed(given.get("tool_choice") or {}, Json, "tool_choice")
    body = {name: value for name, value in given.items() if name not in (*_HARMLESS, *_TRANSLATED)}
    body |= {
        "messages": messages,
        "tools": list(map(_tool, typed(given.get("tools") or [], list[Json], "tools"))),
        "tool_choice": _tool_choice(choice),
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
        "stop": given.get("stop_sequences") or None,
        "response_format": output.get("format") or given.get("output_format"),
        "reasoning_effort": _effort(given, output),
    }
    call = chat_call(body)
    return replace(call, questions=[replace(one, prompt=one.prompt.changed(prefill=prefill)) for one in call.questions])


def wants_thinking(given: Json) -> bool:
    return typed(given.get("thinking") or {}, Json, "thinking").get("type") not in (None, "disabled")


def _effort(given: Json, output: Json) -> Any:
    """A budget of tokens is a hint, as an effort is."""
    if wants_thinking(given):
        return output.get("effort") or "medium"
    return "none" if given.get("thinking") else output.get("effort")


def _messages(message: Json, place: str) -> list[Json]:
    """Each result of a tool is a message of its own, before any words of the user."""
    role, content = message.get("role"), message.get("content")
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    results, texts, calls, thoughts = [], [], [], []
    for block in typed(content, list[Json], f"{place}.content"):
        kind = block.get("type")
        if kind == "tool_result":
            result = _text(block.get("content") or "", place)
            results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": result})
        elif kind == "tool_use":
            function = {"name": block.get("name"), "arguments": json.dumps(block.get("input"), ensure_ascii=False)}
            calls.append({"id": block.get("id"), "type": "function", "function": function})
        elif kind == "thinking":
            thoughts.append(typed(block.get("thinking"), str, f"{place}.content"))
        elif kind != "redacted_thinking":
            texts.append(_text([block], place))
    own: Json = {"role": role, "content": "".join(texts) or (None if calls else "")}
    if thoughts:
        own["reasoning_content"] = "".join(thoughts)
    if calls:
        own["tool_calls"] = calls
    return results if results and not texts else [*results, own]


def _text(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    blocks = typed(content, list[Json], place)
    for block in blocks:
        if block.get("type") != "text":
            raise lacking(f"content of the type `{block.get('type')}`", place)
    return "".join(typed(block.get("text"), str, place) for block in blocks)


def _tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise lacking(f"tools of the type `{tool['type']}`", "tools")
    names = {"name": "name", "description": "description", "parameters": "input_schema", "strict": "strict"}
    return {"type": "function", "function": {ours: tool[theirs] for ours, theirs in names.items() if tool.get(theirs)}}


def _tool_choice(choice: Json) -> Any:
    kind = choice.get("type", "auto")
    if kind == "tool":
        return {"type": "function", "function": {"name": choice.get("name")}}
    if kind not in ("auto", "any", "none"):
        raise Refusal(400, "`tool_choice.type` must be auto, any, tool or none.", "tool_choice")
    return "required" if kind == "any" else kind
