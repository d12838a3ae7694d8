"""The one parser of a model's output, which splits it into thinking, content and tool calls.

The texts here have their markers spelled out, special tokens too.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

OPENERS, CLOSERS = ("<think>", "[THINK]"), ("</think>", "[/THINK]")
#: What a model writes around its thoughts and its tool calls. In its own turns, these are tokens and not text.
MARKERS = re.compile(
    r"</?(?:think|tool_call)>|\[(?:/?THINK|TOOL_CALLS|ARGS)\]|<\|(?:channel|message|start|end|constrain|python_tag)\|>"
)
_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_TAGS = re.compile("|".join(map(re.escape, OPENERS + CLOSERS)))
# What lies between a thought and the reply. Special tokens leave only the words around them in a text.
_CLOSING = re.compile(rf"\s*(?:{MARKERS.pattern}|assistant(?=final|<\|)|(?<=assistant)final|(?<=\|>)final|\s)*")


class Thought(str):
    """A piece of streamed text that belongs to the thinking."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    #: Why the call could not be read, if it could not.
    error: str | None = None


@dataclass(frozen=True)
class Parsed:
    #: None if the model did not think.
    reasoning: str | None
    #: All that follows the thinking, with any tool calls as the model wrote them.
    reply: str

    @property
    def is_thinking(self) -> bool:
        """Whether the output so far ends inside its thought."""
        return self.reasoning is not None and not self.reply

    @property
    def content(self) -> str:
        """The reply without its tool calls."""
        return _CALL.sub("", self.reply)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [_tool_call(body) for body in _CALL.findall(self.reply)]


def parse(output: str, opening: str = "") -> Parsed:
    """`opening` is how the prompt began the model's turn. It is left out of the result."""
    reasoning, reply = _parts(opening + output)
    given_reasoning, given_reply = _parts(opening)
    if reasoning and given_reasoning:
        reasoning = reasoning.removeprefix(given_reasoning)
    return Parsed(reasoning, reply.removeprefix(given_reply))


def _tool_call(body: str) -> ToolCall:
    try:
        return msgspec.json.decode(body, type=ToolCall)
    except msgspec.DecodeError:
        return ToolCall("unknown", error='A call is JSON like {"name": ..., "arguments": {...}}.')


def opening_of(prompt_end: str, prefill: str) -> str:
    """A template may open the thought itself."""
    before = prompt_end.removesuffix(prefill).rstrip()
    return next((opener for opener in OPENERS if before.endswith(opener)), "") + prefill


def reply_start(text: str, reasoning: str | None, reply: str) -> int:
    """Where the reply begins in a trace's `text`, which may lack the markers."""
    if reasoning is None or not reply:
        return 0 if reasoning is None else len(text)
    if text.endswith(reply):
        return len(text) - len(reply)
    end = reasoning[-80:]
    closing = _CLOSING.match(text, max(text.find(end, len(reasoning) - len(end)), 0) + len(end))
    return closing.end() if closing else 0


def _parts(text: str) -> tuple[str | None, str]:
    if "<|channel|>" in text[:80]:
        return _channels(text)
    end = max((text.rfind(closer) + len(closer) for closer in CLOSERS if closer in text), default=0)
    if text[end:].lstrip().startswith(OPENERS):  # it was cut off in a thought
        end = len(text)
    return (_TAGS.sub("", text[:end]).strip(), text[end:].lstrip()) if end else (None, text)


def _channels(text: str) -> tuple[str | None, str]:
    """gpt-oss thinks on the channel `analysis`. A message to a tool keeps its header."""
    thoughts, replies = [], []
    for part in text.split("<|channel|>")[1:]:
        message = re.split(r"<\|(?:end|return|call)\|>", part)[0]
        header, _, body = message.partition("<|message|>")
        if "to=" in header:
            replies.append("<|channel|>" + message)
        elif "analysis".startswith(header.strip()):
            thoughts.append(body.strip())
        else:
            replies.append(body)
    return "\n\n".join(thoughts) if thoughts else None, "\n\n".join(replies)
