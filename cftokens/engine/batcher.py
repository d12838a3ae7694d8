"""Requests on their way through a scheduler: each becomes a row, and then a trace."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from cftokens.backends.pool import release_memory
from cftokens.base.errors import Error, OutOfMemory, warn
from cftokens.engine.arm import Request, stats_of
from cftokens.engine.row import Row
from cftokens.engine.scheduler import Scheduler
from cftokens.records.trace import Trace
from cftokens.text.replies import Thought


@dataclass(frozen=True)
class Listener:
    #: Gets the text, piece by piece.
    text: Callable[[str], object] | None = None
    #: Gets what a decoder reports.
    report: Callable[[Any], object] | None = None
    #: Whether `text` gets the thinking and the content alone, without markers and tool calls.
    in_parts: bool = False


class _Streamed:
    """What a listener has been told. A job that starts again writes the same text, which is not told twice."""

    def __init__(self) -> None:
        self._told = ""
        self._written = ""

    def start_again(self) -> None:
        self._written = ""

    def untold(self, piece: str) -> str:
        """The part of a newly written piece that the listener has not had."""
        self._written += piece
        if self._told.startswith(self._written):
            return ""
        if not self._written.startswith(self._told):
            raise Error("The text had to start again, and rounding made it come out differently. Ask again.")
        new = self._written[len(self._told) :]
        self._told = self._written
        return new


class Job:
    """One request, from its submission to its trace. A conversation is one job, with a row for each turn."""

    def __init__(self, request: Request, listener: Listener | None = None) -> None:
        self.request = request
        self.listener = listener or Listener()
        #: Set once it has finished.
        self.trace: Trace | None = None
        #: For a job of an `Engine`. It ends with the trace, with the request's error, or with a `CancelledError`.
        self.future: Future[Trace] = Future()
        self.future.set_running_or_notify_cancel()
        self._streamed = _Streamed()

    def start(self) -> Row:
        """Begin with a new row."""
        self.row = self.request.row()
        self.row.report = self.listener.report
        self.writer = self.request.writer()
        self._streamed.start_again()
        return self.row

    def stream(self) -> None:
        """Tell the listener what the row has written since the last call."""
        if self.listener.text is None:
            return
        if self.request.arm.settings.decoder == "power" and self.trace is None:
            return  # a chain rewrites its text until it ends
        for piece in self._unsent_pieces():
            new = self._streamed.untold(piece)
            if new:
                self.listener.text(Thought(new) if isinstance(piece, Thought) else new)

    def _unsent_pieces(self) -> list[str]:
        if self.request.arm.model.info.hides_tokens:
            return self._whole_reply(self.trace) if self.trace else []
        self.writer.write(self.row.steps)
        if self.listener.in_parts:
            return self.writer.unsent_parts()
        text = self.writer.unsent_text()
        return [Thought(text) if self.writer.parsed().is_thinking else text]

    def _whole_reply(self, trace: Trace) -> list[str]:
        if self.listener.in_parts:
            return [Thought(trace.reasoning or ""), trace.content]
        return [Thought(trace.text[: trace.reply_start]), trace.text[trace.reply_start :]]

    def finish_turn(self) -> None:
        """The row has ended. So has the job, unless the user has more to say."""
        row = self.row
        if row.reply:
            trace = self.request.trace_of_reply(row.reply.result(), stats_of(row))
        else:
            trace = self.request.trace(row.steps, row.finish_reason or "length", stats_of(row), self.writer)
        if self.request.later:
            self.request = self.request.next_turn(trace)
        else:
            self.trace = trace

    def trace_so_far(self) -> Trace:
        return self.request.trace(self.row.steps, "interrupted", stats_of(self.row))


class Batcher:
    """Runs jobs together, in the thread that calls it."""

    def __init__(self, batch_size: int) -> None:
        self._may_widen = batch_size > 1
        self._scheduler = Scheduler(batch_size)
        self._waiting: deque[Job] = deque()
        self._started: dict[Row, Job] = {}

    @property
    def started(self) -> list[Job]:
        return list(self._started.values())

    @property
    def jobs(self) -> list[Job]:
        return [*self._started.values(), *self._waiting]

    @property
    def has_room(self) -> bool:
        """Whether a new job would start at once."""
        return len(self._started) + len(self._waiting) < self._scheduler.batch_size

    def add(self, job: Job) -> None:
        if job.request.arm.model.own_loop_rows and self._may_widen:
            self._scheduler.batch_size = max(self._scheduler.batch_size, job.request.arm.model.own_loop_rows)
        self._waiting.append(job)

    def cancel(self, job: Job) -> None:
        if job in self._waiting:
            self._waiting.remove(job)
        elif job in self._started.values():
            del self._started[job.row]
            self._scheduler.cancel(job.row)

    def start_waiting(self) -> None:
        """Give the free places to waiting jobs. One that fails to start stays first in the queue."""
        while self._waiting:
            request = self._waiting[0].request
            if not self._scheduler.has_place(request.arm.model, request.decoder):
                return
            row = self._waiting[0].start()
            self._scheduler.admit(row)
            self._started[row] = self._waiting.popleft()

    def step(self) -> list[Job]:
        """Take the started jobs a round further, and return those whose row has ended.

        If memory runs out, they start again in smaller batches.
        """
        try:
            return [self._started[row] for row in self._scheduler.step()]
        except OutOfMemory:
            if len(self._scheduler.running) < 2:
                raise
        self._scheduler = Scheduler(len(self._scheduler.running) // 2)
        self._waiting.extendleft(reversed(self.started))
        self._started.clear()
        release_memory()
        warn(f"Out of memory: going on with batches of {self._scheduler.batch_size}.")
        return []

    def retire(self, job: Job) -> None:
        """Free the place of a job whose row has ended. If it has another turn, that comes before any new job."""
        job.finish_turn()
        if job.trace is not None:
            job.stream()
        del self._started[job.row]
        if job.trace is None:
            self._waiting.appendleft(job)
