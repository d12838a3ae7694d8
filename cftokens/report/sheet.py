"""CSV that is safe to open in a spreadsheet, although models wrote some of its cells."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable
from itertools import chain
from numbers import Real

FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f\ufeff]*[=+\-@＝＋－＠]")
# Excel spills text past 32,767 UTF-16 units into new cells, where it could start a formula.
MAX_CELL_UNITS = 32_000


def csv_bytes(header: Iterable[str], rows: Iterable[Iterable[object]]) -> bytes:
    """UTF-8 with the BOM that Excel needs. Numbers stay numbers, lists become JSON, and None is empty."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_cell, row) for row in chain([header], rows))
    return buffer.getvalue().encode("utf-8-sig", errors="replace")


def _cell(value: object) -> object:
    if isinstance(value, Real):
        return value if isinstance(value, int) or math.isfinite(value) else ""
    if isinstance(value, dict | list | tuple):
        value = json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)
    text = "" if value is None else _shortened(str(value))
    return f"'{text}" if FORMULA.match(text) else text


def _shortened(text: str) -> str:
    data = text.encode("utf-16-le", errors="replace")
    if len(data) <= 2 * MAX_CELL_UNITS:
        return text
    return data[: 2 * MAX_CELL_UNITS].decode("utf-16-le", errors="ignore") + "…"
