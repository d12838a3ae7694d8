"""An output's thinking and content, piece by piece while it is written."""

from collections.abc import Callable

from cftokens.text.replies.calls import Tools, split_calls
from cftokens.text.replies.markers import CALL_OPENERS, CLOSERS, MESSAGE, MESSAGE_ENDS, OPENERS, any_of
from cftokens.text.replies.thinking import has_channels, may_become_opener, parse


class Thought(str):
    """A piece of streamed text that belongs to the thinking."""


class Stream:
    """Passes on text as soon as its part is certain, so that the pieces add up to what `parse` and `split_calls` give.

    From the first tool call on, the rest waits for `close`. So does anything unusual, such as a second thought.
    One thing cannot be known in time: a thought that nothing opened. It goes out as content.
    """

    def __init__(self, opening: str = "", tools: Tools = None) -> None:
        self._opening = opening
        self._tools = tools
        self._given = parse(opening)
        self._output: list[str] = []
        #: What has come, and has not been passed on.
        self._waiting = opening
        #: Reads what is waiting. It returns the next reader, or None while it needs more text.
        self._reader: Callable[[], Callable | None] = self._read_start
        self._in_channels = False
        self._has_thought = False
        self._has_replied = False
        #: The thinking and the reply that are certain so far, with the part of each that the opening holds.
        self._reasoning = ""
        self._reply = ""

    def feed(self, text: str) -> list[str]:
        """Each piece is a `Thought`, or else content."""
        reasoning_sent = max(len(self._reasoning), len(self._given.reasoning or ""))
        reply_sent = max(len(self._reply), len(self._given.reply))
        self._output.append(text)
        self._waiting += text
        while next_reader := self._reader():
            self._reader = next_reader
        return _pieces(self._reasoning[reasoning_sent:], self._reply[reply_sent:])

    def close(self) -> list[str]:
        """The pieces that were held back."""
        parsed = parse("".join(self._output), self._opening)
        content = split_calls(parsed.reply, self._tools, self._given.reply).content
        reasoning_sent = self._reasoning[len(self._given.reasoning or "") :]
        content_sent = self._reply[len(self._given.reply) :]
        if not content.startswith(content_sent):
            return _pieces("", self._waiting)
        return _pieces((parsed.reasoning or "")[len(reasoning_sent) :], content[len(content_sent) :])

    def _read_start(self) -> Callable | None:
        start = self._waiting.lstrip()
        if has_channels(start):
            self._in_channels = True
            return self._wait if self._has_thought else self._read_header
        if may_become_opener(start) or any(closer.startswith(start) for closer in CLOSERS):
            return None
        if start.startswith(CLOSERS):
            return self._wait
        for opener in OPENERS:
            if start.startswith(opener):
                self._waiting = start.removeprefix(opener)
                return self._begin_thought()
        if self._has_thought:
            self._waiting = start
        return self._begin_reply()

    def _read_header(self) -> Callable | None:
        header, marker, self._waiting = self._waiting.partition(MESSAGE)
        if not marker:
            self._waiting = header
            return None
        if "to=" in header:
            return self._wait
        return self._begin_thought() if header.rstrip().endswith("analysis") else self._begin_reply()

    def _begin_thought(self) -> Callable:
        if self._has_thought:
            return self._wait
        self._has_thought = True
        return self._read_thought

    def _begin_reply(self) -> Callable:
        if self._has_replied:
            return self._wait
        self._has_replied = True
        return self._read_reply

    def _read_thought(self) -> Callable | None:
        if not self._reasoning:
            self._waiting = self._waiting.lstrip()
        ends = MESSAGE_ENDS if self._in_channels else CLOSERS
        text, marker = self._take_until((*ends, *OPENERS))
        self._reasoning += text
        if marker is None:
            return None
        if marker not in ends:
            return self._wait
        self._waiting = self._waiting.partition(marker)[2]
        return self._read_header if self._in_channels else self._read_start

    def _read_reply(self) -> Callable | None:
        if self._tools and not self._reply and self._waiting.lstrip().startswith(("{", "[")):
            return self._wait  # it may be a call of Llama 3, which has no marker
        ends = MESSAGE_ENDS if self._in_channels else ()
        text, marker = self._take_until((*CALL_OPENERS, *ends))
        self._reply += text
        return None if marker is None else self._wait

    def _wait(self) -> None:
        """Nothing more is passed on before the end."""

    def _take_until(self, markers: tuple[str, ...]) -> tuple[str, str | None]:
        """The waiting text before the first of these markers, and that marker if it has come.

        What may become a marker goes on waiting. So do the spaces before it, since a part does not end in spaces.
        """
        found = any_of(markers).search(self._waiting)
        end = found.start() if found else _start_of_unfinished(self._waiting, markers)
        text = self._waiting[:end].rstrip()
        self._waiting = self._waiting[len(text) :]
        return text, found[0] if found else None


def _start_of_unfinished(text: str, markers: tuple[str, ...]) -> int:
    longest = max(map(len, markers))
    for start in range(max(len(text) - longest, 0), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)


def _pieces(reasoning: str, content: str) -> list[str]:
    return [piece for piece in (Thought(reasoning), content) if piece]
