"""What was costly to find out, kept in a file under a hash of all that it depends on."""

import contextlib
from pathlib import Path
from typing import Any

import msgspec

from cftokens.base import files
from cftokens.base.errors import Error

_LINE = msgspec.json.Decoder(tuple[str, msgspec.Raw])


class Ledger:
    """JSON lines of [key, value], for one writer at a time. A damaged line is passed over, and so found out again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._values: dict[str, bytes] = {}  # as JSON they take a fraction of the memory
        self._is_torn = False
        if not path.exists():
            return
        with files.opened(path) as lines:
            for line in lines:
                self._is_torn = not line.endswith(b"\n")
                with contextlib.suppress(msgspec.DecodeError, ValueError):
                    key, value = _LINE.decode(line)
                    self._values[key] = bytes(value)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __getitem__(self, key: str) -> Any:
        return msgspec.json.decode(self._values[key])

    def get(self, key: str) -> Any:
        return self[key] if key in self else None  # noqa: SIM401

    def __setitem__(self, key: str, value: Any) -> None:
        encoded = msgspec.json.encode(value)
        line = msgspec.json.encode([key, msgspec.Raw(encoded)]) + b"\n"
        try:
            with self._path.open("ab") as file:
                file.write(b"\n" + line if self._is_torn else line)
        except OSError as error:
            raise Error(f"Cannot write {self._path}: {error.strerror}. Make room, and run again to resume.") from None
        self._values[key] = encoded
        self._is_torn = False
