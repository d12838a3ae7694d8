"""A comparison of two texts at a terminal."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from cftokens.records.comparison import Comparison, Side, align
from cftokens.records.trace import Rival, Trace
from cftokens.report import comparison_phrases, phrases
from cftokens.report.terminal import harmless, line, table

#: For each text: the colour of what the other text lacks, and the brackets that mark it where there is no colour.
_FACTUAL_MARKS = ("red", "[-", "-]")
_COUNTERFACTUAL_MARKS = ("green", "{+", "+}")


def comparison_view(comparison: Comparison, styled: bool) -> RenderableType:
    """Without styles, differences are marked as in a word diff."""
    a, b = comparison.factual, comparison.counterfactual
    spans = align(a.text, b.text)
    parts: list[RenderableType] = [
        line(comparison_phrases.answer(comparison), "bold"),
        line(f"What was changed: {comparison_phrases.changed(comparison)}"),
        line(comparison_phrases.noise(comparison)),
        Text(),
        line(f"Factual, the original text ({a.model.label} · {phrases.ending(a)})", "bold"),
        _marked(a, [(span.factual, span.same) for span in spans], _FACTUAL_MARKS, styled),
        *_overruling(a),
        Text(),
        line(f"Counterfactual, after the change ({b.model.label} · {phrases.ending(b)})", "bold"),
        _marked(b, [(span.counterfactual, span.same) for span in spans], _COUNTERFACTUAL_MARKS, styled),
        *_overruling(b),
    ]
    marks = "Underlined words" if styled else "Words in [-these-] or {+these+} brackets"
    if comparison.goes_on:
        parts += [Text(), line(f"{marks} are the continuation.")]
    elif comparison.rivals:
        note = f"{marks} are in one text only. {comparison_phrases.distance(comparison) or ''}"
        parts += [Text(), line(note.strip()), Text(), line("The first difference", "bold")]
        parts += [line(f"{phrases.STEPS} {comparison_phrases.race_note(comparison)}"), _races(comparison)]
    return Group(*parts)


def samples_view(comparisons: Sequence[Comparison], styled: bool) -> RenderableType:
    """One comparison for each seed."""
    parts: list[RenderableType] = [line(comparison_phrases.answer_for_several(comparisons), "bold")]
    for comparison in comparisons:
        parts += [Text(), line(f"Seed {comparison.factual.seed}", "reverse"), comparison_view(comparison, styled)]
    return Group(*parts)


def _overruling(trace: Trace) -> list[Text]:
    sentence = phrases.overruling(trace)
    return [Text(), line(sentence)] if sentence else []


def _marked(trace: Trace, stretches: list[tuple[range, bool]], marks: tuple[str, str, str], styled: bool) -> Text:
    """`stretches` are ranges of the text, each with whether the other text has it too."""
    colour, opening, closing = marks
    has_thinking, turn = trace.reasoning is not None, trace.reply_start
    text = Text("Thinking: " if has_thinking else "")
    for stretch, is_shared in stretches:
        in_thinking = (stretch.start, min(stretch.stop, turn))
        in_reply = (max(stretch.start, turn), stretch.stop)
        for start, stop in (in_thinking, in_reply):
            piece = harmless(trace.text[start:stop])
            if not piece:
                continue
            if has_thinking and start == turn:
                text.append("\nReply: ")
            styles = ["dim"] if stop <= turn else []
            if not is_shared and styled:
                styles.append(f"underline {colour}")
            elif not is_shared:
                piece = opening + piece + closing
            text.append(piece, " ".join(styles))
    return text


def _races(comparison: Comparison) -> Table:
    assert comparison.rivals
    a, b = comparison.factual, comparison.counterfactual
    first, second = comparison.rivals
    rows = [*_race("Factual", a, first, b, second), *_race("Counterfactual", b, second, a, first)]
    return table(("Text", "Token", "Probability", "Noise", "Total", ""), rows)


def _race(role: str, trace: Trace, side: Side, other: Trace, other_side: Side) -> list[tuple[str, ...]]:
    """The token that a text chose, and then how the other text's token fared against it."""
    if side.own is None:
        return [(role, "", "", "", "", "the text had ended")]
    step = trace.steps[side.step]
    outcome = "forced" if step.forced else "picked"
    rows: list[tuple[str, ...]] = [(role, comparison_phrases.chosen(trace, side), *_figures(side.own), outcome)]
    if other_side.own is None:
        return rows
    name = comparison_phrases.chosen(other, other_side)
    if side.other:
        rows.append(("", name, *_figures(side.other), ""))
    else:
        rows.append(("", name, "", "", "", comparison_phrases.why_unrecorded(trace, side, other_side)))
    return rows


def _figures(token: Rival) -> tuple[str, str, str]:
    probability = "ruled out" if token.logprob is None else phrases.probability(token.logprob)
    return probability, phrases.signed(token.noise), phrases.total(token)
