"""The prompts that belong together: the groups of --by, and the clusters that count as one prompt."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Sequence

from cftokens.base.errors import InputError, Note, warn
from cftokens.base.keys import key_of
from cftokens.datasets.items import Item
from cftokens.datasets.layouts import PASSAGE_COLUMN
from cftokens.datasets.records import Record, as_text, column_key, is_blank, parsed, quoted
from cftokens.evaluation.clusters import Clusters

#: The group of the prompts whose cell is empty.
BLANK = "(blank)"
MOST_GROUPS = 1_000


def groups_of(items: Sequence[Item], column: str) -> dict[str, list[int]]:
    """For each value, in order, the numbers of its prompts. A prompt whose cell is a list is in each of its groups."""
    spellings: dict[str, str] = {}
    groups: dict[str, set[int]] = defaultdict(set)
    for number, record in enumerate(_records(items, column, "--by")):
        for value in _values(record, column, "--by") or [BLANK]:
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


def clusters_of(items: Sequence[Item], column: str | None, prompts: Sequence[Hashable] = ()) -> Clusters:
    """Records are joined by the same prompt, by the same passage, or by a value in `column`.

    `prompts` tell the prompts apart, where the items do not hold all of them.
    """
    links: list[list[Hashable]] = [[prompt] for prompt in prompts or map(_whole_prompt, items)]
    passages = [_passages(item) for item in items]
    in_every_record = set.intersection(*passages)  # such as an instruction, which makes no questions more alike
    for own, found in zip(links, passages, strict=True):
        own += [("passage", passage) for passage in found - in_every_record]
    if column is not None:
        for own, record in zip(links, _records(items, column, "--cluster"), strict=True):
            own += [("value", value.casefold()) for value in _values(record, column, "--cluster")]
    return Clusters.joining(links)


def _whole_prompt(item: Item) -> str:
    """A key for it. Spaces and line breaks do not make a prompt another."""
    messages = [message | {"content": (message["content"] or "").split()} for message in item.messages]
    return key_of(messages, item.later, item.chat)


def _passages(item: Item) -> set[str]:
    record = Record("The prompts", f"id {item.id!r}", item.fields)
    cells = map(record.cell, _passage_columns(tuple(item.fields)))
    return {key_of(as_text(cell).split()) for cell in cells if isinstance(cell, str | list | dict) and cell}


@functools.lru_cache(64)
def _passage_columns(columns: tuple[str, ...]) -> list[str]:
    return [name for name in columns if PASSAGE_COLUMN.fullmatch(column_key(name))]


def _records(items: Sequence[Item], column: str, option: str) -> list[Record]:
    records = [Record("The prompts", f"id {item.id!r}", item.fields) for item in items]
    if not any(record.columns(column_key(column)) for record in records):
        columns = dict.fromkeys(name for item in items for name in item.fields)
        raise InputError(f"{option}: the prompts have no column {column!r}. Choose one of {quoted(columns)}.")
    return records


def _values(record: Record, column: str, option: str) -> list[str]:
    cell = record.cell(column)
    if isinstance(parsed(cell), list):  # a table holds a list as JSON text
        cell = parsed(cell)
    values = cell if isinstance(cell, list | tuple) else [cell]
    if any(isinstance(value, dict | list | tuple | bytes) for value in values):
        raise record.error(
            f"{option} cannot make a group of what {column!r} holds. Choose a column of texts or numbers."
        )
    return [unicodedata.normalize("NFC", as_text(value).strip()) for value in values if not is_blank(value)]


def _natural_order(value: str) -> tuple[bool, list[str | float]]:
    """So "Level 2" comes before "Level 10"."""
    parts = re.split(r"((?:^-)?[0-9]+(?:\.[0-9]+)?)", value.casefold())
    return value == BLANK, [float(part) if at % 2 else part for at, part in enumerate(parts)]
