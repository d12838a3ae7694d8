"""The records of a prompt file, whatever its format."""

import gzip
import io
import json
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cftokens.base import files
from cftokens.base.errors import InputError, brief
from cftokens.datasets.conversations import is_conversation
from cftokens.datasets.layouts import LAYOUT_COLUMNS
from cftokens.datasets.records import Record, column_key, quoted
from cftokens.datasets.tables import Table
from cftokens.text.prompt import MAX_NESTING

MAX_FILE_BYTES = 500_000_000
MAX_RECORD_CHARACTERS = 10_000_000

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".txt", ".gz", ".parquet")
# Prose may open with a bracket too, as in "[INST] ..." or "{name} went home".
JSON_OPENING = re.compile(r"""\s*(\[\s*)*(\{\s*["'}]|\[\s*["\]])""")
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
TOO_DEEP = f"nested more than {MAX_NESTING} levels deep. Flatten the record."
_OTHER_SUFFIXES = {".yaml": "YAML", ".yml": "YAML", ".toml": "TOML", ".xml": "XML", ".html": "HTML"}
_OTHER_OPENINGS = {
    b"PK\x03\x04": "zip",
    b"\xd0\xcf\x11\xe0": "Microsoft Office",
    b"{\\rtf": "RTF",
    b"%PDF-": "PDF",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"\xfd7zXZ": "xz",
}
_PLACEHOLDERS = (
    (rb"\W*version https://git-lfs\.github\.com/spec/", "Git LFS", "git lfs pull"),
    (rb"(?:[./]*\.git)?/annex/objects/", "git-annex", "git annex get"),
    (rb"outs:\s+- (?:md5|hash|path|size):", "DVC", "dvc pull"),
)
_LARGEST_PLACEHOLDER = 1024  # bytes


@dataclass(frozen=True)
class PromptFile:
    """It is read once, since standard input cannot be read again."""

    name: str
    data: bytes

    @classmethod
    def read(cls, path: str) -> "PromptFile":
        """A file, or standard input for "-"."""
        name = "standard input" if path == "-" else path
        if path == "-":
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        else:
            with files.opened(path) as file:
                data = file.read(MAX_FILE_BYTES + 1)
        _check_size(len(data), name)
        return cls(name, _unpacked(data, name) if data.startswith(b"\x1f\x8b") else data)

    def records(self, known: set[str], header: list[str] | None) -> Iterator[Record]:
        """A table's header is recognised by the names in `known`, unless `header` gives the one that it lacks."""
        _check_is_no_placeholder(self.data, self.name)
        for record in self._parsed(known, header):
            _check_limits(record)
            yield record

    def _parsed(self, known: set[str], header: list[str] | None) -> Iterator[Record]:
        name = self.name
        suffix = Path(name.lower().removesuffix(".gz")).suffix
        if suffix == ".parquet" or self.data[:4] == self.data[-4:] == b"PAR1":
            yield from _parquet_records(self.data, name)
            return
        _check_format(self.data, name, suffix)
        text = files.decode(self.data, name).replace("\r", "\n")
        text = text.replace("\n\ufeff", "\n")  # files that were joined
        if not text.strip():
            return
        is_table = header or suffix in TABLE_SUFFIXES
        if suffix in JSON_SUFFIXES or (not is_table and JSON_OPENING.match(text[:10_000])):
            yield from _json_records(text, name, known)
            return
        table = Table(text, name, known, header)
        if is_table or table.is_plausible:
            yield from (Record(name, f"line {line}", row) for line, row in table.rows())
        else:
            lines = enumerate(text.split("\n"), start=1)  # not splitlines, which also breaks at U+2028
            yield from (Record(name, f"line {number}", line.rstrip()) for number, line in lines if line.strip())


def _check_size(size: int, name: str) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{name} is over the limit of {MAX_FILE_BYTES:,} bytes, counted unpacked. Split it.")


def _check_is_no_placeholder(data: bytes, name: str) -> None:
    for placeholder, tool, command in _PLACEHOLDERS:
        if len(data) < _LARGEST_PLACEHOLDER and re.match(placeholder, data):
            raise InputError(
                f"{name} is only a placeholder of {tool}: the repository was cloned without its large files."
                f" Run `{command}` there, or download the file itself."
            )


def _check_format(data: bytes, name: str, suffix: str) -> None:
    kind = next((kind for opening, kind in _OTHER_OPENINGS.items() if data.startswith(opening)), None)
    if kind and suffix in (".xlsx", ".xls", ".ods", ".docx"):
        kind = suffix[1:]
    kind = kind or _OTHER_SUFFIXES.get(suffix)
    if kind:
        raise InputError(
            f"{name} is in the {kind} format, which is not read. Save it as CSV, JSON Lines or plain text."
        )


def _unpacked(data: bytes, name: str) -> bytes:
    try:
        with gzip.open(io.BytesIO(data)) as file:
            size = 0
            while chunk := file.read(2**20):  # nothing is kept until the size is known
                size += len(chunk)
                _check_size(size, name)
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{name} is a damaged gzip file ({brief(error)}). Download it again.") from None


def _parquet_records(data: bytes, name: str) -> Iterator[Record]:
    import pyarrow.parquet

    def batches() -> Iterator[Any]:
        return file.iter_batches(batch_size=64, use_threads=False)

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        _check_size(max(sum(group.total_byte_size for group in groups), 8 * file.metadata.num_rows), name)
        size = 0
        for batch in batches():  # a value that repeats is stored once, so the metadata can say too little
            size += batch.nbytes
            _check_size(size, name)
        rows = (row for batch in batches() for row in batch.to_pylist())
        yield from (Record(name, f"row {number}", row, is_padded=True) for number, row in enumerate(rows))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{name} is a damaged Parquet file ({brief(error)}). Download it again.") from None


def _json_records(text: str, name: str, known: set[str]) -> list[Record]:
    """One value a line, or a single document: an array, an object around one, or pandas' {column: {row: value}}."""
    records = list(_json_values(text, name, 0, len(text)))
    document = records[0].value if len(records) == 1 else None
    if isinstance(document, list) and not is_conversation(document):
        return list(_json_values(text, name, text.index("[") + 1, text.rindex("]")))
    if not isinstance(document, dict) or "body" in document:
        return records
    if all(isinstance(cells, dict) for cells in document.values()):
        rows = dict.fromkeys(row for cells in document.values() for row in cells)
        return [
            Record(name, f"row {row}", {column: cells.get(row) for column, cells in document.items()}) for row in rows
        ]
    if (known - {"id"} | LAYOUT_COLUMNS).intersection(map(column_key, document)):
        return records
    lists = [key for key, value in document.items() if isinstance(value, list) and value]
    lists = [key for key in lists if isinstance(document[key][0], dict)] or lists
    if lists[1:]:
        raise InputError(f"{name}: {quoted(lists)} could each hold the prompts. Save one of them as a file of its own.")
    return [Record(name, f"{key}[{at}]", one) for key in lists for at, one in enumerate(document[key])] or records


def _json_values(text: str, name: str, start: int, stop: int) -> Iterator[Record]:
    # Unlike orjson, this decoder tells where a value ends, and reads the NaN that pandas leaves in gaps.
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=lambda _: None)
    line, counted = 1, 0
    while (gap := BETWEEN_VALUES.match(text, start)) and gap.end() < stop:
        start = gap.end()
        line += text.count("\n", counted, start)
        counted = start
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
