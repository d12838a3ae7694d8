"""The code that a program imports from outside its working folder."""

import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from cftokens.base.hashes import file_hash
from cftokens.base.keys import key_of


def is_environment(path: Path) -> bool:
    """Whether it is a folder of installed packages, which is too large to copy."""
    if not path.is_dir():
        return False
    return path.name == "node_modules" or (path / "pyvenv.cfg").is_file() or (path / "conda-meta").is_dir()


def packages_hash(environment: Path) -> str:
    """Of the names and versions of its packages."""
    python = sorted(path.name for path in environment.glob("[lL]ib/*/site-packages/*.dist-info"))
    node = [file_hash(path) for path in environment.glob(".package-lock.json")]
    return key_of(python, node)


def outside_hashes(command: str, named: Iterable[str], folder: Path) -> dict[str, str]:
    """Of the packages that are installed beside the command, and of the modules on its scripts' import path."""
    environment = Path(shutil.which(command) or command).absolute().parent.parent
    hashes = {"the packages that are installed": packages_hash(environment)}
    places = {Path(name).resolve().parent for name in named if name.endswith(".py")}
    places |= {Path(place).resolve() for place in os.environ.get("PYTHONPATH", "").split(os.pathsep)}
    for place in sorted(places):
        if not place.is_relative_to(folder):
            hashes |= {str(module): file_hash(module) for module in _modules_in(place) if module.is_file()}
    return hashes


def _modules_in(place: Path) -> Iterator[Path]:
    yield from place.glob("*.py")
    for package in place.glob("*/__init__.py"):
        yield from package.parent.rglob("*.py")
