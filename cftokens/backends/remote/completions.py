"""A server's answer in OpenAI's form, and the reply that it holds."""

from typing import Annotated, Any

import msgspec
import orjson

from cftokens.backends.protocol import Reply, ReplyRequest
from cftokens.records.trace import NO_ID, Rival, Step
from cftokens.text import replies
from cftokens.text.table import TextStream

_ENDED = ("stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence")
_FAILED = ("error", "abort")


class _Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(msgspec.Struct):
    function: _Function


class _Message(msgspec.Struct):
    content: str | None = None
    refusal: str | None = None
    #: Servers have two names for the thinking.
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Token(msgspec.Struct):
    token: str
    logprob: float | None = None
    data: list[Annotated[int, msgspec.Meta(ge=0, le=255)]] | None = msgspec.field(default=None, name="bytes")
    top_logprobs: list["_Token"] | None = None


class _Logprobs(msgspec.Struct):
    content: list[_Token] | None = None
    # The form of /completions.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None


class _Choice(msgspec.Struct):
    message: _Message | None = None
    text: str | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None

    def __post_init__(self) -> None:
        if self.finish_reason in _FAILED:
            raise ValueError(f"the reply ended in {self.finish_reason}")
        if self.message is None and self.text is None and self.finish_reason != "content_filter":
            raise ValueError("the reply is missing")


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Completion(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    model: str | None = None
    usage: _Usage | None = None


#: Some servers say so with an error.
FILTERED = Completion([_Choice(finish_reason="content_filter")])


def reply_of(completion: Completion, request: ReplyRequest) -> Reply:
    choice, usage = completion.choices[0], completion.usage or _Usage()
    message = choice.message or _Message(choice.text)
    calls = [replies.ToolCall(call.function.name, _arguments(call.function)) for call in message.tool_calls or ()]
    content = message.content or message.refusal or ""
    reply = "\n".join(filter(None, [content, *map(_written, calls)]))
    reasoning = message.reasoning_content or message.reasoning
    if reasoning:
        text, parsed = f"<think>{reasoning}</think>{reply}", replies.Parsed(reasoning.strip(), reply)
    else:
        text, parsed = reply, replies.parse(reply)
    stats = {"prompt_tokens": usage.prompt_tokens, "tokens": usage.completion_tokens, "model": completion.model}
    reason = _finish_reason(choice.finish_reason, usage.completion_tokens, request.limit)
    if reason == "stop" and parsed.is_thinking and request.settings.stop:
        reason = "stop_string"  # a server looks for it in the thinking too
    given = {name: value for name, value in stats.items() if value is not None}
    return Reply(text, _steps(text, choice.logprobs), parsed, calls, reason, given)


def _finish_reason(given: str | None, tokens: int | None, limit: int) -> str:
    if given in _ENDED:
        return "stop"
    if given == "content_filter":
        return "filtered"
    # Some servers leave one token out of their count.
    return "length" if given == "length" and tokens is not None and tokens >= limit - 1 else "cut_short"


def _arguments(function: _Function) -> str:
    arguments = function.arguments or {}
    return arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()


def _written(call: replies.ToolCall) -> str:
    """In Hermes' form, which our parser and our scorers read."""
    name = orjson.dumps(call.name).decode()
    return f'<tool_call>\n{{"name": {name}, "arguments": {call.arguments}}}\n</tool_call>'


def _steps(text: str, logprobs: _Logprobs | None) -> list[Step]:
    """A step for each token, if the server lists the tokens of this very text. Otherwise the text is one step."""
    logprobs = logprobs or _Logprobs()
    tokens = logprobs.content or list(map(_Token, logprobs.tokens or (), logprobs.token_logprobs or ()))
    stream, steps = TextStream(strip_space=False), []
    for index, token in enumerate(tokens):
        piece = stream.feed(token.token.encode() if token.data is None else bytes(token.data))
        best = tuple(Rival(NO_ID, one.token, one.logprob, None) for one in token.top_logprobs or ())
        steps.append(
            Step(
                NO_ID, piece, index, token.logprob, None, None, None, partial=stream.inside_character, top_logprobs=best
            )
        )
    for kept in (steps, steps[:-1]):  # the last may be a stop token, spelled out
        if "".join(step.text for step in kept) == text:
            return kept
    return [Step(NO_ID, text, 0, None, None, None, None)] if text else []
