"""What was costly to find out, kept in a file under a hash of all that it depends on."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

import orjson

from cftokens.core import files
from cftokens.core.errors import Error


def key_of(*facts: Any) -> str:
    data = orjson.dumps(facts, default=repr, option=orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS)
    return hashlib.blake2b(data, digest_size=12).hexdigest()


class Ledger:
    """JSON lines of [key, value], for one writer at a time. A damaged line is passed over, and so found out again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: dict[str, bytes] = {}  # as text they take a fraction of the memory
        self._is_torn = False
        with files.opened(path) if path.exists() else contextlib.nullcontext(()) as lines:
            for line in lines:
                self._is_torn = not line.endswith(b"\n")
                with contextlib.suppress(ValueError, TypeError):
                    key, _ = orjson.loads(line)
                    self._lines[key] = line

    def __contains__(self, key: str) -> bool:
        return key in self._lines

    def __getitem__(self, key: str) -> Any:
        return orjson.loads(self._lines[key])[1]

    def __setitem__(self, key: str, value: Any) -> None:
        line = orjson.dumps([key, value], option=orjson.OPT_APPEND_NEWLINE)
        try:
            with self._path.open("ab") as file:
                file.write(b"\n" * self._is_torn + line)
        except OSError as error:
            raise Error(f"Cannot write {self._path}: {error.strerror}. Make room, and run again to resume.") from None
        self._lines[key], self._is_torn = line, False
