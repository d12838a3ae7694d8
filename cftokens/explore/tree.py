"""The tree of branches. Each is an ordinary trace in the runs folder, and a small file beside that folder."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import orjson

from cftokens.base import files, home
from cftokens.base.errors import InputError
from cftokens.base.serialization import to_data
from cftokens.records.trace import Trace

_ID = re.compile(r"[0-9a-f-]{1,64}")


class Missing(InputError):
    """There is no such branch."""


@dataclass(frozen=True)
class Explained:
    """What Explain last found for a branch."""

    #: An `Explanation`, as --json prints it.
    result: dict[str, Any]
    cancelled: bool


@dataclass(frozen=True)
class Branch:
    parent: str | None
    #: A root's prompt, or what a branch changed.
    label: str
    #: The first words that the parent does not have.
    excerpt: str
    # The rest comes from the tokenizer, and is kept so that showing rivals loads no model.
    #: The rivals that are stop or control tokens, or parts of a character.
    not_text: list[int]
    #: Whether the space before the first word is the tokenizer's.
    strips_space: bool
    #: False if the trace's model was not among the explorer's, so that those two are still to be worked out.
    knows_tokens: bool = False
    interrupted: bool = False
    #: Of a branch that a rival of Explain opened: the parent's step, and the id of the token that was put there.
    token: tuple[int, int] | None = None
    #: Of a root that was opened from a file: a sentence that says which.
    source: str = ""
    explained: Explained | None = None


def add(trace: Trace, branch: Branch) -> str:
    """Store a branch, and return its id."""
    path = home.new_path()
    trace.save(path)
    link(path.stem, branch)
    return path.stem


def link(id: str, branch: Branch) -> None:
    """Make a branch of a stored trace."""
    files.write_atomically(home.branch_file(trace_path(id)), orjson.dumps(to_data(branch)))


def has(id: str) -> bool:
    return home.branch_file(trace_path(id)).is_file()


def branches() -> dict[str, Branch]:
    """Oldest first. One that is damaged, or whose trace was deleted, is left out."""
    found = {}
    for path in sorted(home.branch_file(home.new_path()).parent.glob("*.json")):
        with contextlib.suppress(InputError):
            found[path.stem] = branch(path.stem)
    return found


def branch(id: str) -> Branch:
    path = home.branch_file(trace_path(id))
    try:
        return msgspec.convert(files.read_json(path), Branch)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is damaged: {error}. Delete it.") from None


def trace(id: str) -> Trace:
    return Trace.load(trace_path(id))


def trace_path(id: str) -> Path:
    path = home.folder() / f"{id}.json"
    if not (_ID.fullmatch(id) and path.is_file()):
        raise Missing("There is no such branch: its trace may have been deleted. Choose another from the tree.")
    return path
