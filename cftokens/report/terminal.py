"""What the terminal's views are made of. Text from users and models is always shown as text, never obeyed."""

import re
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """Escape sequences and direction overrides, spelled out."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def line(text: str, style: str = "") -> Text:
    return Text(harmless(text), style)


def table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        made.add_column(line(name), overflow="fold")
    for row in rows:
        made.add_row(*(line(str(cell)) for cell in row))
    return made
