"""Hashes of whole files. A large file is read once, and its hash is kept for as long as the file stays as it is."""

import contextlib
import hashlib
import io
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import platformdirs

from cftokens.base import files
from cftokens.base.errors import Error
from cftokens.base.keys import key_of

_LENGTH = 24
_WORTH_KEEPING = 64 * 1024  # bytes


def cache_folder() -> Path:
    return platformdirs.user_cache_path("cftokens") / "hashes"


def state_of(path: Path) -> tuple[int, ...]:
    """It changes with every write. A program can put a file's mtime back, but not its ctime."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_hash(path: Path) -> str:
    if path.stat().st_size < _WORTH_KEEPING:
        return _read_and_hash(path)
    kept = cache_folder() / key_of(state_of(path))
    with contextlib.suppress(OSError):
        return kept.read_text("ascii")
    found = _read_and_hash(path)
    with contextlib.suppress(Error):  # without a cache, the file is read each time
        files.write_atomically(kept, found.encode())
    return found


def hash_of_files(paths: Iterable[Path]) -> str:
    """It does not depend on which folder they are in."""
    return key_of(sorted((path.name, file_hash(path)) for path in paths))


def _read_and_hash(path: Path) -> str:
    with files.opened(path) as file:
        return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()[:_LENGTH]
