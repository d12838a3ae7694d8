"""The folder in which a program runs. Each execution gets a copy, and a hash says whether the program has changed."""

import contextlib
import fnmatch
import functools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from cftokens.base import home
from cftokens.base.errors import Error, InputError
from cftokens.base.hashes import cache_folder, file_hash, state_of
from cftokens.base.outputs import is_our_output
from cftokens.episodes.packages import is_environment, packages_hash

MOST_FILES = 20_000
MOST_BYTES = 10**9
#: A larger file is linked, and not copied.
LARGEST_COPIED = 10 * 10**6

_CACHES = ("__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache")
_LOGS = ("*.log", "*.log.[0-9]*", "nohup.out", "slurm-*.out")


class TooLarge(InputError):
    """The folder is over a limit."""


@dataclass(frozen=True)
class _Entry:
    #: Its path within the folder.
    name: Path
    #: What a copy has in its place: a link to this. If it is None, the entry itself is copied.
    link: Path | None = None
    #: Whether a change to it makes the program another.
    counts: bool = False


class WorkingFolder:
    """The current folder, as it is when it is first looked at. `close` deletes what its copies were made from."""

    def __init__(self, outputs: Iterable[object] = (), inputs: Iterable[object] = ()) -> None:
        """The command's own `outputs` are not copied. Its `inputs`, which are prompts and models, are not hashed."""
        self.path = Path.cwd().resolve()
        self._outputs = _real_paths(outputs) | {*home.parts(), cache_folder().resolve()}
        self._inputs = _real_paths(inputs)
        self._states: dict[_Entry, tuple[int, ...]] = {}
        self._snapshot: tempfile.TemporaryDirectory[str] | None = None

    @functools.cached_property
    def hashes(self) -> dict[str, str]:
        """Of each file that counts, by its name."""
        hashes = {}
        for entry in self._entries:
            path = self.path / entry.name
            if entry.counts and path.is_dir():
                hashes[entry.name.as_posix()] = packages_hash(path)
            elif entry.counts:
                self._states[entry] = state_of(path)
                hashes[entry.name.as_posix()] = file_hash(path)
        return hashes

    def copy(self) -> "Copy":
        self._snapshot = self._snapshot or self._take_snapshot()
        return Copy(Path(self._snapshot.name), self.path.name)

    def close(self) -> None:
        if self._snapshot:
            self._snapshot.cleanup()
        self._snapshot = None

    def check_links(self) -> None:
        """A program that writes to a linked file writes to the real one."""
        for entry in self._changed(are_links=True):
            raise Error(
                f"{entry.name} changed while the program ran. It is over {LARGEST_COPIED // 10**6} MB, so all"
                " executions share it. If the program is meant to write to it, add --in-place."
            )

    def _take_snapshot(self) -> tempfile.TemporaryDirectory[str]:
        """Copies are made from this one, so the user can go on working in the real folder."""
        snapshot = tempfile.TemporaryDirectory(prefix="cftokens-", ignore_cleanup_errors=True)
        with _explaining_failure():
            for entry in self._entries:
                source, target = self.path / entry.name, Path(snapshot.name, entry.name)
                if entry.link:
                    target.symlink_to(entry.link)
                elif source.is_dir():
                    target.mkdir()
                elif source.exists():
                    shutil.copy2(source, target)
            for entry in self._changed(are_links=False):
                self._cut_back(entry, Path(snapshot.name, entry.name))
        return snapshot

    def _cut_back(self, entry: _Entry, copy: Path) -> None:
        """A file may have grown since it was hashed, as one that `tee` writes does. Its copy is as it was then."""
        _, _, size, *_ = self._states[entry]
        if copy.is_file():
            os.truncate(copy, size)
        if not (copy.is_file() and file_hash(copy) == self.hashes[entry.name.as_posix()]):
            raise Error(f"{entry.name} changed while the command was starting. Run the command again.")

    def _changed(self, are_links: bool) -> Iterator[_Entry]:
        for entry, state in self._states.items():
            path = self.path / entry.name
            if bool(entry.link) == are_links and not (path.exists() and state_of(path) == state):
                yield entry

    @functools.cached_property
    def _entries(self) -> list[_Entry]:
        entries, size = [], 0
        for entry in self._walk(Path(), above={self.path, *self.path.parents}):
            entries.append(entry)
            size += 0 if entry.link else (self.path / entry.name).stat().st_size
            if len(entries) > MOST_FILES or size > MOST_BYTES:
                raise TooLarge(
                    f"Each execution gets a copy of the working folder, and {self.path} has over {MOST_FILES:,} files"
                    f" or {MOST_BYTES // 10**9} GB. Start from the program's own folder, or add --in-place."
                )
        return entries

    def _walk(self, folder: Path, above: set[Path]) -> Iterator[_Entry]:
        """A link that leads out of the folder is followed, so that what it leads to is copied and hashed too."""
        for path in sorted((self.path / folder).iterdir()):
            name, real = folder / path.name, Path(os.path.realpath(path))
            if path.name in _CACHES or real in self._outputs:
                continue
            if path.is_symlink() and real.is_relative_to(self.path):
                yield _Entry(name, Path(os.path.relpath(real, self.path / folder)), self._counts(name, real))
            elif real in above or not os.access(real, os.R_OK) or not (real.is_file() or real.is_dir()):
                yield _Entry(name, real)
            elif is_environment(real):
                yield _Entry(name, real, counts=True)
            elif real.is_dir() and real in self._inputs:
                yield _Entry(name, real)
            elif real.is_file() and is_our_output(real):
                continue
            elif real.is_dir():
                yield _Entry(name)
                yield from self._walk(name, above | {real})
            else:
                yield _Entry(name, real if real.stat().st_size > LARGEST_COPIED else None, self._counts(name, real))

    def _counts(self, name: Path, real: Path) -> bool:
        if ".git" in name.parts[:-1]:  # most of it changes with every `git status` or `git fetch`
            return name.name == "HEAD" or "heads" in name.parts
        is_log = any(fnmatch.fnmatch(name.name, pattern) for pattern in _LOGS)
        return real.is_file() and not (is_log or real in self._inputs or _is_our_stream(real))


class Copy:
    """One execution's own folder."""

    def __init__(self, snapshot: Path, name: str) -> None:
        self._holder = Path(tempfile.mkdtemp(prefix="cftokens-")).resolve()
        self.path = self._holder / name
        try:
            with _explaining_failure():
                shutil.copytree(snapshot, self.path, symlinks=True)
        except BaseException:
            self.delete()
            raise
        self._at_start = self._listing()

    @property
    def was_written_to(self) -> bool:
        return self._listing() != self._at_start

    def delete(self) -> None:
        shutil.rmtree(self._holder, ignore_errors=True)

    def _listing(self) -> set[tuple[Path, int, int]]:
        paths = (path for path in self.path.rglob("*") if "__pycache__" not in path.parts and not path.is_dir())
        return {(path, path.lstat().st_size, path.lstat().st_mtime_ns) for path in paths}


def _real_paths(values: Iterable[object]) -> set[Path]:
    return {Path(os.path.realpath(value)) for value in values if isinstance(value, str | os.PathLike)}


def _is_our_stream(path: Path) -> bool:
    """Whether this command's standard output or standard error goes to it."""
    with contextlib.suppress(OSError):
        return any(os.path.samestat(path.stat(), os.fstat(stream)) for stream in (1, 2))
    return False


@contextlib.contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(
            f"Cannot copy the working folder to {tempfile.gettempdir()} ({error.strerror or 'a file failed'})."
            " Make room there, set TMPDIR, or add --in-place."
        ) from None
