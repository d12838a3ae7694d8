"""The runs folder, which keeps every trace that the command line, the explorer and the server make."""

import contextlib
import datetime
import os
import re
import uuid
from pathlib import Path

import platformdirs

from cftokens.base.errors import Error, InputError
from cftokens.base.files import PathLike

_PARTS = ("runs", "episodes", "branches")
_ID = re.compile(r"\d[\da-f-]{0,40}")
_SERVED = re.compile(r"\d{8}-\d{6}-\d{6}-[\da-f]{4}-\d+")


def parts() -> list[Path]:
    """The folders of the store, whether they exist or not."""
    return [(_root() / name).resolve() for name in _PARTS]


def _part(name: str, to_write: bool = False) -> Path:
    """Traces hold prompts, so the store is closed to other users, even if it was open before."""
    with contextlib.suppress(OSError):  # whoever writes there says what is wrong
        if to_write:
            (_root() / name).mkdir(mode=0o700, parents=True, exist_ok=True)
    for known in _PARTS:
        with contextlib.suppress(OSError):
            (_root() / known).chmod(0o700)
    return _root() / name


def _root() -> Path:
    return Path(os.environ.get("CFTOKENS_HOME") or platformdirs.user_data_dir("cftokens")).expanduser()


def folder() -> Path:
    return _part("runs")


def new_path() -> Path:
    """A path that no trace has. Names sort by time."""
    now = datetime.datetime.now(datetime.UTC)
    return _part("runs", to_write=True) / f"{now:%Y%m%d-%H%M%S-%f}-{uuid.uuid4().hex[:4]}.json"


def new_episode_path() -> Path:
    return _part("episodes", to_write=True) / new_path().name


def served_paths(choices: int) -> list[Path]:
    """New paths for the choices of one reply of the server. Each id ends in the number of its choice."""
    path = new_path()
    return [path.with_stem(f"{path.stem}-{choice}") for choice in range(choices)]


def stored() -> list[Path]:
    """Newest first."""
    return sorted(folder().glob("[0-9]*-*-*-*.json"), key=lambda path: path.name, reverse=True)


def stored_before(time: datetime.datetime) -> list[Path]:
    """`time` is in UTC, as the names are."""
    return [path for path in stored() if path.name < f"{time.year:04}{time:%m%d-%H%M%S}"]


def newest() -> Path | None:
    """A server may be at work in the background, so its traces do not count."""
    return next((path for path in stored() if not _SERVED.fullmatch(path.stem)), None)


def locate(path: PathLike) -> Path:
    """The file that a user means: `last` is the newest trace, and the start of an id is that trace."""
    if path == "last":
        if found := newest():
            return found
        raise InputError(
            f"There is no last trace: {folder()} holds none, or only a server's. Run `cftokens generate` first."
        )
    if not (isinstance(path, str) and _ID.fullmatch(path)) or Path(path).exists():
        return Path(path)
    exact = folder() / f"{path}.json"
    if exact.is_file():
        return exact
    matches = [one for one in stored() if one.name.startswith(path)]
    if len(matches) != 1:
        cause = f"{len(matches):,} traces have ids that start with" if matches else "No file or stored trace is called"
        raise InputError(f"{cause} {path}. `cftokens traces` lists their ids.")
    return matches[0]


def branch_file(path: Path) -> Path:
    """Where the explorer keeps what it knows of a stored trace."""
    return _part("branches", to_write=path.exists()) / path.name


def delete(trace: PathLike) -> Path:
    path = locate(trace)
    if path.resolve().parent != folder().resolve() or not path.is_file():
        raise InputError(f"{trace} is no trace of {folder()}, so it is left alone. `cftokens traces` lists those.")
    try:
        path.unlink()
        branch_file(path).unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"Cannot delete {path}: {error.strerror}. Check its permissions.") from None
    return path
