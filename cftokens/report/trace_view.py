"""A trace, and a list of traces, at a terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from cftokens.records.listing import Listed
from cftokens.records.trace import Trace
from cftokens.report import layout, phrases
from cftokens.report.terminal import harmless, line

_COLUMN_WIDTH = 32


def trace_view(trace: Trace) -> RenderableType:
    parts = [line(phrases.written(trace), "bold"), line(f"Settings: {phrases.summary(trace)}")]
    if trace.changes:
        parts.append(line(f"What was changed: {'; '.join(trace.changes)}"))
    parts.append(Text())
    parts += [line(f"{name}: {text}") for name, text in layout.named_parts(trace.prompt)]
    if trace.reasoning is not None:
        parts += [Text(), line(f"Thinking: {trace.reasoning}", "dim")]
    parts += [Text(), line(trace.reply)]
    notes = [f"Tool call: {layout.tool_call(call)}" for call in trace.tool_calls]
    if overruling := phrases.overruling(trace):
        notes.append(overruling)
    if notes:
        parts += [Text(), *map(line, notes)]
    return Group(*parts)


def listing_heading(traces: list[Listed]) -> str:
    return f"Found {phrases.count(len(traces), 'trace')}, newest first: id, time, model, prompt and what was changed."


def listing_text(traces: list[Listed]) -> str:
    """Plain lines, since a table of thousands takes seconds to lay out."""
    model_width = min(max(len(one.model) for one in traces), _COLUMN_WIDTH)
    lines = []
    for one in traces:
        time = one.time[:16].replace("T", " ")
        prompt = layout.first_words(one.prompt, _COLUMN_WIDTH).ljust(_COLUMN_WIDTH)
        cells = (one.id, time, one.model.ljust(model_width), prompt, "; ".join(one.changes))
        lines.append(harmless("  ".join(cells).replace("\n", " ").rstrip()) + "\n")
    return "".join(lines)
