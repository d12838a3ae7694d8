"""Work that waits for a server, on threads that do not keep the process alive. So Ctrl-C need not wait for it."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
_idle_threads = threading.Semaphore(0)


def in_background(work: Callable[[], T]) -> Future[T]:
    """It starts at once: on an idle thread, or else on a new one."""
    future: Future[T] = Future()
    _tasks.put((work, future))
    if not _idle_threads.acquire(blocking=False):
        threading.Thread(target=_serve, name="cftokens-request", daemon=True).start()
    return future


def _serve() -> None:
    while True:
        _run(*_tasks.get())
        _idle_threads.release()


def _run(work: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
