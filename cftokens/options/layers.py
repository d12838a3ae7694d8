"""Sets of layers as a model's name spells them, such as 0+28-31."""

import re
from collections.abc import Iterable

from cftokens.base.errors import InputError

_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")


def parse_layers(text: str) -> tuple[int, ...]:
    layers: set[int] = set()
    for piece in text.split("+"):
        found = _RANGE.fullmatch(piece)
        numbers = range(int(found[1]), int(found[2] or found[1]) + 1) if found else ()
        if not numbers:
            raise InputError(
                f"keep={text} does not name layers. Count them from 0, and join numbers or ranges with +,"
                " as in keep=0+28-31."
            )
        layers.update(numbers)
    return tuple(sorted(layers))


def spell_layers(layers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for layer in sorted(layers):
        if runs and runs[-1][-1] == layer - 1:
            runs[-1].append(layer)
        else:
            runs.append([layer])
    return "+".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def check_layers(layers: Iterable[int], count: int, label: str, named_by: str) -> None:
    missing = [layer for layer in layers if layer >= count]
    if missing:
        raise InputError(
            f"{named_by} names layer {min(missing)}, but {label} has only the layers 0 to {count - 1}."
            " Check that it was meant for this model."
        )
