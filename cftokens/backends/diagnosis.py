"""What `doctor` found out about a machine."""

from dataclasses import dataclass

from cftokens.base.results import Result


@dataclass(frozen=True)
class Device:
    #: As --device takes it.
    name: str
    description: str


@dataclass(frozen=True)
class Check:
    device: str
    name: str
    passed: bool
    #: What went wrong, or else what was found. It may be empty.
    detail: str


@dataclass(frozen=True)
class Diagnosis(Result):
    #: Whether every check passed.
    passed: bool
    #: Of Python, the system and the libraries. None stands for one that is not there.
    versions: dict[str, str | None]
    devices: tuple[Device, ...]
    #: The version of each backend, or None.
    backends: dict[str, str | None]
    checks: tuple[Check, ...]
