"""An evaluation at a terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from cftokens.evaluation.results import Evaluation
from cftokens.report.evaluation_outline import outline
from cftokens.report.evaluation_tables import Table
from cftokens.report.terminal import line, table


def evaluation_view(evaluation: Evaluation) -> RenderableType:
    lines: list[RenderableType] = []
    for section in outline(evaluation):
        if lines:
            lines.append(Text())
        lines.append(line(section.heading, "bold"))
        for number, part in enumerate(section.parts):
            if not isinstance(part, Table):
                lines.append(line(part))
                continue
            if number:
                lines.append(Text())
            if part.caption:
                lines.append(line(part.caption))
            lines.append(table(part.header, part.rows))
            if part.footnote:
                lines.append(line(part.footnote))
    return Group(*lines)
