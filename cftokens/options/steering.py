"""Which steering vectors a model was given: a file, and how strongly it is applied."""

import hashlib
import math
import os
from dataclasses import dataclass, field
from pathlib import Path

from cftokens.base.errors import InputError
from cftokens.base.files import PathLike

#: The vectors of a model with 126 layers of width 16,384 take 8 MB.
_LARGEST_FILE = 2**26


@dataclass(frozen=True)
class Steering:
    """Two are equal if they steer alike, wherever their files lie."""

    #: An absolute path.
    path: str = field(compare=False)
    scale: float
    #: A hash of the file's bytes.
    fingerprint: str

    @classmethod
    def of(cls, given: PathLike | None) -> "Steering | None":
        """From FILE or FILE:SCALE. An empty text means no steering."""
        if not given:
            return None
        name, scale = _file_and_scale(os.fspath(given))
        path = Path(name).expanduser().absolute()
        if not path.is_file():
            raise InputError(f"There is no steering file {name}. Check the path: --steer takes FILE or FILE:SCALE.")
        return cls(str(path), scale, fingerprint_of(path))

    def __str__(self) -> str:
        name = Path(self.path).name
        return name if self.scale == 1 else f"{name}:{self.scale:g}"

    @property
    def identity(self) -> tuple[str, float]:
        return self.fingerprint, self.scale

    @property
    def label_ending(self) -> str:
        """What it adds to a model's label."""
        return f" steered by {self}"


def fingerprint_of(path: Path) -> str:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise InputError(
                f"{path} is larger than {_LARGEST_FILE >> 20} MB, which is too large for steering vectors."
                " If it is a model, give it to --model."
            )
        return hashlib.blake2b(path.read_bytes(), digest_size=8).hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read the steering file {path}: {error.strerror}. Check its permissions.") from None


def _file_and_scale(text: str) -> tuple[str, float]:
    name, colon, ending = text.rpartition(":")
    if not colon or not os.path.isfile(os.path.expanduser(name)):  # noqa: PTH111, PTH113
        return text, 1.0
    try:
        scale = float(ending)
    except ValueError:
        scale = math.nan
    if not math.isfinite(scale):
        raise InputError(f"The scale in --steer {text} is not a number. Write it as in {name}:0.5 or {name}:-2.")
    return name, scale
