"""The records of a prompt file, whatever its format, each with the place where it stands."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cftokens.core.errors import InputError, brief
from cftokens.core.files import decode
from cftokens.study.tables import looks_like_table, table_rows

MAX_FILE_BYTES = 500_000_000
MAX_RECORD_CHARACTERS = 10_000_000
MAX_NESTING = 100

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
# Prose may open with a bracket too, as in "[INST] ..." or "{name} went home".
JSON_OPENING = re.compile(r"""\s*(\[\s*)*(\{\s*["'}]|\[\s*["\]])""")
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
TOO_DEEP = f"nested more than {MAX_NESTING} levels deep. Flatten the record."


@dataclass(frozen=True)
class Record:
    source: str
    position: str
    value: Any

    def error(self, cause_and_remedy: str) -> InputError:
        return InputError(f"{self.source}, {self.position}: {cause_and_remedy}")


def source_name(path: str) -> str:
    return "standard input" if path == "-" else path


def read_records(path: str, columns: set[str]) -> Iterator[Record]:
    """Read a file, or standard input for "-". A table's header is recognised by the names in `columns`."""
    name = source_name(path)
    for record in _parse(_read(path), name, columns):
        _check_limits(record)
        yield record


def is_conversation(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in value)
    )


def _read(path: str) -> str:
    name = source_name(path)
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        else:
            with Path(path).open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{name} is over the limit of {MAX_FILE_BYTES:,} bytes. Split it.")
    return decode(data, name).replace("\r", "\n")


def _parse(text: str, name: str, columns: set[str]) -> Iterator[Record]:
    if not text.strip():
        return
    suffix = Path(name).suffix.lower()
    if suffix in JSON_SUFFIXES or (suffix not in TABLE_SUFFIXES and JSON_OPENING.match(text[:10_000])):
        yield from _json_records(text, name)
    elif suffix in TABLE_SUFFIXES or looks_like_table(text, columns):
        yield from (Record(name, f"line {line}", row) for line, row in table_rows(text, name, columns))
    else:
        lines = enumerate(text.split("\n"), start=1)  # not splitlines, which also breaks at U+2028
        yield from (Record(name, f"line {number}", line.rstrip()) for number, line in lines if line.strip())


def _json_records(text: str, name: str) -> list[Record]:
    """One value a line, or a single document: an array, or pandas' {column: {row: value}}."""
    records = list(_json_values(text, name, 0, len(text)))
    document = records[0].value if len(records) == 1 else None
    if isinstance(document, list) and not is_conversation(document):
        return list(_json_values(text, name, text.index("[") + 1, text.rindex("]")))
    if isinstance(document, dict) and all(isinstance(cells, dict) for cells in document.values()):
        rows = dict.fromkeys(row for cells in document.values() for row in cells)
        return [
            Record(name, f"row {row}", {column: cells.get(row) for column, cells in document.items()}) for row in rows
        ]
    return records


def _json_values(text: str, name: str, start: int, stop: int) -> Iterator[Record]:
    # Unlike orjson, this decoder tells where a value ends, and reads the NaN that pandas leaves in gaps.
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=lambda _: None)
    line, counted = 1, 0
    while (gap := BETWEEN_VALUES.match(text, start)) and gap.end() < stop:
        start = gap.end()
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, start = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A line that stops short is only noticed on the next one.
            line += text[start : error.pos].rstrip().count("\n")
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            raise InputError(f"{name}, line {line}: not valid JSON ({cause}). Mend the line.") from None
        except RecursionError:
            raise InputError(f"{name}, line {line}: {TOO_DEEP}") from None
        except ValueError as error:
            raise InputError(f"{name}, line {line}: {brief(error)}. Mend the record.") from None
        yield Record(name, f"line {line}", value)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    return members


def _check_limits(record: Record) -> None:
    level, characters = [record.value], 0
    for _ in range(MAX_NESTING + 1):
        characters += sum(len(value) if isinstance(value, str) else 1 for value in level)
        if characters > MAX_RECORD_CHARACTERS:
            raise record.error(f"over the limit of {MAX_RECORD_CHARACTERS:,} characters. Shorten it.")
        containers = [value for value in level if isinstance(value, dict | list)]
        if not containers:
            return
        level = [part for box in containers for part in (box.values() if isinstance(box, dict) else box)]
    raise record.error(TOO_DEEP)
