"""An evaluation as Markdown, for a pull request or a CI job's page."""

import re

from cftokens.evaluation.results import Evaluation
from cftokens.report.evaluation_outline import outline
from cftokens.report.evaluation_tables import Table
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


def to_markdown(evaluation: Evaluation) -> str:
    blocks = []
    for number, section in enumerate(outline(evaluation)):
        blocks.append(f"{'####' if number else '###'} {_text(section.heading)}")
        blocks += [_table(part) if isinstance(part, Table) else _paragraph(part) for part in section.parts]
    return "\n\n".join(blocks) + "\n"


def _table(table: Table) -> str:
    header, *rows = ("| " + " | ".join(map(_text, cells)) + " |" for cells in (table.header, *table.rows))
    lines = "\n".join([header, "|" + " --- |" * len(table.header), *rows])
    return "\n\n".join(filter(None, (_paragraph(table.caption), lines, _paragraph(table.footnote))))


def _paragraph(text: str) -> str:
    return _LIST_MARKER.sub(r"\1\\\2", _text(text))


def _text(text: str) -> str:
    """One line that shows as this very text."""
    escaped = _MARKUP.sub(r"\\\g<0>", harmless(" ".join(text.split())))
    return _GITHUB_FINDS.sub(r"\g<0><!---->", escaped)
