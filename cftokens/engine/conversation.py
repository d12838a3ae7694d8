"""From one turn of a conversation to the next."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from cftokens.records.trace import Trace
from cftokens.text import replies
from cftokens.text.chat_template import takes_tool_calls
from cftokens.text.prompt import Message, Prompt, PromptLike, messages_of
from cftokens.text.table import TokenTable


def turn_seed(seed: int, turn: int) -> int:
    """Each turn has noise of its own. Stored runs rely on this never changing."""
    digest = hashlib.blake2b(f"{seed}/turn/{turn}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 11 if turn else seed


def next_prompt(trace: Trace, message: PromptLike, table: TokenTable) -> Prompt:
    """The conversation so far, then the model's turn, and then `message`."""
    turn = _models_turn(trace, table)
    sent = _naming_their_calls(messages_of(message), trace.tool_calls)
    return replace(trace.prompt, messages=(*trace.prompt.messages, turn, *sent))


def _models_turn(trace: Trace, table: TokenTable) -> Message:
    """As the makers of thinking models advise, a turn loses its thinking, unless it called a tool."""
    prefill = replies.prefilled_reply(trace.prompt.prefill, trace.reasoning)
    if not (trace.tool_calls and takes_tool_calls(table, trace.prompt)):
        return Message("assistant", prefill + trace.reply)
    content = replies.split_calls(prefill + trace.reply, trace.prompt.tools).content
    extra: dict[str, Any] = {"tool_calls": copy.deepcopy(trace.tool_calls)}
    if trace.reasoning:
        extra["reasoning_content"] = trace.reasoning
        if not content:  # gpt-oss's template has its own name for it, and refuses it beside content
            extra["thinking"] = trace.reasoning
    return Message("assistant", content, extra)


def _naming_their_calls(messages: Sequence[Message], calls: list[dict[str, Any]]) -> Iterator[Message]:
    """Templates want a result's `tool_call_id`, or its `name`. A result without an id answers the first open call."""
    ids_given = [(message.extra or {}).get("tool_call_id") for message in messages]
    open_calls = [call for call in calls if call["id"] not in ids_given]
    for message, id in zip(messages, ids_given, strict=True):
        extra = message.extra or {}
        if id is None:
            fitting = [call for call in open_calls if extra.get("name") in (None, call["function"]["name"])]
        else:
            fitting = [call for call in calls if call["id"] == id]
        if message.role != "tool" or not fitting:
            yield message
            continue
        call = fitting[0]
        open_calls = [other for other in open_calls if other is not call]
        yield replace(message, extra={"tool_call_id": call["id"], "name": call["function"]["name"]} | extra)
