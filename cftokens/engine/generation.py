"""From requests to traces, in the caller's own thread, where Ctrl-C and torch's modes work as the caller expects."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from cftokens.backends.cores import sharing_cores
from cftokens.base.errors import Interrupted
from cftokens.engine.arm import Request
from cftokens.engine.batcher import Batcher, Job, Listener
from cftokens.records.trace import Trace

_SAMPLES_AT_ONCE = 128


def generate(
    requests: Iterable[Request], batch_size: int, listener: Listener | None = None
) -> Iterator[tuple[int, Trace]]:
    """Each request's number and trace, as it finishes. A request is taken only when there is a place for it.

    The listener gets the first request's text, and the reports of all. Ctrl-C raises `Interrupted`.
    """
    batcher = Batcher(batch_size)
    try:
        with sharing_cores():
            yield from _finished(batcher, requests, listener)
    except KeyboardInterrupt:
        begun = [job for job in batcher.started if job.row.steps] or batcher.started[:1]
        if not begun:
            raise
        traces = [job.trace_so_far() for job in begun]
        interrupted = Interrupted(traces[0])
        interrupted.traces = traces
        raise interrupted from None


def _finished(batcher: Batcher, requests: Iterable[Request], listener: Listener | None) -> Iterator[tuple[int, Trace]]:
    source = enumerate(requests)
    numbers: dict[Job, int] = {}
    while True:
        while batcher.has_room and (taken := next(source, None)):
            number, request = taken
            job = Job(request, replace(listener, text=None) if listener and number else listener)
            numbers[job] = number
            batcher.add(job)
        batcher.start_waiting()
        if not batcher.started:
            return
        for job in batcher.step():
            batcher.retire(job)
            if job.trace is not None:
                yield numbers.pop(job), job.trace
        for job in batcher.started:
            job.stream()


def generate_samples(requests: list[Request], listener: Listener | None = None) -> Iterator[tuple[int, Trace]]:
    """Each text is what its request gives alone. So they share a batch only where that cannot change a token."""
    batch_size = _SAMPLES_AT_ONCE if requests[0].arm.model.keeps_tokens else 1
    return generate(requests, batch_size, listener)


def generate_one(request: Request, listener: Listener | None = None) -> Trace:
    ((_, trace),) = generate([request], 1, listener)
    return trace
