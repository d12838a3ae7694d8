"""The prompts that share a value in one column of their file."""

import re
from collections import defaultdict
from collections.abc import Sequence

from cftokens.core.errors import InputError, Note, warn
from cftokens.datasets.items import Item
from cftokens.datasets.records import Record, as_text, is_blank, parsed, quoted

#: The group of the prompts whose cell is empty.
BLANK = "(blank)"
MOST_GROUPS = 1_000


def groups_of(items: Sequence[Item], column: str) -> dict[str, list[int]]:
    """For each value, in order, the numbers of its prompts. A prompt whose cell is a list is in each of its groups."""
    records = [Record("The prompts", f"id {item.id!r}", item.fields) for item in items]
    if not any(record.columns(column.strip().casefold()) for record in records):
        columns = dict.fromkeys(name for item in items for name in item.fields)
        raise InputError(f"--by: the prompts have no column {column!r}. Choose one of {quoted(columns)}.")

    spellings: dict[str, str] = {}
    groups: dict[str, set[int]] = defaultdict(set)
    for number, record in enumerate(records):
        for value in _values(record, column):
            first = spellings.setdefault(value.casefold(), value)
            if first != value:
                warn(f"--by: {value!r} differs from {first!r} only in letter case, so they are one group.", Note)
            groups[first].add(number)
    if len(groups) > MOST_GROUPS:
        raise InputError(
            f"--by: the column {column!r} has {len(groups):,} values, and the limit is {MOST_GROUPS:,}."
            " Choose a column that sorts the prompts into a few kinds."
        )
    return {value: sorted(groups[value]) for value in sorted(groups, key=_natural_order)}


def _values(record: Record, column: str) -> list[str]:
    cell = record.cell(column)
    if isinstance(parsed(cell), list):  # a table holds a list as JSON text
        cell = parsed(cell)
    values = cell if isinstance(cell, list | tuple) else [cell]
    if any(isinstance(value, dict | list | tuple | bytes) for value in values):
        raise record.error(f"--by cannot make a group of what {column!r} holds. Choose a column of texts or numbers.")
    return [as_text(value).strip() for value in values if not is_blank(value)] or [BLANK]


def _natural_order(value: str) -> tuple[bool, list[str | float]]:
    """So "Level 2" comes before "Level 10"."""
    parts = re.split(r"((?:^-)?[0-9]+(?:\.[0-9]+)?)", value.casefold())
    return value == BLANK, [float(part) if at % 2 else part for at, part in enumerate(parts)]
