"""Running a job on torch's own threads. Those of a second pool would fight with them for the cores."""

import ctypes
import functools
from typing import Any

import torch

from cftokens.backends.transformers.cpu import jobs
from cftokens.backends.transformers.cpu.machine_code import entry_address


class Team:
    """It holds the memory that a job's threads need for themselves."""

    def __init__(self, job: jobs.Job, scratch_size: int = 0) -> None:
        self.job = job
        self._threads = torch.get_num_threads()
        job.scratch_size = max(jobs.TILE_OUTPUTS * jobs.MOST_INPUTS, scratch_size + -scratch_size % jobs.STRIP)
        self._scratch = empty(self._threads, job.scratch_size)
        job.scratch = self._scratch.data_ptr()
        self._parallel, job.thread_number, job.thread_count, job.barrier = _openmp()

    def run(self) -> None:
        self._parallel(entry_address(), ctypes.addressof(self.job), self._threads, 0)


def empty(*shape: int) -> torch.Tensor:
    """Whatever torch's defaults are."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


@functools.cache
def _openmp() -> tuple[Any, ...]:
    """The function that starts a team, and the addresses of those that its threads call."""
    library = ctypes.CDLL(torch._C.__file__)  # a name is also looked for in the libraries that this one uses
    form = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    names = ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier")
    return form(("GOMP_parallel", library)), *(ctypes.cast(library[name], ctypes.c_void_p).value for name in names)
