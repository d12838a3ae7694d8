"""The code that a program imports from outside its working folder."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from cftokens.base.hashes import file_hash
from cftokens.base.keys import key_of

_IMPORT = re.compile(rb"^\s*(?:from|import) +(\w+)", re.MULTILINE)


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
    """A folder without `__init__.py` is a package too, if a module here imports it."""
    modules = [module for module in place.glob("*.py") if module.is_file()]
    imported = {os.fsdecode(name) for module in modules for name in _IMPORT.findall(module.read_bytes())}
    yield from modules
    for package in place.glob("*/"):
        if package.name in imported or os.path.isfile(package / "__init__.py"):  # noqa: PTH113
            yield from package.rglob("*.py")
