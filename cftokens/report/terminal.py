"""An outline at a terminal. Text from users and models is always shown as text, never obeyed."""

import re

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table as Grid
from rich.text import Text

from cftokens.report.outline import AtTerminal, Heading, Lead, Outline, Part, Quote, Table, plain, without_page

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def to_terminal(outline: Outline, styled: bool = False) -> RenderableType:
    """Without styles, as in a pipe, differences are marked with brackets."""
    lines: list[RenderableType] = []
    before: Part | None = None
    for part in without_page(outline.parts):
        if before is not None and _needs_gap(before, part):
            lines.append(Text())
        lines += _lines(part, styled)
        before = part
    return Group(*lines)


def _needs_gap(before: Part, part: Part) -> bool:
    if isinstance(part, Lead | Heading):
        return not isinstance(before, Heading)
    blocks = Table | Quote | AtTerminal
    return isinstance(before, blocks) or (isinstance(part, blocks) and not isinstance(before, Heading))


def _lines(part: Part, styled: bool) -> list[RenderableType]:
    if isinstance(part, Lead | Heading):
        return [line(part.text, "bold")]
    if isinstance(part, AtTerminal):
        return [part.draw(styled)]
    if isinstance(part, Table):
        caption, footnote = ([line(text)] if text else [] for text in (part.caption, part.footnote))
        return [*caption, _grid(part), *footnote]
    return [line(part.text if isinstance(part, Quote) else str(part))]


def harmless(text: str) -> str:
    """Escape sequences and direction overrides, spelled out."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def line(text: str, style: str = "") -> Text:
    return Text(harmless(text), style)


def _grid(table: Table) -> Grid:
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in table.header:
        grid.add_column(line(name), overflow="fold")
    for row in table.listed_rows:
        grid.add_row(*(line(plain(cell)) for cell in row))
    return grid
