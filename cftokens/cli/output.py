"""Results go to standard output, and everything else to standard error."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import orjson
from rich.console import Console
from rich.control import Control
from rich.segment import ControlType

from cftokens.base import files, home
from cftokens.base.errors import Error, InputError, Interrupted, Note, Notice
from cftokens.records.stored import is_run
from cftokens.records.trace import Trace
from cftokens.report.dry_run import outline as dry_run_outline
from cftokens.report.outline import Outline
from cftokens.report.phrases import cut_off_notices
from cftokens.report.runs import summary_outline
from cftokens.report.terminal import harmless, line, to_terminal
from cftokens.runs.dry_run import DryRun
from cftokens.runs.summary import RunSummary
from cftokens.text.replies import Thought


@contextlib.contextmanager
def _writing(stream: TextIO, then: type[BaseException] | None = None) -> Iterator[None]:
    """A reader that has gone, as `head` does, must not cost the user any file."""
    try:
        yield
        stream.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if then:
            raise then from None


def note(message: str) -> None:
    with _writing(sys.stderr):
        print(harmless(message), file=sys.stderr)


def warning_printer() -> Callable[..., None]:
    """It prints each warning once. Python would too, but forgets what it has shown whenever a model loads."""
    note_once = functools.lru_cache(maxsize=1000)(note)

    def show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if isinstance(message, Notice):  # a user of the command cannot act on a library's deprecation notes
            note_once(message.message if category is Note else f"Warning: {message.message}")

    return show_warning


def styled() -> bool:
    return Console().is_terminal


def show(outline: Outline) -> None:
    console = Console(highlight=False, emoji=False, markup=False, width=None if styled() else 100_000)
    with console.capture() as captured:
        console.print(to_terminal(outline, styled()))
    with _writing(sys.stdout):
        sys.stdout.write(captured.get())


def show_json(data: Any) -> None:
    with _writing(sys.stdout):
        sys.stdout.buffer.write(orjson.dumps(data, option=orjson.OPT_APPEND_NEWLINE))


def show_text(text: str, if_closed: type[BaseException] | None = None) -> None:
    """A pipe gets the very text. A terminal gets it without escape sequences."""
    with _writing(sys.stdout, if_closed):
        sys.stdout.write(harmless(text) if sys.stdout.isatty() else text)


def text_stream() -> Callable[[str], None]:
    """At a terminal, thinking is dim and stands apart. Once nobody reads, the generation ends as after Ctrl-C."""
    console, was_thinking = Console(soft_wrap=True), False

    def stream(text: str) -> None:
        nonlocal was_thinking
        if console.is_terminal and isinstance(text, Thought):
            console.print(line(text, "dim"), end="")
        else:
            show_text("\n" * (was_thinking and console.is_terminal) + text, KeyboardInterrupt)
        was_thinking = isinstance(text, Thought)

    return stream


@contextlib.contextmanager
def ticker(label: str) -> Iterator[Callable[[str], None]]:
    """At a terminal, one passing line that shows the end of a text while it is being written."""
    console, text = Console(stderr=True), ""

    def erase() -> None:
        if console.is_terminal and text:
            console.control(Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2)))

    def tick(piece: str) -> None:
        nonlocal text
        text += piece
        erase()
        if console.is_terminal:
            tail = " ".join(text.split())[-max(console.width - len(label) - 8, 1) :]
            console.print(line(f"{label}: {tail}", "dim"), end="", no_wrap=True, overflow="crop")

    try:
        yield tick
    finally:
        erase()


def keep(trace: Trace, role: str = "Trace", copy: Path | None = None) -> None:
    """Store a trace in the runs folder. Failing at that must not cost the user the result."""
    path = home.new_path()
    try:
        trace.save(path)
        note(f"{role}: {path}")
    except Error as error:
        note(f"Warning: {error.message} CFTOKENS_HOME sets where traces are kept.")
    if copy:
        trace.save(copy)


def check_outputs(*paths: Path | None) -> None:
    """Every command has made sure already that none is one of its inputs."""
    written = set()
    for path in filter(None, paths):
        files.check_writable(path)
        if is_run(path):
            raise InputError(f"Writing {path} would destroy a run. Choose another.")
        place = os.path.realpath(path)
        if place in written and place != os.devnull:
            raise InputError(f"Two outputs would be written to {path}. Give each a file of its own.")
        written.add(place)


def write_page(path: Path | None, *results: Any) -> None:
    if path:
        from cftokens.report.html import to_html

        files.write_atomically(path, to_html(*results).encode())
        note(f"Page: {path}")


@contextlib.contextmanager
def keeping_partial(line_end: str, output: Path | None) -> Iterator[None]:
    """Ctrl-C keeps the trace so far."""
    try:
        yield
    except Interrupted as interrupted:
        show_text(line_end)
        for trace in interrupted.traces:
            keep(trace, "Interrupted. The trace so far", output)
        raise


def leads() -> bool:
    """Among a launcher's workers, the first one speaks."""
    return os.environ.get("RANK", "0") == "0"


@contextlib.contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note("Interrupted. Finished rows are kept, and the same command resumes.")
        raise


def show_summary(summary: RunSummary, json: bool) -> None:
    if json:
        show_json(summary.to_dict())
        return
    show(summary_outline(summary))


def show_dry_run(dry: DryRun, json: bool) -> None:
    if json:
        show_json(dry.to_dict())
        return
    show(dry_run_outline(dry))


def note_cut_off(traces: Sequence[Trace]) -> None:
    """A text that stopped at a limit looks like a whole one, so say so."""
    for notice in cut_off_notices(traces):
        note(notice)
