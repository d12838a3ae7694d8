"""The outline of what `doctor` found."""

from cftokens.backends.diagnosis import Diagnosis
from cftokens.report.outline import Lead, Outline, Part, Table


def outline(diagnosis: Diagnosis) -> Outline:
    checks = [[one.device, one.name, "passed" if one.passed else "FAILED", one.detail] for one in diagnosis.checks]
    parts: list[Part] = [
        Lead(_answer(diagnosis)),
        Table(("Device", "Check", "Result", "Details"), checks),
        *(f"Device {device.name}: {device.description}" for device in diagnosis.devices),
        f"Backends: {_listed(diagnosis.backends)}",
        f"Versions: {_listed(diagnosis.versions)}",
    ]
    return Outline("Doctor", parts)


def _answer(diagnosis: Diagnosis) -> str:
    total = len(diagnosis.checks)
    failed = [check for check in diagnosis.checks if not check.passed]
    if failed:
        places = ", ".join(dict.fromkeys(check.device for check in failed))
        return f"{len(failed)} of {total} checks failed, on {places}."
    if len(diagnosis.devices) == 1:
        return f"All {total} checks passed on the CPU, and torch finds no GPU here."
    return f"All {total} checks passed, on {', '.join(device.name for device in diagnosis.devices)}."


def _listed(versions: dict[str, str | None]) -> str:
    present = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    absent = ", ".join(name for name, version in versions.items() if not version)
    return f"{present}. Not found: {absent}." if absent else f"{present}."
