"""Traces as callers name them: an object, a file, or the lines of a run."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import orjson

from cftokens.core import files
from cftokens.core.errors import InputError
from cftokens.core.trace import Trace, parse

TraceLike = Trace | files.PathLike


def as_trace(trace: TraceLike) -> Trace:
    if isinstance(trace, Trace):
        return trace
    if not isinstance(trace, str | os.PathLike):
        raise InputError(f"Expected a trace or the path of one, not {type(trace).__name__}.")
    run, mark, row = str(trace).rpartition("#")
    if mark and not Path(trace).exists() and is_run(run):
        return _row_of(run, row)
    if is_run(trace) and has_many(trace):
        raise InputError(f"{trace} is a run of many traces. Name one of them, as in {trace}#ID or {trace}#ID/SAMPLE.")
    return Trace.load(trace)


def has_many(run: files.PathLike) -> bool:
    return len(list(islice(read_run(run), 2))) > 1


def _row_of(run: str, name: str) -> Trace:
    """ID/SAMPLE, or ID for its first sample."""
    with files.opened(run) as file:
        for number, line in enumerate(file, 1):
            row = line_data(line, f"{run}, line {number}") if line.strip() and not is_torn(line) else None
            if isinstance(row, dict) and f"{row.get('id')}/{row.get('sample')}" in (name, f"{name}/0"):
                return parse(row, f"{run}, line {number}")
    raise InputError(f"{run} has no row {name}. Give a prompt's id, and then perhaps /SAMPLE, counted from 0.")


def is_run(source: TraceLike) -> bool:
    """Whether a file's first line is a line of a run."""
    if not isinstance(source, str | os.PathLike) or not Path(source).is_file():
        return False
    try:
        with Path(source).open("rb") as file:
            return "sample" in orjson.loads(file.readline())
    except (OSError, TypeError, ValueError):
        return False


def line_data(line: bytes, where: str) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        raise InputError(f"{where} is not a trace. If this is a run, remove the line and run again.") from None


def read_run(path: files.PathLike) -> Iterator[Trace]:
    """The traces of a run, one at a time. A torn last line is passed over."""
    for _, trace in located_rows(path):
        yield trace


def located_rows(path: files.PathLike) -> Iterator[tuple[int, Trace]]:
    """Each trace of a run, with the offset at which its line starts."""
    offset = 0
    with files.opened(path) as file:
        for number, line in enumerate(file, 1):
            if line.strip() and not is_torn(line):
                where = f"{path}, line {number}"
                yield offset, parse(line_data(line, where), where)
            offset += len(line)


def row_at(path: files.PathLike, offset: int) -> Trace:
    with files.opened(path) as file:
        file.seek(offset)
        return parse(line_data(file.readline(), str(path)), str(path))


def is_torn(line: bytes) -> bool:
    """Whether a writer was stopped in the middle of this line of a run."""
    if line.endswith(b"\n") or not (line.startswith(b'{"format"') or b'{"format"'.startswith(line.rstrip(b"\0"))):
        return False
    try:
        orjson.loads(line)
    except orjson.JSONDecodeError:
        return True
    return False


def coupling_of_runs(paths: Iterable[files.PathLike]) -> str | None:
    """That of the first row, if there is one."""
    return next((trace.settings.coupling for path in paths if is_run(path) for trace in read_run(path)), None)
