"""An `Answer` in the forms of chat completions: as one object, or as the chunks of a stream."""

from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from cftokens.records.question import Question
from cftokens.records.trace import CUT_OFF, NOISE_VERSION, Trace
from cftokens.server.api.answers import Answer, Finished, Piece
from cftokens.server.api.calls import Call

Json = dict[str, Any]


def model(name: str, coupling: str | None) -> Json:
    """With the `coupling` of its texts, a client of ours can tell that they share its noise."""
    noise = coupling and {"cftokens": {"coupling": coupling, "noise_version": NOISE_VERSION}}
    return {"id": name, "object": "model", "created": 0, "owned_by": "cftokens", **(noise or {})}


async def whole(call: Call, answer: Answer) -> Json:
    finished = [event async for event in answer.events if isinstance(event, Finished)]
    finished.sort(key=lambda one: one.choice)
    choices = []
    for one in finished:
        question = call.questions[one.choice]
        said = {"message": message_of(one.trace, question)} if call.is_chat else {"text": one.trace.text}
        choices.append(_last_choice(call, one) | said)
    kind = "chat.completion" if call.is_chat else "text_completion"
    return _head(answer, kind) | {"choices": choices, "usage": _usage(call, finished)}


async def chunks(call: Call, answer: Answer) -> AsyncIterator[Json]:
    head = _head(answer, "chat.completion.chunk" if call.is_chat else "text_completion")
    streams = [_ChoiceStream(call, choice) for choice in range(len(call.questions))]
    finished = []
    if call.is_chat:
        for stream in streams:
            yield head | {"choices": [stream.opening()]}
    async for event in answer.events:
        if isinstance(event, Piece):
            yield head | {"choices": [streams[event.choice].piece(event.reasoning, event.content)]}
            continue
        finished.append(event)
        for choice in streams[event.choice].closing(event):
            yield head | {"choices": [choice]}
    if call.streams_usage:
        yield head | {"choices": [], "usage": _usage(call, finished)}


class Delta(NamedTuple):
    """More of a reply's thinking or of its text."""

    is_reasoning: bool
    text: str


class Ending(NamedTuple):
    trace: Trace
    tool_calls: list[Json]
    #: As in a chat completion.
    finish_reason: str


async def deltas(call: Call, answer: Answer) -> AsyncIterator[Delta | Ending]:
    """The one choice of a call, for another protocol to put in its own form."""
    stream = _ChoiceStream(call, 0)
    async for event in answer.events:
        choices = [stream.piece(event.reasoning, event.content)] if isinstance(event, Piece) else stream.closing(event)
        for choice in choices:
            for name in ("reasoning_content", "content"):
                if choice["delta"].get(name):
                    yield Delta(name != "content", choice["delta"][name])
        if isinstance(event, Finished):
            yield Ending(event.trace, _tool_calls(event.trace, call.questions[0]), choices[-1]["finish_reason"])


def message_of(trace: Trace, question: Question) -> Json:
    """Where the client offered no tool, whatever looks like a call is left in the content."""
    message: Json = {"role": "assistant", "content": trace.reply, "refusal": None}
    if trace.reasoning is not None:
        message["reasoning_content"] = trace.reasoning
    calls = _tool_calls(trace, question)
    if calls:
        message["content"] = trace.content or None
        message["tool_calls"] = calls
    return message


class _ChoiceStream:
    """The chunks of one choice. It knows what it has sent, so the last chunks can make up the rest."""

    def __init__(self, call: Call, choice: int) -> None:
        self._call = call
        self._choice = choice
        self._reasoning = ""
        self._content = ""

    def opening(self) -> Json:
        return self._choice_with({"delta": {"role": "assistant", "content": ""}})

    def piece(self, reasoning: str, content: str) -> Json:
        self._reasoning += reasoning
        self._content += content
        if not self._call.is_chat:
            return self._choice_with({"text": content})
        delta = {"reasoning_content": reasoning, "content": content}
        return self._choice_with({"delta": {name: text for name, text in delta.items() if text}})

    def closing(self, finished: Finished) -> list[Json]:
        last = _last_choice(self._call, finished)
        if not self._call.is_chat:
            return [last | {"text": _rest(finished.trace.text, self._content)}]
        message = message_of(finished.trace, self._call.questions[self._choice])
        reasoning = _rest(message.get("reasoning_content"), self._reasoning)
        content = _rest(message["content"], self._content)
        choices = [self.piece(reasoning, content)] if reasoning or content else []
        for number, call in enumerate(message.get("tool_calls", ())):
            choices.append(self._choice_with({"delta": {"tool_calls": [{"index": number, **call}]}}))
        return [*choices, last | {"delta": {}}]

    def _choice_with(self, said: Json) -> Json:
        return {"index": self._choice, "logprobs": None, "finish_reason": None} | said


def _rest(text: str | None, sent: str) -> str:
    """What has not been sent of a text. More may have gone out before its start, such as a thought with no opener."""
    text = text or ""
    lengths = range(min(len(text), len(sent)), -1, -1)
    overlap = next(length for length in lengths if sent.endswith(text[:length]))
    return text[overlap:]


def _head(answer: Answer, kind: str) -> Json:
    return {"id": answer.id, "object": kind, "created": answer.created, "model": answer.model}


def _tool_calls(trace: Trace, question: Question) -> list[Json]:
    if not question.prompt.tools:
        return []
    calls = list(trace.tool_calls)
    return calls if question.may_call_several else calls[:1]


def _last_choice(call: Call, finished: Finished) -> Json:
    """A choice, short of what it says."""
    does_not_fit = finished.trace.finish_reason == "stop" and finished.trace.stats.get("incomplete")
    if finished.trace.finish_reason == "filtered":
        reason = "content_filter"
    elif finished.trace.finish_reason in CUT_OFF or does_not_fit:  # a client then trusts no format
        reason = "length"
    elif _tool_calls(finished.trace, call.questions[finished.choice]):
        reason = "tool_calls"
    else:
        reason = "stop"
    logprobs = None
    if finished.logprobs is not None:
        logprobs = {"content": finished.logprobs} if call.is_chat else _completion_logprobs(finished)
    return {"index": finished.choice, "logprobs": logprobs, "finish_reason": reason}


def _completion_logprobs(finished: Finished) -> Json:
    entries = finished.logprobs or []
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [
            {one["token"]: one["logprob"] for one in (*entry["top_logprobs"], entry)} for entry in entries
        ],
        "text_offset": finished.trace.offsets[: len(entries)],
    }


def _usage(call: Call, finished: list[Finished]) -> Json:
    """A prompt counts once, however many choices it has."""
    read = sum(one.trace.token_counts[0] for one in finished if one.choice % call.n == 0)
    written = sum(one.trace.token_counts[1] for one in finished)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
