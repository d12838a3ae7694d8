"""Sharing a CPU's cores with other processes.

torch's threads spin while they wait for each other. If another process holds a core, the spinning thread keeps the
working one from running, and a pass takes several times as long. Letting them sleep instead costs as much on a quiet
machine, where waking one can take longer than its work. So we use only as many threads as there are free cores.
"""

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Iterator

import psutil
import torch

#: A user who has set one of these has chosen how the threads work.
_POLICIES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_WAIT_POLICY", "OMP_DYNAMIC", "GOMP_SPINCOUNT", "KMP_BLOCKTIME")
_SECONDS_BETWEEN_LOOKS = 0.3


class _Meter:
    """How many of our cores other processes have left free of late."""

    def __init__(self) -> None:
        self._restart()

    def forget_if_old(self) -> None:
        """What other processes did while we had no work says little about now."""
        if time.monotonic() - self._last[0] > 3 * _SECONDS_BETWEEN_LOOKS:
            self._restart()

    def _restart(self) -> None:
        self._free = os.cpu_count() or 1
        self._last = self._counters()

    def free_cores(self) -> int:
        if time.monotonic() - self._last[0] >= _SECONDS_BETWEEN_LOOKS:
            now = self._counters()
            self._free = max(round((now[1] - self._last[1]) / (now[0] - self._last[0])), 1)
            self._last = now
        return self._free

    def _counters(self) -> tuple[float, float]:
        """The time, and for how many seconds the cores that we may use have been idle or ours."""
        cores = psutil.cpu_times(percpu=True)
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
        ours = [cores[number] for number in allowed if number < len(cores)] or cores
        # Time that a virtual machine's host has taken went to no process here.
        idle = sum(core.idle + getattr(core, "iowait", 0) + getattr(core, "steal", 0) for core in ours)
        return time.monotonic(), idle + time.process_time()


class _Sharing(threading.local):
    """Each thread has its own number of torch threads."""

    depth = 0
    usual_threads = 1


_meter = _Meter()
_sharing = _Sharing()


@contextlib.contextmanager
def sharing_cores() -> Iterator[None]:
    """Inside, `fit_threads` may lower torch's number of threads. Afterwards it is what it was."""
    state = vars(_sharing)  # a generator may be closed in another thread than it began in
    owner = threading.get_ident()
    if not _sharing.depth:
        _sharing.usual_threads = torch.get_num_threads()
        _meter.forget_if_old()
    _sharing.depth += 1
    try:
        fit_threads()
        yield
    finally:
        state["depth"] -= 1
        if not state["depth"] and threading.get_ident() == owner:
            _use_threads(_sharing.usual_threads)


def fit_threads() -> None:
    if _sharing.depth and _sharing.usual_threads > 1 and not any(name in os.environ for name in _POLICIES):
        _use_threads(min(_sharing.usual_threads, _meter.free_cores()))


def dismiss_idle_threads() -> None:
    """End the calling thread's OpenMP helpers, before another thread takes over the work.

    With more helpers than cores, GNU OpenMP lets all of them sleep between operators, which is slow.
    """
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).omp_pause_resource_all(1)


def _use_threads(count: int) -> None:
    if count != torch.get_num_threads():
        torch.set_num_threads(count)
