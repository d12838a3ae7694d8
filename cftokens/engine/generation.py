"""From requests to traces, through the scheduler."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from cftokens.backends.pool import release_memory
from cftokens.core.errors import Interrupted, OutOfMemory, warn
from cftokens.core.thinking import Thought
from cftokens.core.trace import Trace
from cftokens.engine.arm import Request, stats_of
from cftokens.engine.row import Row
from cftokens.engine.scheduler import Scheduler
from cftokens.engine.text import Writer

_SAMPLES_AT_ONCE = 128


@dataclass(frozen=True)
class Listener:
    #: Gets the first request's text, piece by piece.
    text: Callable[[str], object] | None = None
    #: Gets what a decoder reports.
    report: Callable[[Any], object] | None = None


def generate(
    requests: Iterable[Request], batch_size: int, listener: Listener | None = None
) -> Iterator[tuple[int, Trace]]:
    """Each request's number and trace, as it finishes. A request is taken only when there is a place for it.

    If memory runs out, the unfinished ones start again in smaller batches. Ctrl-C raises `Interrupted`.
    """
    listener, scheduler, source = listener or Listener(), Scheduler(batch_size), enumerate(requests)
    live: dict[Row, tuple[int, Request, Writer]] = {}
    again: deque[tuple[int, Request]] = deque()
    try:
        while True:
            while len(live) < scheduler.batch_size and (taken := again.popleft() if again else next(source, None)):
                row = taken[1].row()
                scheduler.batch_size = max(scheduler.batch_size, row.model.own_loop_rows * (batch_size > 1))
                row.report, live[row] = listener.report, (*taken, taken[1].writer())
                scheduler.submit(row)
            if not live:
                return
            if (finished := _step(scheduler)) is None:
                scheduler = Scheduler(len(scheduler.running) // 2)
                again.extend(taken[:2] for taken in live.values())
                live.clear()
                release_memory()
                warn(f"Out of memory: going on with batches of {scheduler.batch_size}.")
                continue
            traces = {row: _trace(row, *live[row][1:], row.finish_reason or "length") for row in finished}
            if listener.text:
                _stream(*next(iter(live.items())), listener.text, finished)
            for row, trace in traces.items():
                number, request, _ = live.pop(row)
                if request.later:
                    again.append((number, request.next_turn(trace)))
                else:
                    yield number, trace
    except KeyboardInterrupt:
        begun = [row for row in live if row.steps] or list(live)[:1]
        if not begun:
            raise
        partial = [_trace(row, live[row][1], live[row][1].writer(), "interrupted") for row in begun]
        interrupted = Interrupted(partial[0])
        interrupted.traces = partial
        raise interrupted from None


def generate_samples(requests: list[Request], listener: Listener | None = None) -> Iterator[tuple[int, Trace]]:
    """Each text is what its request gives alone. So they share a batch only where that cannot change a token."""
    return generate(requests, _SAMPLES_AT_ONCE if requests[0].arm.model.keeps_tokens else 1, listener)


def generate_one(request: Request, listener: Listener | None = None) -> Trace:
    ((_, trace),) = generate([request], 1, listener)
    return trace


def _step(scheduler: Scheduler) -> list[Row] | None:
    """None if a smaller batch may fit."""
    try:
        return scheduler.step()
    except OutOfMemory:
        if len(scheduler.running) < 2:
            raise
    return None


def _trace(row: Row, request: Request, writer: Writer, reason: str) -> Trace:
    return request.trace(row.steps, reason, stats_of(row), writer)


def _stream(row: Row, taken: tuple[int, Request, Writer], tell: Callable[[str], object], finished: list[Row]) -> None:
    number, request, writer = taken
    if number or (request.arm.settings.decoder == "power" and row not in finished):  # a chain rewrites its text
        return
    writer.write(row.steps)
    if text := writer.unsent_text():
        reasoning, reply = writer.parts()
        tell(Thought(text) if reasoning is not None and not reply else text)
