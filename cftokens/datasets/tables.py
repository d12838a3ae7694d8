"""CSV and TSV as spreadsheets save them: any usual delimiter, a title above the header, blank rows."""

import csv
import io
import re
import string
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest

from cftokens.base.errors import InputError
from cftokens.datasets.layouts import LAYOUT_COLUMNS
from cftokens.datasets.records import column_key, quoted

DELIMITERS = ",\t;|"
HEADER_SEARCH_LINES = 30
HEADER_SEARCH_WIDTH = 100_000
# Text never holds a NUL, so the rows of a one-column table keep their unquoted commas.
NO_DELIMITER = "\0"
_SENTENCE = re.compile(r"[:?!] |[.?!]$|(?:\S+ ){4}")
_QUOTING = 'Quote the whole cell, and write "" for each quote inside it.'


class NoHeader(InputError):
    """No line of a table names a column that is wanted."""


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


class Table:
    """A text, taken for a table."""

    def __init__(self, text: str, name: str, known: set[str], names: list[str] | None) -> None:
        self._text = text
        self._name = name
        self._known = known
        self._header = _given_header(text, name, names) if names else _find_header(text, known, known)
        self._is_usual = bool(names or self._header.count(known))
        if not self._is_usual:
            self._known = known | LAYOUT_COLUMNS
            self._header = _find_header(text, self._known, known)
        self._has_header = bool(names or self._header.count(self._known))

    @property
    def is_plausible(self) -> bool:
        """Tell a table from lines of prose, one of which may well hold ", text," by chance."""
        header = self._header
        first_line, _ = next(_filled_lines(self._text))
        is_first = header.line == first_line
        count = header.count(self._known)
        if is_first and count > 1:
            return True
        is_prose = any(cell.startswith(" ") for cell in header.cells)
        if count == 1:
            is_prose |= any(_SENTENCE.search(cell) for cell in header.cells)
        return self._is_usual and not is_prose and (is_first or len(header.cells) > 1)

    def rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Each row under the header, with the line on which it starts."""
        header, names = self._header, self._header.names
        if not self._has_header:
            raise self._headerless()
        for column in filter(None, names):
            if names.count(column) > 1:
                raise self._error(header.line, f"two columns are called {column!r}. Rename one.")
        for line, padded in _rows_under(header, self._text, self._name):
            cells = _trimmed(padded)
            if not cells or [cell.strip() for cell in cells] == names:  # joined files repeat their header
                continue
            if len(padded) == 1 < len(names):  # a footer, or the rest of an unquoted cell
                raise self._error(line, f"one cell under a header of {len(names)}. Complete or remove the line.")
            if len(cells) > len(names):
                remedy = f"Put double quotes around cells that hold {header.delimiter!r}."
                raise self._error(line, f"{len(cells)} cells under a header of {len(names)}. {remedy}")
            count = self._swallowed(padded)
            if count:
                raise self._error(
                    line,
                    f"a double quote joins {count} lines that each look like a row. {_QUOTING}"
                    " If they are one cell, save the table as JSON Lines.",
                )
            yield line, {column: cell for column, cell in zip_longest(names, cells, fillvalue="") if column}

    def _swallowed(self, cells: list[str]) -> int:
        """How many lines a row has, if they would all be whole rows but for a stray quote."""
        delimiter, gaps = self._header.delimiter, len(self._header.cells) - 1
        lines = delimiter.join(re.sub(r"(?<=\d),(?=\d{3}\b)", "", cell) for cell in cells).split("\n")
        alike = all(line.count(delimiter) == gaps and delimiter + " " not in line for line in lines)
        return len(lines) if gaps and lines[1:] and alike else 0

    def _headerless(self) -> InputError:
        cells = _trimmed(max((_first_row(self._text, one) for one in DELIMITERS), key=len))
        letters = list(string.ascii_uppercase[: len(cells) - 2])
        is_choice = len(letters) > 1 and cells[-1].strip() in letters
        example = ",".join(["question", *letters, "answer"] if is_choice else ["prompt", "answer"][: len(cells)])
        return NoHeader(
            f"{self._name}, line {self._header.line}: no prompt column among {quoted(cells)}. Name it with"
            f" --prompt-column, or use --template. If the table has no header, name its columns, as in"
            f" --columns {example}."
        )

    def _error(self, line: int, cause_and_remedy: str) -> InputError:
        return InputError(f"{self._name}, line {line}: {cause_and_remedy}")


def _find_header(text: str, known: set[str], usual: set[str]) -> Header:
    """The earliest line with the most `known` column names, split at the delimiter that suits it best."""
    candidates = [
        Header(number, next(csv.reader([line[:HEADER_SEARCH_WIDTH]], delimiter=delimiter)), delimiter)
        for number, line in islice(_filled_lines(text), HEADER_SEARCH_LINES)
        for delimiter in DELIMITERS
    ]
    return max(
        (header for header in candidates if not _is_data(header, candidates, known, usual)),
        key=lambda header: (header.count(known), -header.line, len(header.cells)),
    )


def _given_header(text: str, name: str, names: list[str]) -> Header:
    widths = {delimiter: len(_trimmed(_first_row(text, delimiter))) for delimiter in DELIMITERS}
    delimiter = min(widths, key=lambda delimiter: abs(widths[delimiter] - len(names)))
    if names[1:] and widths[delimiter] != len(names):
        raise InputError(
            f"--columns names {len(names)} columns, and the first row of {name} has {max(widths.values())} cells."
            " Name each of them."
        )
    return Header(0, names, delimiter)


def _first_row(text: str, delimiter: str) -> list[str]:
    return next(filter(_trimmed, csv.reader(io.StringIO(text[:HEADER_SEARCH_WIDTH]), delimiter=delimiter)), [""])


def _is_data(row: Header, candidates: list[Header], known: set[str], usual: set[str]) -> bool:
    """One usual name is weak evidence: under a line of the same width, "text" is only a cell's value."""
    if not row.count(known) or row.count(usual) > 1 or len(row.names) == 1:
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
    usual_limit = csv.field_size_limit(len(text) + 1)  # the default is less than a long prompt
    try:
        for cells in reader:
            rows.append((line, cells))
            line = header.line + reader.line_num + 1
    except csv.Error:
        cause = "a cell opens with a double quote but does not end with one"
        raise InputError(f"{name}, line {line}: {cause}. {_QUOTING}") from None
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
