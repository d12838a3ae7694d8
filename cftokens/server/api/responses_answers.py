"""An `Answer` as the events of OpenAI's Responses API. The last one holds the whole response."""

import bisect
from collections.abc import AsyncIterator, Iterator
from typing import Any

from cftokens.server.api.answers import Answer
from cftokens.server.api.calls import Call
from cftokens.server.api.chat_answers import Delta, Ending, deltas

Json = dict[str, Any]

#: A response repeats these parameters of its request. Here are their defaults.
_REPEATED: Json = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}}
_REPEATED |= dict.fromkeys(("instructions", "temperature", "top_p", "max_output_tokens", "previous_response_id"))
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


async def events(given: Json, call: Call, answer: Answer) -> AsyncIterator[Json]:
    response = {name: usual if given.get(name) is None else given[name] for name, usual in _REPEATED.items()}
    response |= {"id": answer.id, "object": "response", "created_at": answer.created, "model": answer.model}
    response |= {"status": "in_progress", "error": None, "incomplete_details": None, "output": [], "usage": None}
    yield {"type": "response.created", "response": response}
    yield {"type": "response.in_progress", "response": response}
    output = _Output(answer.id)
    async for part in deltas(call, answer):
        for event in output.add(part) if isinstance(part, Delta) else output.end(part):
            yield event
        if isinstance(part, Ending):
            cause = _INCOMPLETE.get(part.finish_reason)
            status = "incomplete" if cause else "completed"
            ending = {"status": status, "incomplete_details": cause and {"reason": cause}, "usage": _usage(part)}
            yield {"type": f"response.{status}", "response": response | ending | {"output": output.items}}


class _Output:
    """The items of a response. Each method gives the events that tell of its change."""

    def __init__(self, id: str) -> None:
        #: Those that are done.
        self.items: list[Json] = []
        self._id = id
        #: Of the item under way: whether it is thinking, and its text so far.
        self._is_reasoning: bool | None = None
        self._text = ""

    def add(self, delta: Delta) -> Iterator[Json]:
        if delta.is_reasoning != self._is_reasoning:
            yield from self._close()
            self._is_reasoning, self._text = delta.is_reasoning, ""
            yield self._event("output_item.added", item=self._item("in_progress", []))
            yield self._event("content_part.added", part=self._part(), **self._place)
        self._text += delta.text
        yield self._event(f"{self._part()['type']}.delta", delta=delta.text, logprobs=[], **self._place)

    def end(self, ending: Ending) -> Iterator[Json]:
        if self._is_reasoning is None and not ending.tool_calls:  # clients expect a message, even an empty one
            yield from self.add(Delta(False, ""))
        yield from self._close()
        for call in ending.tool_calls:
            name, arguments, id = call["function"]["name"], call["function"]["arguments"], f"fc_{call['id']}"
            item = {"type": "function_call", "id": id, "call_id": call["id"], "name": name}
            yield self._event("output_item.added", item=item | {"arguments": "", "status": "in_progress"})
            yield self._event("function_call_arguments.delta", item_id=id, delta=arguments)
            yield self._event("function_call_arguments.done", item_id=id, name=name, arguments=arguments)
            yield self._done(item | {"arguments": arguments, "status": "completed"})

    def _close(self) -> Iterator[Json]:
        if self._is_reasoning is not None:
            part = self._part()
            yield self._event(f"{part['type']}.done", text=self._text, logprobs=[], **self._place)
            yield self._event("content_part.done", part=part, **self._place)
            yield self._done(self._item("completed", [part]))

    def _done(self, item: Json) -> Json:
        event = self._event("output_item.done", item=item)
        self.items.append(item)
        return event

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "output_index": len(self.items), **fields}

    @property
    def _place(self) -> Json:
        return {"item_id": f"{'rs' if self._is_reasoning else 'msg'}_{self._id}_{len(self.items)}", "content_index": 0}

    def _item(self, status: str, content: list[Json]) -> Json:
        kind: Json = (
            {"type": "reasoning", "summary": []} if self._is_reasoning else {"type": "message", "role": "assistant"}
        )
        return kind | {"id": self._place["item_id"], "status": status, "content": content}

    def _part(self) -> Json:
        if self._is_reasoning:
            return {"type": "reasoning_text", "text": self._text}
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": []}


def _usage(ending: Ending) -> Json:
    trace = ending.trace
    read, written = trace.token_counts
    thought = bisect.bisect_left(trace.offsets[:-1], trace.reply_start)
    return {
        "input_tokens": read,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": thought},
        "total_tokens": read + written,
    }
