"""An `Answer` in the forms of Anthropic's Messages API: as events, and as the message that they add up to."""

import json
from collections.abc import AsyncIterator
from typing import Any

from cftokens.server.api.answers import Answer
from cftokens.server.api.calls import Call
from cftokens.server.api.chat_answers import Delta, Ending, deltas
from cftokens.server.api.refusals import Refusal

Json = dict[str, Any]

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


async def events(call: Call, answer: Answer, shows_thinking: bool) -> AsyncIterator[Json]:
    """A client that has not asked for thinking takes the first block for the text."""
    message = {"id": answer.id, "type": "message", "role": "assistant", "model": answer.model, "content": []}
    usage = {"input_tokens": 0, "output_tokens": 0}
    yield {"type": "message_start", "message": message | {"stop_reason": None, "stop_sequence": None, "usage": usage}}
    index, open_kind = -1, None
    async for part in deltas(call, answer):
        for block, delta in _pieces(part, is_first=index < 0):
            if block["type"] == "thinking" and not shows_thinking:
                continue
            if block["type"] != open_kind or open_kind == "tool_use":
                if open_kind:
                    yield {"type": "content_block_stop", "index": index}
                index, open_kind = index + 1, block["type"]
                yield {"type": "content_block_start", "index": index, "content_block": block}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        if isinstance(part, Ending):
            yield {"type": "content_block_stop", "index": index}
            usage = dict(zip(usage, part.trace.token_counts, strict=True))
            yield {"type": "message_delta", "delta": _stop(part), "usage": usage}
            yield {"type": "message_stop"}


def add_event(message: Json, event: Json) -> None:
    """All events of a stream add up to the whole message."""
    if event["type"] == "message_start":
        message |= event["message"] | {"content": []}
    elif event["type"] == "content_block_start":
        message["content"].append(dict(event["content_block"]))
    elif event["type"] == "content_block_delta":
        block, delta = message["content"][-1], event["delta"]
        if block["type"] == "tool_use":
            block["input"] = json.loads(delta["partial_json"])
        else:
            block[block["type"]] += delta[block["type"]]
    elif event["type"] == "message_delta":
        message |= event["delta"] | {"usage": event["usage"]}


def error_body(refusal: Refusal) -> Json:
    kind = _ERRORS.get(refusal.status, "api_error" if refusal.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": refusal.message}}


def _pieces(part: Delta | Ending, is_first: bool) -> list[tuple[Json, Json]]:
    """Each with the empty block that it goes into."""
    if not isinstance(part, Ending):
        if part.is_reasoning:
            return [
                (
                    {"type": "thinking", "thinking": "", "signature": ""},
                    {"type": "thinking_delta", "thinking": part.text},
                )
            ]
        return [_text(part.text)]
    pieces = []
    for call in part.tool_calls:
        block = {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": {}}
        pieces.append((block, {"type": "input_json_delta", "partial_json": call["function"]["arguments"]}))
    return pieces or [_text("")] * is_first


def _text(text: str) -> tuple[Json, Json]:
    return {"type": "text", "text": ""}, {"type": "text_delta", "text": text}


def _stop(ending: Ending) -> Json:
    trace = ending.trace
    if trace.finish_reason == "stop_string" and ending.finish_reason == "stop":
        return {"stop_reason": "stop_sequence", "stop_sequence": trace.stats.get("stop", trace.settings.stop[0])}
    return {"stop_reason": _STOP_REASONS[ending.finish_reason], "stop_sequence": None}
