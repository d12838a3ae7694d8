"""Traces and episodes as callers name them: an object, a file, or the lines of a run."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import orjson

from cftokens.base import files, home
from cftokens.base.errors import InputError
from cftokens.records.episode import Episode, holds_episode, parse_episode
from cftokens.records.trace import Trace, parse

TraceLike = Trace | files.PathLike
EpisodeLike = Episode | files.PathLike

_OPENING = 2**20  # bytes
_OURS = re.compile(rb'^\W*"format"\s*:\s*\d|"noise_version"\s*:')


def as_trace(trace: TraceLike) -> Trace:
    found = as_stored(trace)
    if isinstance(found, Episode):
        name = "FILE" if found is trace else trace
        raise InputError(f"This takes one text, and that is an episode. Name one of its calls, as in {name}#0.")
    return found


def as_stored(source: TraceLike | Episode) -> Trace | Episode:
    """A trace or an episode. After a #, a name may go on with a row of a run, and then with a call of an episode."""
    if isinstance(source, Trace | Episode):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Expected a trace or the path of one, not {type(source).__name__}.")
    whole, mark, part = str(source).rpartition("#")
    if mark and not Path(source).exists():
        if is_run(whole):
            return _row_of(whole, part)
        if Path(whole).is_file() or is_run(whole.rpartition("#")[0]):
            return _call_of(whole, part)
    if is_run(source) and has_many(source):
        raise InputError(f"{source} is a run of many rows. Name one of them, as in {source}#ID or {source}#ID/SAMPLE.")
    path = home.locate(source)
    return parse_stored(files.read_json(path), str(path))


def parse_stored(data: Any, where: str) -> Trace | Episode:
    return parse_episode(data, where) if holds_episode(data) else parse(data, where)


def has_many(run: files.PathLike) -> bool:
    return len(list(islice(_located_data(run), 2))) > 1


def _row_of(run: str, name: str) -> Trace | Episode:
    """ID/SAMPLE, or ID for its first sample."""
    for _, row, where in _located_data(run):
        if isinstance(row, dict) and f"{row.get('id')}/{row.get('sample')}" in (name, f"{name}/0"):
            return parse_stored(row, where)
    raise InputError(f"{run} has no row {name}. Give a prompt's id, and then perhaps /SAMPLE, counted from 0.")


def _call_of(name: str, number: str) -> Trace:
    episode = as_stored(name)
    if not isinstance(episode, Episode):
        raise InputError(f"{name} is one trace, so nothing can follow it. Drop #{number}.")
    if number not in map(str, range(len(episode.calls))):
        raise InputError(f"{name} has no call {number}. It has {len(episode.calls)}, counted from 0.")
    return episode.calls[int(number)]


def is_run(source: TraceLike) -> bool:
    """Whether a file's first line is a line of a run."""
    if not isinstance(source, str | os.PathLike) or not Path(source).is_file():
        return False
    try:
        with Path(source).open("rb") as file:
            return {"format", "sample"} <= orjson.loads(file.readline()).keys()
    except (OSError, AttributeError, ValueError):
        return False


def is_foreign(source: object) -> bool:
    """Whether it names a file that holds no trace, episode or run."""
    if not isinstance(source, str | os.PathLike) or not Path(source).is_file():
        return False
    with files.opened(source) as file:
        opening = file.read(_OPENING)
    return not _OURS.search(opening)


def line_data(line: bytes, where: str) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        raise InputError(f"{where} is not a trace. If this is a run, remove the line and run again.") from None


def read_rows(path: files.PathLike) -> Iterator[Trace | Episode]:
    """The rows of a run, one at a time. A torn last line is passed over."""
    for _, data, where in _located_data(path):
        yield parse_stored(data, where)


def read_run(path: files.PathLike) -> Iterator[Trace]:
    """Likewise, for work that takes texts and no episodes."""
    for _, trace in located_rows(path):
        yield trace


def located_rows(path: files.PathLike) -> Iterator[tuple[int, Trace]]:
    """Each trace of a run, with the offset at which its line starts."""
    for offset, data, where in _located_data(path):
        if holds_episode(data):
            raise InputError(
                f"{path} holds a program's episodes, and this takes texts. Name one episode, as in {path}#ID/SAMPLE."
                " To compare all of them under a change, use `cftokens eval --program`."
            )
        yield offset, parse(data, where)


def _located_data(path: files.PathLike) -> Iterator[tuple[int, Any, str]]:
    """For each row: the offset at which its line starts, its JSON, and its place in words."""
    offset = 0
    with files.opened(path) as file:
        for number, line in enumerate(file, 1):
            if line.strip() and not is_torn(line):
                where = f"{path}, line {number}"
                yield offset, line_data(line, where), where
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
    for path in filter(is_run, paths):
        for row in read_rows(path):
            return row.settings.coupling if isinstance(row, Trace) else row.overrides.settings.get("coupling")
    return None
