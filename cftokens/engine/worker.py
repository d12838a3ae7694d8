"""An engine that lives as long as its models, for callers in many threads."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Self, TypeVar

from cftokens.backends.cores import dismiss_idle_threads, sharing_cores
from cftokens.base.errors import Error
from cftokens.engine.arm import Request
from cftokens.engine.batcher import Batcher, Job, Listener

T = TypeVar("T")


class Engine:
    """One worker thread owns the schedulers. Requests from all threads share its running batch."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        #: What other threads want the worker to do. None tells it to end.
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._is_open = True
        self._posting = threading.Lock()
        # Only the worker touches these two. New jobs join the first batcher.
        self._batchers = [Batcher(batch_size)]
        self._jobs: set[Job] = set()
        self._thread = threading.Thread(target=self._work, name="cftokens-engine", daemon=True)
        dismiss_idle_threads()
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, request: Request, listener: Listener | None = None) -> Job:
        """The job's `future` gives its trace. The listener is called in the worker's thread."""
        job = Job(request, listener)
        self._post(partial(self._take, job))
        return job

    def cancel(self, job: Job) -> None:
        """Free its row. A job that has ended stays as it is."""
        self._inbox.put(partial(self._end, job, CancelledError()))

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Run a function between two steps. Models and tokenizers are not safe to use from two threads at once."""
        future: Future[T] = Future()

        def run() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self._post(run)
        return future

    def close(self) -> None:
        """Cancel whatever is under way, and wait for the worker to end."""
        with self._posting:
            self._is_open = False
            self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, task: Callable[[], object]) -> None:
        with self._posting:
            if not self._is_open:
                raise Error("The engine has been closed. Start another.")
            self._inbox.put(task)

    @sharing_cores()
    def _work(self) -> None:
        while self._read_inbox():
            for batcher in list(self._batchers):
                self._step(batcher)
            self._batchers[1:] = [batcher for batcher in self._batchers[1:] if batcher.jobs]
        for job in list(self._jobs):
            self._end(job, CancelledError())

    def _read_inbox(self) -> bool:
        """Do what other threads have asked, and wait for more while there is no job. False once it is time to end."""
        while not (self._jobs and self._inbox.empty()):
            task = self._inbox.get()
            if task is None:
                return False
            task()
            del task  # while the worker waits, it holds no model
        return True

    def _take(self, job: Job) -> None:
        if not self._jobs:  # the batch may have shrunk for requests that are gone
            self._batchers = [Batcher(self._batch_size)]
        self._jobs.add(job)
        self._batchers[0].add(job)

    def _step(self, batcher: Batcher) -> None:
        try:
            batcher.start_waiting()
        except Exception as error:
            self._end(batcher.jobs[len(batcher.started)], error)
            return
        try:
            ended = batcher.step()
        except Exception as error:
            self._isolate(batcher, error)
            return
        for job in batcher.started:
            try:
                if job in ended:
                    batcher.retire(job)
                else:
                    job.stream()
            except Exception as error:
                self._end(job, error)
            else:
                if job.trace is not None:
                    self._jobs.remove(job)
                    job.future.set_result(job.trace)

    def _isolate(self, batcher: Batcher, error: Exception) -> None:
        """A pass does not say which of its rows failed. So they start again in two halves, until one fails alone."""
        suspects = batcher.started
        if len(suspects) == 1:
            self._end(suspects[0], error)
            return
        for half in (suspects[::2], suspects[1::2]):
            apart = Batcher(len(half))
            for job in half:
                batcher.cancel(job)
                apart.add(job)
            self._batchers.append(apart)

    def _end(self, job: Job, error: Exception) -> None:
        if job not in self._jobs:
            return
        self._jobs.remove(job)
        for batcher in self._batchers:
            batcher.cancel(job)
        job.future.set_exception(error)
