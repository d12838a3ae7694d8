"""CSV and TSV as spreadsheets save them: any usual delimiter, a title above the header, blank rows."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest

from cftokens.core.errors import InputError

DELIMITERS = ",\t;|"
HEADER_SEARCH_LINES = 30
HEADER_SEARCH_WIDTH = 100_000
# Text never holds a NUL, so the rows of a one-column table keep their unquoted commas.
NO_DELIMITER = "\0"


@dataclass(frozen=True)
class Header:
    line: int
    cells: list[str]
    delimiter: str

    @property
    def names(self) -> list[str]:
        return _trimmed([cell.strip() for cell in self.cells])

    def count(self, known: set[str]) -> int:
        return len(known.intersection(map(column_key, self.names)))


def column_key(name: object) -> str:
    """Column names match whatever their letter case and padding."""
    return str(name).strip().casefold()


def find_header(text: str, known: set[str]) -> Header:
    """The earliest line with the most `known` column names, split at the delimiter that suits it best."""
    candidates = [
        Header(number, next(csv.reader([line[:HEADER_SEARCH_WIDTH]], delimiter=delimiter)), delimiter)
        for number, line in islice(_filled_lines(text), HEADER_SEARCH_LINES)
        for delimiter in DELIMITERS
    ]
    return max(
        (header for header in candidates if not _is_data(header, candidates, known)),
        key=lambda header: (header.count(known), -header.line, len(header.cells)),
    )


def looks_like_table(text: str, known: set[str]) -> bool:
    """Tell a table from lines of prose, one of which may well hold ", text," by chance."""
    header = find_header(text, known)
    is_first = header.line == next(_filled_lines(text))[0]
    if is_first and header.count(known) > 1:
        return True
    spaced_like_prose = any(cell.startswith(" ") for cell in header.cells)
    return header.count(known) > 0 and not spaced_like_prose and (is_first or len(header.cells) > 1)


def table_rows(text: str, name: str, known: set[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row under the header, with the line on which it starts."""
    header = find_header(text, known)
    names = header.names
    for column in filter(None, names):
        if names.count(column) > 1:
            raise InputError(f"{name}, line {header.line}: two columns are called {column!r}. Rename one.")
    for line, padded in _rows_under(header, text, name):
        cells = _trimmed(padded)
        if not cells or [cell.strip() for cell in cells] == names:  # joined files repeat their header
            continue
        if len(padded) == 1 < len(names):  # a footer, or the rest of an unquoted cell
            raise InputError(
                f"{name}, line {line}: one cell under a header of {len(names)}. Complete or remove the line."
            )
        if len(cells) > len(names):
            raise InputError(
                f"{name}, line {line}: {len(cells)} cells under a header of {len(names)}. "
                f"Put double quotes around cells that hold {header.delimiter!r}."
            )
        yield line, {column: cell for column, cell in zip_longest(names, cells, fillvalue="") if column}


def _is_data(row: Header, candidates: list[Header], known: set[str]) -> bool:
    """One known name is weak evidence: under a line of the same width, "text" is only a cell's value."""
    if row.count(known) != 1 or len(row.names) == 1:
        return False
    above = (other for other in candidates if other.line < row.line and other.delimiter == row.delimiter)
    return any(len(other.names) == len(row.names) for other in above)


def _rows_under(header: Header, text: str, name: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(
        islice(io.StringIO(text), header.line, None),
        delimiter=header.delimiter if len(header.cells) > 1 else NO_DELIMITER,
        skipinitialspace=len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:]),
        strict=True,
    )
    rows, line = [], header.line + 1
    usual_limit = csv.field_size_limit(len(text))  # the default is less than a long prompt
    try:
        for cells in reader:
            rows.append((line, cells))
            line = header.line + reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"{name}, line {line}: a cell opens with a double quote but does not end with one. "
            'Quote the whole cell, and write "" for each quote inside it.'
        ) from None
    finally:
        csv.field_size_limit(usual_limit)
    return rows


def _filled_lines(text: str) -> Iterator[tuple[int, str]]:
    lines = enumerate(io.StringIO(text), start=1)
    return ((number, line) for number, line in lines if re.search(r"\S", line))


def _trimmed(cells: list[str]) -> list[str]:
    """Spreadsheets pad rows with empty cells."""
    last = max((index for index, cell in enumerate(cells) if cell.strip()), default=-1)
    return cells[: last + 1]
