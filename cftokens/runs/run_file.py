"""A run on disk: JSON lines that any number of workers append to, under one lock."""

import contextlib
import datetime
import os
from array import array
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path

import filelock
import orjson

from cftokens.base import files
from cftokens.base.errors import Error
from cftokens.base.results import Result
from cftokens.records.record import Record, read_record
from cftokens.records.stored import is_torn


class RunFile:
    """Each planned row has a position. All that is kept of a finished row is where its line starts."""

    def __init__(self, path: files.PathLike, size: int, check_row: Callable[[Record], int | None]) -> None:
        """`check_row` gives a row's position, or None if it is not wanted now. It refuses a foreign row."""
        files.check_writable(path)
        self.path = Path(path).resolve()
        self._size = size
        self._check_row = check_row
        self._lock = filelock.FileLock(self.path.with_name(f".{self.path.name}.lock"))
        self._inode: int | None = None
        self._forget(None)

    def has(self, position: int) -> bool:
        """A run whose size is not known ahead may use positions past the planned ones."""
        self._offsets.extend([-1] * (position + 1 - len(self._offsets)))
        return self._offsets[position] >= 0

    def peek(self) -> None:
        """Read the stored rows, and write nothing: no folder, no lock and no repair of the last line."""
        if not self.path.exists():
            return
        with files.opened(self.path) as file:
            self._forget(os.fstat(file.fileno()).st_ino)
            for line in file:
                if is_torn(line):
                    return
                self._note(self._position_of(line), line)
                if not line.endswith(b"\n"):
                    self._needs_repair = True
                    return

    def refresh(self) -> None:
        with self._locked():
            self._catch_up()

    def append(self, position: int, row: Result) -> None:
        line = orjson.dumps(row.to_stored(), option=orjson.OPT_APPEND_NEWLINE)
        with self._locked():
            self._catch_up()
            if self.has(position):  # another worker was quicker
                return
            with self.path.open("ab") as file:
                file.write(line)
                self._inode = self._inode or os.fstat(file.fileno()).st_ino
            self._note(position, line)

    def row(self, position: int) -> Record:
        with self.path.open("rb") as file:
            if os.fstat(file.fileno()).st_ino == self._inode:
                file.seek(self._offsets[position])
                return read_record(file.readline(), str(self.path))
        self.refresh()  # another worker has sorted the file
        return self.row(position)

    def prune(self, is_stale: Callable[[Record], bool]) -> int:
        """Move the rows that `is_stale` picks to a file beside this one, and return how many they were."""
        with self._locked():
            kept, stale = list[bytes](), list[bytes]()
            for number, line in enumerate(self.path.read_bytes().splitlines(True) if self.path.exists() else (), 1):
                if line.strip() and not is_torn(line) and is_stale(read_record(line, f"{self.path}, line {number}")):
                    stale.append(line)
                else:
                    kept.append(line)
            if stale:
                with self.path.with_name(self.path.name + ".pruned").open("ab") as file:
                    file.writelines(line.rstrip(b"\n") + b"\n" for line in stale)
                files.write_atomically(self.path, kept)
                self._forget(None)
                self._catch_up()
        return len(stale)

    def set_aside(self, inode: int) -> Path | None:
        """Move the whole file to a folder beside it, unless another worker has moved the file with this inode."""
        now = datetime.datetime.now(datetime.UTC)
        place = self.path.parent / "set-aside" / f"{self.path.stem}-{now:%Y%m%d-%H%M%S-%f}.jsonl"
        with self._locked():
            if not self.path.exists() or self.path.stat().st_ino != inode:
                return None
            place.parent.mkdir(exist_ok=True)
            return self.path.rename(place)

    def sort(self) -> None:
        """Put a complete run in order, each row once, so that it shows no trace of batches or workers."""
        with self._locked():
            self._catch_up()
            draft = self.path.with_name(f".{self.path.name}.tmp")
            draft.unlink(missing_ok=True)  # of a sort that was killed
            is_tidy = self._lines == self._size and all(a < b for a, b in pairwise(self._offsets))
            if self.done == self._size and not self._has_others and not is_tidy:
                with contextlib.suppress(Error):  # without room for a copy, the run is whole as it is
                    files.write_atomically(self.path, self._lines_in_order(), draft)

    def _lines_in_order(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            for offset in self._offsets:
                file.seek(offset)
                yield file.readline()

    def _catch_up(self) -> None:
        """Read what others have added. A torn last line is cut off: its writer no longer holds the lock."""
        status = self.path.stat() if self.path.exists() else None
        if status is None or status.st_ino != self._inode or status.st_size < self._end or self._needs_repair:
            self._forget(status.st_ino if status else None)
        if status is None or status.st_size == self._end:
            return
        with self.path.open("r+b") as file:
            file.seek(self._end)
            while line := file.readline():
                if is_torn(line):
                    file.truncate(self._end)
                    return
                position = self._position_of(line)
                if not line.endswith(b"\n"):
                    file.write(b"\n")
                    line += b"\n"
                self._note(position, line)

    def _position_of(self, line: bytes) -> int | None:
        """`line` is the next one of the file."""
        if not line.strip():
            return None
        position = self._check_row(read_record(line, f"{self.path}, line {self._lines + 1}"))
        if position is None:
            self._has_others = True
        return position

    def _note(self, position: int | None, line: bytes) -> None:
        if position is not None and not self.has(position):
            self._offsets[position] = self._end
            self.done += 1
        self._end += len(line)
        self._lines += 1

    def _forget(self, inode: int | None) -> None:
        self._inode = inode
        self._offsets = array("q", [-1]) * self._size
        self.done = 0
        self._end = 0
        self._lines = 0
        self._needs_repair = False  # the last line that was read lacks its line break
        self._has_others = False  # rows that are not wanted now, and must be kept

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            if self._inode is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock:
                yield
        except OSError as error:
            raise Error(
                f"Cannot write {self.path}: {error.strerror}. Its finished rows are safe: make room, then run"
                " the same command to resume."
            ) from None
