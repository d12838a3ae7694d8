"""The text side of a generation: when it ends, and which characters each token brings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cftokens.base.errors import warn
from cftokens.records.trace import Step
from cftokens.text import replies
from cftokens.text.table import TextStream, TokenTable


@dataclass(frozen=True)
class Ending:
    """Why a text cannot go on after these tokens. It keeps no state, so drafts and proposals can ask too."""

    table: TokenTable
    stops: tuple[str, ...]
    #: How many tokens, from the first, no stop string ends.
    unstoppable: int
    strip_space: bool
    max_new_tokens: int
    room: int
    #: How the prompt began the model's turn.
    opening: str = ""

    def __call__(self, tokens: list[int]) -> str | None:
        if tokens[-1] in self.table.stop_ids:
            return "stop"
        if len(tokens) > self.unstoppable and any(self._stops_at(tokens, stop) for stop in self.stops):
            return "stop_string"
        if len(tokens) >= self.max_new_tokens:
            return "length"
        return "context" if len(tokens) >= self.room else None

    def _stops_at(self, tokens: list[int], stop: str) -> bool:
        """A stop string belongs to the reply, unless it names the end of the thinking."""
        if not self._completes(tokens, stop.encode()):
            return False
        table = self.table
        output = b"".join(table.pieces[token] or table.markers.get(token, "").encode() for token in tokens)
        parsed = replies.parse(output.decode(errors="replace"), self.opening)
        if parsed.reasoning is None or any(closer in stop for closer in replies.CLOSERS):
            return True
        return stop in parsed.reply

    def _completes(self, tokens: list[int], stop: bytes) -> bool:
        tail, at = self.table.pieces[tokens[-1]], len(tokens) - 1
        reach = len(tail) + len(stop) - 1
        while at and len(tail) <= reach:
            at -= 1
            tail = self.table.pieces[tokens[at]] + tail
        if self.strip_space and not at:
            tail = tail.removeprefix(b" ")
        return stop in tail[max(len(tail) - reach, 0) :]


class Writer:
    """Gives steps their text as they come. The text leaves out the stop string that ended it, but no forced text."""

    def __init__(
        self,
        table: TokenTable,
        stops: tuple[str, ...],
        strip_space: bool,
        forced_length: int,
        opening: str = "",
        tools: list[dict[str, Any]] | None = None,
    ) -> None:
        #: How the prompt began the model's turn.
        self.opening = opening
        self.opens_in_thought = not replies.parse("?", opening).reply
        self.steps: list[Step] = []
        self.text = ""
        #: The stop string that ended it.
        self.stop = ""
        self._table = table
        self._stops = stops
        self._tools = tools
        self._forced_length = forced_length
        self._stream = TextStream(strip_space)
        self._parts = replies.Stream(opening, tools)
        #: The text, with the markers that are special tokens.
        self._marked = ""
        #: How many characters of the text, and of the marked text, have been sent.
        self._text_sent = 0
        self._marked_sent = 0
        self._is_closed = False
        self._has_sent_all_parts = False

    def write(self, steps: Sequence[Step]) -> None:
        """`steps` are all the steps so far."""
        for step in steps[len(self.steps) :]:
            text = self._stream.feed(self._table.pieces[step.token_id])
            self.steps.append(replace(step, text=text, partial=self._stream.inside_character))
            self.text += text
            self._marked += self._marked_text(self.steps[-1])

    def parsed(self) -> replies.Parsed:
        """The output so far."""
        return replies.parse(self._marked, self.opening)

    def close(self, finish_reason: str) -> None:
        if finish_reason == "stop_string":
            last = len(self.text) - len(self.steps[-1].text)
            found = ((self.text.find(stop, max(last - len(stop) + 1, 0)), stop) for stop in self._stops)
            at, self.stop = min((one for one in found if one[0] >= 0), default=(len(self.text), ""))
            self._cut(max(at, self._forced_length))
        elif rest := self._stream.feed(b"", final=True):
            self.steps[-1] = replace(self.steps[-1], text=self.steps[-1].text + rest)
            self.text += rest
        self._stops = ()
        self._marked = "".join(map(self._marked_text, self.steps))
        self._is_closed = True
        if finish_reason == "stop" and self._tools and self._has_unread_call():
            warn(
                "The model wrote what looks like a tool call, but cftokens cannot read it. It is malformed, or in a"
                " form that cftokens does not know. It stays in the reply, and is not in `tool_calls`."
            )

    def unsent_text(self) -> str:
        """The text since the last call, short of anything that may yet become a stop string."""
        end = max(len(self.text) - self._unsettled(), self._text_sent)
        text = self.text[self._text_sent : end]
        self._text_sent = end
        return text

    def unsent_parts(self) -> list[str]:
        """Like `unsent_text`, but each piece is a `Thought` or else content. Markers and tool calls are left out."""
        if self._has_sent_all_parts:
            return []
        end = len(self._marked)
        unsettled = self._unsettled()
        for step in reversed(self.steps):
            if not unsettled:
                break
            held = min(len(step.text), unsettled)
            end -= held if step.text else len(self._marked_text(step))
            unsettled -= held
        parts = self._parts.feed(self._marked[self._marked_sent : end])
        self._marked_sent = max(end, self._marked_sent)
        if self._is_closed:
            parts += self._parts.close()
            self._has_sent_all_parts = True
        return parts

    def _has_unread_call(self) -> bool:
        split = replies.split_calls(replies.parse(self.opening + self._marked).reply, self._tools)
        return replies.looks_like_call(split.content)

    def _marked_text(self, step: Step) -> str:
        return step.text or self._table.markers.get(step.token_id, "")

    def _unsettled(self) -> int:
        """How many characters at the end of the text may yet become a stop string."""
        return max((n for stop in self._stops for n in range(len(stop)) if self.text.endswith(stop[:n])), default=0)

    def _cut(self, length: int) -> None:
        self.text = self.text[:length]
        for at, step in enumerate(self.steps):
            self.steps[at] = replace(step, text=step.text[:length])
            length -= len(self.steps[at].text)
