"""Progress on standard error: a bar at a terminal, and a line now and then in a log."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator

from rich import progress
from rich.console import Console

_LOG_SECONDS = 30


class Meter:
    def __init__(self, bar: progress.Progress, label: str, total: int, done: int, logs: bool) -> None:
        self._bar, self._label, self._total, self._done_before, self._logs = bar, label, total, done, logs
        self._task = bar.add_task(label, total=total, completed=done, left="")
        self._started = self._logged = time.monotonic()

    def count(self, done: int) -> None:
        """Move the bar alone. Amid a batch, the count lags the work, and says little about the time left."""
        self._bar.update(self._task, completed=done)

    def update(self, done: int) -> None:
        if done <= self._done_before:
            return
        now = time.monotonic()
        seconds_left = (now - self._started) * (self._total - done) / (done - self._done_before)
        left = f"{duration(seconds_left)} left"
        self._bar.update(self._task, completed=done, left=left)
        if self._logs and now - self._logged > _LOG_SECONDS and done < self._total:
            self._logged = now
            self._bar.console.print(f"{self._label}: {done:,} of {self._total:,}, {left}", markup=False)


@contextlib.contextmanager
def progress_bar(label: str, total: int, shown: bool, done: int = 0) -> Iterator[Meter]:
    console = Console(stderr=True)
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[left]}"),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not (shown and console.is_terminal),
    )
    with contextlib.nullcontext() if bar.disable else bar:
        yield Meter(bar, label, total, done, logs=shown and not console.is_terminal)


def show_progress(label: str, total: int, counts: Iterator[int], shown: bool) -> None:
    """Do some work, which yields how much of it is done."""
    with progress_bar(label, total, shown) as meter:
        for done in counts:
            meter.update(done)


def show_line(text: str) -> None:
    """A line that stays, between two bars."""
    print(text, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"about {hours} h {minutes} min" if hours else f"about {minutes} min"
