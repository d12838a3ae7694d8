"""What a result says, and in which order. `terminal.py`, `markdown.py` and `html.py` each show any outline.

A plain `str` is a paragraph, and an empty one is left out. All text is shown as text, and never obeyed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Lead:
    """The answer, in one sentence. It comes first."""

    text: str


@dataclass(frozen=True)
class Heading:
    text: str
    #: What links on a page call it.
    anchor: str = ""


@dataclass(frozen=True)
class Note:
    """A paragraph that matters less. On a page it is smaller, and has `kind` as a CSS class."""

    text: str
    kind: str = "closing"


@dataclass(frozen=True)
class Glossary:
    """What the words above it mean. Only a page shows it, since a terminal would repeat it after every command."""

    text: str


@dataclass(frozen=True)
class Changed:
    """What a counterfactual changed, in words."""

    words: str


@dataclass(frozen=True)
class Quote:
    """What a model or a user wrote, with its line breaks."""

    text: str


@dataclass(frozen=True)
class Terms:
    """The meanings of a table's columns."""

    meanings: Mapping[str, str]


@dataclass(frozen=True)
class Cell:
    """A cell of a table, of which a page shows more than `text`."""

    text: str
    #: The text in full, and a label to stand above it.
    whole: str = ""
    label: str = ""
    link: str = ""
    #: A step and a token, whose branch the explorer can open.
    rival: tuple[int, int] | None = None


@dataclass(frozen=True)
class Bar:
    #: From 0 to 1.
    share: float
    stands_out: bool = False


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str | Cell | Bar]]
    caption: str = ""
    #: A CSS class.
    kind: str = ""
    #: A page shows all rows. Elsewhere only these are shown, by their numbers, and the footnote tells of the rest.
    listed: Sequence[int] | None = None
    footnote: str = ""

    @property
    def listed_rows(self) -> list[Sequence[str | Cell | Bar]]:
        return list(self.rows) if self.listed is None else [self.rows[number] for number in self.listed]


@dataclass(frozen=True)
class Card:
    """Parts that a page puts in one box, with `kind` as its CSS class."""

    kind: str
    parts: Sequence["Part"]


@dataclass(frozen=True)
class AtTerminal:
    """Marked text. `draw` is told whether the terminal has styles, and returns what rich can print."""

    draw: Callable[[bool], Any]


@dataclass(frozen=True)
class Drawing:
    """Tokens, grids, plots and transcripts. A page calls `macro`, which is FILE.NAME in templates/."""

    macro: str
    arguments: Sequence[Any]
    #: What stands in its place where there is no page.
    otherwise: Sequence["Part"] = ()


Part = str | Lead | Heading | Note | Glossary | Changed | Quote | Terms | Table | Card | AtTerminal | Drawing


@dataclass(frozen=True)
class Outline:
    title: str
    parts: Sequence[Part]
    #: Names that the user chose, and that its sentences hold without quotation marks.
    names: Sequence[str] = ()


def without_page(parts: Sequence[Part]) -> Iterator[Part]:
    """The parts in a row, with no cards and no drawings. Notes, terms and changes are paragraphs."""
    for part in parts:
        if isinstance(part, Card):
            yield from without_page(part.parts)
        elif isinstance(part, Drawing):
            yield from without_page(part.otherwise)
        elif isinstance(part, Terms):
            yield from (f"{term}: {meaning}." for term, meaning in part.meanings.items())
        elif isinstance(part, Changed):
            yield f"What was changed: {part.words}"
        elif isinstance(part, Note):
            yield from without_page([part.text])
        elif part and not isinstance(part, Glossary):
            yield part


def plain(cell: str | Cell | Bar) -> str:
    if isinstance(cell, Bar):
        return "█" * round(20 * cell.share)
    return cell.text if isinstance(cell, Cell) else cell
