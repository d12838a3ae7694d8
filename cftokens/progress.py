"""Progress on standard error: a bar at a terminal, and a line now and then in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

_LOG_SECONDS = 30


@contextlib.contextmanager
def progress_bar(label: str, total: int, shown: bool, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with how much is done."""
    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=3600,
        redirect_stdout=False,
        disable=not (shown and console.is_terminal),
    )
    task = bar.add_task(label, total=total, completed=done)
    started = logged = time.monotonic()

    def update(now_done: int) -> None:
        nonlocal logged
        bar.update(task, completed=now_done)
        now = time.monotonic()
        if shown and not console.is_terminal and now - logged > _LOG_SECONDS and now_done > done:
            minutes, logged = (now - started) * (total - now_done) / (now_done - done) / 60, now
            console.print(f"{label}: {now_done:,} of {total:,}, about {minutes:.0f} min left", markup=False)

    with contextlib.nullcontext() if bar.disable else bar:
        yield update
