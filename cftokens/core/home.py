"""The runs folder, which keeps every trace that the command line and the explorer make."""

import datetime
import os
import uuid
from pathlib import Path

import platformdirs

from cftokens.core.errors import InputError
from cftokens.core.files import PathLike


def folder() -> Path:
    return Path(os.environ.get("CFTOKENS_HOME") or platformdirs.user_data_dir("cftokens")).expanduser() / "runs"


def new_path() -> Path:
    """A path that no trace has. Names sort by time."""
    now = datetime.datetime.now(datetime.UTC)
    return folder() / f"{now:%Y%m%d-%H%M%S-%f}-{uuid.uuid4().hex[:4]}.json"


def newest() -> Path | None:
    return max(folder().glob("[0-9]*-*-*-*.json"), default=None)


def locate(path: PathLike) -> Path:
    """The file that a user means: `last` is the newest trace."""
    if path != "last":
        return Path(path)
    if found := newest():
        return found
    raise InputError(f"There is no last trace: {folder()} holds none. Run `cftokens generate` first.")
