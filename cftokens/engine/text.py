"""The text side of a generation: when it ends, and which characters each token brings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cftokens.core import replies
from cftokens.core.trace import Step
from cftokens.vocabulary.table import TextStream, TokenTable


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

    def __call__(self, tokens: list[int]) -> str | None:
        if tokens[-1] in self.table.stop_ids:
            return "stop"
        if len(tokens) > self.unstoppable and any(self._completes(tokens, stop.encode()) for stop in self.stops):
            return "stop_string"
        if len(tokens) >= self.max_new_tokens:
            return "length"
        return "context" if len(tokens) >= self.room else None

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
        self, table: TokenTable, stops: tuple[str, ...], strip_space: bool, forced_length: int, opening: str = ""
    ) -> None:
        self._forced_length, self._opening = forced_length, opening
        self.opens_in_thought = not replies.parse("?", opening).reply
        self._table, self._stops, self._stream = table, stops, TextStream(strip_space)
        self.steps: list[Step] = []
        self.text = self._marked = ""  # the second has the markers that are special tokens
        self._told = 0

    def write(self, steps: Sequence[Step]) -> None:
        """`steps` are all the steps so far."""
        for step in steps[len(self.steps) :]:
            text = self._stream.feed(self._table.pieces[step.token_id])
            self.steps.append(replace(step, text=text, partial=self._stream.inside_character))
            self.text += text
            self._marked += text or self._table.markers.get(step.token_id, "")

    def parsed(self) -> replies.Parsed:
        """The output so far."""
        return replies.parse(self._marked, self._opening)

    def close(self, finish_reason: str) -> None:
        if finish_reason == "stop_string":
            last = len(self.text) - len(self.steps[-1].text)
            found = (self.text.find(stop, max(last - len(stop) + 1, 0)) for stop in self._stops)
            self._cut(max(min((at for at in found if at >= 0), default=len(self.text)), self._forced_length))
        elif rest := self._stream.feed(b"", final=True):
            self.steps[-1] = replace(self.steps[-1], text=self.steps[-1].text + rest)
            self.text += rest
        self._stops = ()
        self._marked = "".join(step.text or self._table.markers.get(step.token_id, "") for step in self.steps)

    def unsent_text(self) -> str:
        """The text since the last call, short of anything that may yet become a stop string."""
        starts = (n for stop in self._stops for n in range(len(stop)) if self.text.endswith(stop[:n]))
        end = max(len(self.text) - max(starts, default=0), self._told)
        text, self._told = self.text[self._told : end], end
        return text

    def _cut(self, length: int) -> None:
        self.text = self.text[:length]
        for at, step in enumerate(self.steps):
            self.steps[at] = replace(step, text=step.text[:length])
            length -= len(self.steps[at].text)
