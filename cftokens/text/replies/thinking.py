"""Where a model's thinking ends and its reply begins."""

import re
from dataclasses import dataclass

from cftokens.text.replies.markers import (
    CALL_OPENERS,
    CHANNEL,
    CLOSERS,
    MARKERS,
    MESSAGE,
    MESSAGE_ENDS,
    OPENERS,
    any_of,
)

_OPENER = any_of(OPENERS)
_CLOSER = any_of(CLOSERS)
_MESSAGE_END = any_of(MESSAGE_ENDS)
_NEXT_OPENER = re.compile(rf"\s*(?:{_OPENER.pattern})")
_RECIPIENT = re.compile(r"to=[^\s<]+")
# How a turn of gpt-oss begins, and what may yet become such a beginning.
_FIRST_HEADER = re.compile(r"\s*(?:<\|start\|>assistant\s*)?(?:to=[^\s<]+\s*)?<\|channel\|>")
_FIRST_RECIPIENT = re.compile(r"to=[^\s<]*\s*")
_JSON_START = re.compile(r'\A\s*"|[{\[]\s*"')
# What lies between a thought and the reply. Special tokens leave only the words around them in a text.
_CLOSING = re.compile(rf"\s*(?:{MARKERS.pattern}|assistant(?=final|<\|)|(?<=assistant)final|(?<=\|>)final|\s)*")


@dataclass(frozen=True)
class Parsed:
    #: None if the model did not think.
    reasoning: str | None
    #: All that follows the thinking, with any tool calls as the model wrote them.
    reply: str

    @property
    def is_thinking(self) -> bool:
        """Whether the output so far is all thinking."""
        return self.reasoning is not None and not self.reply


def parse(output: str, opening: str = "") -> Parsed:
    """`opening` is how the prompt began the model's turn. It is left out of the result."""
    whole = _split(opening + output)
    given = _split(opening)
    reasoning = whole.reasoning
    if reasoning and given.reasoning:
        reasoning = reasoning.removeprefix(given.reasoning)
    return Parsed(reasoning, whole.reply.removeprefix(given.reply))


def has_channels(text: str) -> bool:
    return bool(_FIRST_HEADER.match(text))


def may_become_opener(text: str) -> bool:
    """Whether more characters could make this the start of a thought, or of a header of gpt-oss."""
    start = text.lstrip().removeprefix("<|start|>assistant").lstrip()
    recipient = _FIRST_RECIPIENT.match(start)
    if recipient:
        start = start[recipient.end() :]
    beginnings = (*OPENERS, CHANNEL, "<|start|>assistant", "to=")
    return any(len(start) < len(beginning) and beginning.startswith(start) for beginning in beginnings)


def opening_of(prompt_end: str, prefill: str) -> str:
    """How a prompt begins the model's turn: with its prefill, and before that the template may open a thought."""
    before = prompt_end.removesuffix(prefill).rstrip()
    return next((opener for opener in OPENERS if before.endswith(opener)), "") + prefill


def prefilled_reply(prefill: str, reasoning: str | None) -> str:
    """The part of a prefill that began the reply, given what the model then thought."""
    given = _split(prefill)
    if reasoning is not None and given.reasoning is None:
        return ""  # the prefill lay inside a thought that the template opened
    return given.reply


def reply_start(text: str, reasoning: str | None, reply: str) -> int:
    """Where the reply begins in a trace's `text`, which may lack the markers."""
    if reasoning is None:
        return 0
    if text.endswith(reply):
        return len(text) - len(reply)
    last_words = reasoning[-80:]
    found = text.find(last_words, len(reasoning) - len(last_words))
    closing = _CLOSING.match(text, max(found, 0) + len(last_words))
    return closing.end() if closing else 0


def _split(text: str) -> Parsed:
    if has_channels(text) or CHANNEL in text[:80]:
        return _split_channels(text)
    end = _end_of_thoughts(text)
    if not end:
        return Parsed(None, text)
    reasoning = _CLOSER.sub("", _OPENER.sub("", text[:end]))
    return Parsed(reasoning.strip(), text[end:].lstrip())


def _end_of_thoughts(text: str) -> int:
    """One thought may follow another. Once the reply has begun, a marker is only something that it speaks of."""
    end = 0
    while opener := _NEXT_OPENER.match(text, end):
        closer = _CLOSER.search(text, opener.end())
        if closer is None:
            return len(text)  # it was cut off in a thought
        end = closer.end()
    return end or _end_of_unopened_thought(text)


def _end_of_unopened_thought(text: str) -> int:
    """A model may leave out the opener, or a prompt that we do not have may have held it."""
    closer = _CLOSER.search(text)
    if closer is None:
        return 0
    before = text[: closer.start()]
    opener = _OPENER.search(before)
    opens_within_a_line = opener and before[opener.start() - 1] != "\n"
    if opens_within_a_line or before.endswith("`"):
        return 0  # as in "Put it between <think> and </think>."
    return 0 if _ends_inside_data(before) else closer.end()


def _ends_inside_data(text: str) -> bool:
    """Whether it stops in a call of a tool, or in a string of JSON."""
    quotes = re.sub(r"\\.", "", text).count('"')
    return any(opener in text for opener in CALL_OPENERS) or (quotes % 2 == 1 and bool(_JSON_START.search(text)))


def _split_channels(text: str) -> Parsed:
    """gpt-oss thinks on the channel `analysis`. A message to a tool keeps its header, with the tool's name last."""
    thoughts = []
    replies = []
    before, *parts = text.split(CHANNEL)
    for part in parts:
        message, *after = _MESSAGE_END.split(part)
        header, marker, body = message.partition(MESSAGE)
        recipient = _RECIPIENT.search(before)
        if recipient:
            header = f"{header} {recipient[0]}"
        if "to=" in header:
            replies.append(CHANNEL + header + marker + body)
        elif "analysis".startswith(header.strip()):
            thoughts.append(body.strip())
        else:
            replies.append(body)
        before = after[-1] if after else ""
    return Parsed("\n\n".join(thoughts) if thoughts else None, "\n\n".join(replies))
