"""The outline of a trace, and a list of traces."""

from cftokens.records.listing import Listed
from cftokens.records.trace import Trace
from cftokens.report import layout, phrases
from cftokens.report.outline import Changed, Drawing, Lead, Outline, Part, Quote
from cftokens.report.terminal import harmless

_COLUMN_WIDTH = 32


def outline(trace: Trace) -> Outline:
    changes = Changed("; ".join(trace.changes)) if trace.changes else ""
    text = Drawing("tokens.one_text", [trace], _in_words(trace))
    return Outline("Trace", [Lead(phrases.written(trace)), changes, text])


def _in_words(trace: Trace) -> list[Part]:
    prompt = "\n".join(f"{name}: {text}" for name, text in layout.named_parts(trace.prompt))
    parts: list[Part] = [f"Settings: {phrases.summary(trace)}", Quote(prompt)]
    if trace.reasoning is not None:
        parts.append(Quote(f"Thinking: {trace.reasoning}"))
    calls = (f"Tool call: {layout.tool_call(call)}" for call in trace.tool_calls)
    return [*parts, Quote(trace.reply), *calls, phrases.overruling(trace) or ""]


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
