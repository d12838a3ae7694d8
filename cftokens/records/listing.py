"""What a list shows of a stored trace. Nearly all of a file is its steps, and they are not read."""

import contextlib
import datetime
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from cftokens.base.results import Result

_END = 4096  # bytes


@dataclass(frozen=True)
class Listed(Result):
    id: str
    #: ISO 8601, with the local offset.
    time: str
    model: str
    #: The user's last message.
    prompt: str
    text: str
    #: Of a counterfactual.
    changes: tuple[str, ...]
    path: str

    @classmethod
    def of(cls, path: Path) -> "Listed | None":
        """None if the file is damaged."""
        try:
            made = datetime.datetime.fromisoformat(f"{path.name[:8]}T{path.name[9:15]}Z").astimezone()
            return cls.of_data(_ends(path), path.stem, made.isoformat(), str(path))
        except (OSError, ValueError, LookupError, TypeError):
            return None

    @classmethod
    def of_data(cls, data: Any, id: str, time: str, path: str) -> "Listed":
        messages = data["prompt"]["messages"]
        asked = [message for message in messages if message["role"] == "user"] or messages
        texts = data["model"]["label"], asked[-1]["content"] or "", data["text"]
        return cls(
            id, time, str(texts[0]), str(texts[1]), str(texts[2]), tuple(map(str, data.get("changes", ()))), path
        )

    def matches(self, search: str) -> bool:
        whole = "\n".join((self.id, self.model, self.prompt, self.text, *self.changes)).casefold()
        return all(word in whole for word in search.casefold().split())


def _ends(path: Path) -> Any:
    """The fields before the settings, and `changes`, which is the last. A file laid out otherwise is read whole."""
    with path.open("rb") as file:
        head = file.read(_END)
        while b',"settings":{' not in head and (more := file.read(len(head))):
            head += more
        file.seek(max(file.seek(0, os.SEEK_END) - _END, 0))
        _, key, rest = file.read().rpartition(b'"changes":[')
    with contextlib.suppress(orjson.JSONDecodeError):
        return orjson.loads(head.partition(b',"settings":{')[0] + (b"," + key + rest if key else b"}"))
    return orjson.loads(path.read_bytes())
