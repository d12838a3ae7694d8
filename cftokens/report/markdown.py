"""An outline as Markdown, for a pull request or a CI job's page."""

import re

from cftokens.report.outline import Heading, Lead, Outline, Quote, Table, plain, without_page
from cftokens.report.terminal import harmless

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$#]")
_LIST_MARKER = re.compile(r"^(\d*)([-+.)])(?= |-)")
# GitHub finds mentions, issues, emoji and addresses after it has read the escapes. An empty comment splits them.
_GITHUB_FINDS = re.compile(
    r"""
    (?<!\w) @ (?=\w) | @ (?=[\w-]+\.\w)   # a mention, an email address
    | \# (?=\d) | \bGH- (?=\d)            # an issue
    | (?<!\w) : (?=[\w+-]+:)              # an emoji
    | : (?=//) | \bwww (?=\.)             # a web address
    """,
    re.VERBOSE,
)
# A number would join the right-to-left words before it, and its sign would move.
_RIGHT_TO_LEFT_BEFORE_NUMBER = re.compile(r"[\u0590-\u08ff\ufb1d-\ufefc](?=\W{2,9}\d)")


def to_markdown(outline: Outline) -> str:
    blocks = []
    for part in without_page(outline.parts):
        if isinstance(part, Lead | Heading):
            blocks.append(f"{'###' if isinstance(part, Lead) else '####'} {_text(part.text)}")
        elif isinstance(part, Table):
            blocks.append(_table(part))
        elif isinstance(part, Quote):
            blocks.append(f"> {_paragraph(part.text)}")
        elif isinstance(part, str):
            blocks.append(_paragraph(part))
    return "\n\n".join(blocks) + "\n"


def _table(table: Table) -> str:
    texts = ([_text(plain(cell)) for cell in cells] for cells in (table.header, *table.listed_rows))
    header, *rows = ("| " + " | ".join(cells) + " |" for cells in texts)
    lines = "\n".join([header, "|" + " --- |" * len(table.header), *rows])
    return "\n\n".join(filter(None, (_paragraph(table.caption), lines, _paragraph(table.footnote))))


def _paragraph(text: str) -> str:
    return _LIST_MARKER.sub(r"\1\\\2", _text(text))


def _text(text: str) -> str:
    """One line that shows as this very text."""
    escaped = _MARKUP.sub(r"\\\g<0>", harmless(" ".join(text.split())))
    return _RIGHT_TO_LEFT_BEFORE_NUMBER.sub(r"\g<0>&lrm;", _GITHUB_FINDS.sub(r"\g<0><!---->", escaped))
