"""The protocols. An object of each stands for one request: it reads the call, and writes the answer in its own form."""

import abc
from collections import OrderedDict
from collections.abc import AsyncIterator
from typing import Any

import orjson

from cftokens.server.api import chat_answers, messages_answers, responses_answers, responses_requests
from cftokens.server.api.answers import Answer
from cftokens.server.api.bodies import typed
from cftokens.server.api.calls import Call, chat_call, completion_call
from cftokens.server.api.messages_requests import messages_call, wants_thinking
from cftokens.server.api.refusals import Refusal

Json = dict[str, Any]

#: A server remembers the latest conversations that fit in so many bytes.
MAX_REMEMBERED_BYTES = 256 * 2**20


class Exchange(abc.ABC):
    call: Call

    @abc.abstractmethod
    def events(self, answer: Answer) -> AsyncIterator[Json]: ...

    @abc.abstractmethod
    async def whole(self, answer: Answer) -> Json: ...

    @abc.abstractmethod
    def error_event(self, refusal: Refusal) -> Json: ...

    async def lines(self, answer: Answer) -> AsyncIterator[bytes]:
        """Server-sent events. The status has been sent by now, so an error becomes an event too."""
        try:
            async for event in self.events(answer):
                yield self.line(event)
        except Exception as error:
            yield self.line(self.error_event(Refusal.of(error)))

    def line(self, event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), orjson.dumps(event))


class Completions(Exchange):
    def __init__(self, given: Json, is_chat: bool) -> None:
        self.call = chat_call(given) if is_chat else completion_call(given)

    def events(self, answer: Answer) -> AsyncIterator[Json]:
        return chat_answers.chunks(self.call, answer)

    async def whole(self, answer: Answer) -> Json:
        return await chat_answers.whole(self.call, answer)

    def error_event(self, refusal: Refusal) -> Json:
        return refusal.body()

    async def lines(self, answer: Answer) -> AsyncIterator[bytes]:
        async for line in super().lines(answer):
            yield line
        yield b"data: [DONE]\n\n"

    def line(self, event: Json) -> bytes:
        return b"data: %b\n\n" % orjson.dumps(event)


class Conversations:
    """What a request can go on from, by the id of its last reply."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, bytes] = OrderedDict()
        self._size = 0

    def keep(self, id: str, conversation: Any) -> None:
        self._size -= len(self._kept.pop(id, b""))
        self._kept[id] = orjson.dumps(conversation)
        self._size += len(self._kept[id])
        while self._size > MAX_REMEMBERED_BYTES:
            self._size -= len(self._kept.popitem(last=False)[1])

    def named(self, id: Any, param: str) -> Any:
        if typed(id, str, param) not in self._kept:
            message = f"The reply that `{param}` names is not known. Send the whole conversation."
            raise Refusal(400, message, param, "previous_response_not_found")
        return orjson.loads(self._kept[id])


class Responses(Exchange):
    def __init__(self, given: Json, conversations: Conversations) -> None:
        self._given = given
        self._conversations = conversations
        self._events_sent = 0
        previous = given.get("previous_response_id")
        self._messages = conversations.named(previous, "previous_response_id") if previous else []
        self._messages += responses_requests.messages_of(given.get("input"))
        self.call = chat_call(responses_requests.chat_body(given, self._messages))

    async def events(self, answer: Answer) -> AsyncIterator[Json]:
        async for event in responses_answers.events(self._given, self.call, answer):
            output = event.get("response", {}).get("output")
            if output and self._given.get("store") is not False:
                self._conversations.keep(answer.id, self._messages + responses_requests.messages_of(output))
            yield event

    async def whole(self, answer: Answer) -> Json:
        events = [event async for event in self.events(answer)]
        return events[-1]["response"]

    def error_event(self, refusal: Refusal) -> Json:
        return refusal.body()["error"] | refusal.body() | {"type": "error"}

    def line(self, event: Json) -> bytes:
        self._events_sent += 1
        return super().line(event | {"sequence_number": self._events_sent - 1})


class Messages(Exchange):
    def __init__(self, given: Json, conversations: Conversations) -> None:
        """The server holds the conversation of a `thread`, with its system prompt and its tools."""
        thread = typed(given.get("thread") or {}, Json, "thread")
        if thread.get("type") == "continue":
            earlier = conversations.named(thread.get("previous_message_id"), "thread.previous_message_id")
            new = typed(given.get("messages"), list[Json], "messages")
            given = earlier | given | {"messages": earlier["messages"] + new}
        self.call = messages_call(given)
        self._given = given
        self._conversations = conversations
        self._message: Json = {}

    async def events(self, answer: Answer) -> AsyncIterator[Json]:
        given = self._given
        async for event in messages_answers.events(self.call, answer, wants_thinking(given)):
            messages_answers.add_event(self._message, event)
            if event["type"] == "message_stop" and given.get("thread"):
                messages = [*given["messages"], {"role": "assistant", "content": self._message["content"]}]
                held = {"system": given.get("system"), "tools": given.get("tools"), "messages": messages}
                self._conversations.keep(answer.id, held)
            yield event

    async def whole(self, answer: Answer) -> Json:
        async for _ in self.events(answer):
            pass
        return self._message

    def error_event(self, refusal: Refusal) -> Json:
        return messages_answers.error_body(refusal)
