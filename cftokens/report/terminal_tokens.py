"""Texts at a terminal, with their tokens marked. Without styles, the marks are brackets, as in a word diff."""

from rich.console import Group, RenderableType
from rich.text import Text

from cftokens.attribution.token_results import ExplainedStep, Explanation
from cftokens.records.comparison import Comparison, align
from cftokens.records.trace import Trace
from cftokens.report import phrases
from cftokens.report.terminal import harmless, line

#: For each of two texts: the colour of what the other lacks, and the brackets that mark it where there is no colour.
MARKS = (("red", "[-", "-]"), ("green", "{+", "+}"))
#: By shade: orange where the token lowered the score, and blue where it raised it.
_COLOURS = {-3: "#f08a4b", -2: "#f9b98c", -1: "#fde3d0", 1: "#dcebf9", 2: "#a9cdf0", 3: "#6eaae4"}


def marked_words(styled: bool) -> str:
    return "Underlined words" if styled else "Words in [-these-] or {+these+} brackets"


def two_texts(comparison: Comparison, styled: bool) -> RenderableType:
    a, b = comparison.factual, comparison.counterfactual
    spans = align(a.text, b.text)
    parts = [
        line(f"Factual, the original text ({a.model.label} · {phrases.ending(a)})", "bold"),
        _marked(a, [(span.factual, span.same) for span in spans], MARKS[0], styled),
        *_overruling(a),
        Text(),
        line(f"Counterfactual, after the change ({b.model.label} · {phrases.ending(b)})", "bold"),
        _marked(b, [(span.counterfactual, span.same) for span in spans], MARKS[1], styled),
        *_overruling(b),
    ]
    if comparison.rivals:
        meaning = "the continuation" if comparison.goes_on else "in one text only"
        parts += [Text(), line(f"{marked_words(styled)} are {meaning}.")]
    return Group(*parts)


def shaded_text(explanation: Explanation, decisive: list[ExplainedStep], styled: bool) -> RenderableType:
    text = _shaded(explanation) if styled else _numbered(explanation, decisive)
    if not decisive:
        return text
    marks = "The tokens of the table stand in brackets, after their rank."
    if styled:
        marks = "Orange tokens lowered the score, and blue ones raised it."
    return Group(text, Text(), line(marks))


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


def _shaded(explanation: Explanation) -> Text:
    shades, text = explanation.shades(), Text()
    for at, step in enumerate(explanation.trace.steps):
        colour = _COLOURS.get(shades.get(at, 0))
        text.append(harmless(step.text), f"black on {colour}" if colour else None)
    return text


def _numbered(explanation: Explanation, decisive: list[ExplainedStep]) -> Text:
    """Without colours, the steps that mattered are marked with their rank."""
    pieces = [step.text for step in explanation.trace.steps]
    for rank, step in enumerate(decisive, 1):
        pieces[step.step] = f"[{rank}:{pieces[step.step]}]"
    return line("".join(pieces))
