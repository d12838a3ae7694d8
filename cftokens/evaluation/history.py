"""A folder's history.jsonl: a line for each evaluation that has finished there."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import msgspec
import orjson

from cftokens.base import files
from cftokens.evaluation.intervals import Interval


@dataclass(frozen=True)
class ArmEntry:
    name: str
    revision: str | None
    mean: float | None


@dataclass(frozen=True)
class ChangeEntry:
    """From the first arm to this one."""

    arm: str
    difference: float | None
    ci: Interval | None
    kl: float | None
    kl_ci: Interval | None


@dataclass(frozen=True)
class Entry:
    time: str
    #: The scorer's name, or else judge or kl.
    scorer: str
    prompts: int
    samples: int
    arms: list[ArmEntry]
    changes: list[ChangeEntry]
    #: The worst outcome of a gate. None without gates.
    verdict: str | None
    passed: bool


def add_to_history(path: Path, entry: Entry) -> tuple[Entry, ...]:
    """Returns the whole history. A line that cannot be read stays in the file, and is passed over."""
    lines = [*(files.read_bytes(path).splitlines() if path.exists() else ()), orjson.dumps(entry)]
    files.write_atomically(path, (line + b"\n" for line in lines))
    entries = []
    for line in lines:
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            entries.append(msgspec.json.decode(line, type=Entry))
    return tuple(entries)
