"""The outline of which part of a prompt decided a text."""

import math
import re

from cftokens.attribution.prompt_results import ExplainedPart, PromptExplanation
from cftokens.records.changes import quoted
from cftokens.report import phrases
from cftokens.report.explanation import scored
from cftokens.report.outline import Bar, Cell, Drawing, Heading, Lead, Note, Outline, Part, Quote, Table, Terms

#: A text that becomes less than about 10% less likely has hardly been affected.
_SLIGHT_DROP = 0.1
#: Without a part that has this drop, the text is nearly three times less likely.
_CLEAR_DROP = 1.0
_QUESTION = re.compile(r"(?:[^.!?。\n]|\.(?=\S))*[?？؟]")
_LONGEST_QUOTATION = 100
_LISTED = 10
_CELL = 60  # characters of a text in the table
_CUT_OFF = " (cut off by --budget)"


def outline(explanation: PromptExplanation) -> Outline:
    title, trace = "What in the prompt mattered", explanation.trace
    if not explanation.parts:
        return Outline(title, [Lead(answer(explanation))])
    top = leading(explanation)
    without_top: list[Part] = []
    if top in changing(explanation):
        without_top = [Heading("Written without that part:"), Quote(top.counterfactual_text or "")]
    others = [(without(part), part.counterfactual_text) for part in changing(explanation)]
    parts: list[Part] = [
        Lead(answer(explanation)),
        "" if explanation.score is None else scored(explanation),
        Heading("The text:"),
        Quote(trace.text),
        Note(f"{trace.model.label} · {phrases.summary(trace)}"),
        _table(explanation),
        Terms(terms(explanation)),
        f"{method(explanation)} {unchanged(explanation)}".strip(),
        Drawing("tokens.other_texts", [trace.text, others, 3], without_top),
    ]
    return Outline(title, parts)


def _table(explanation: PromptExplanation) -> Table:
    """A page has the parts in the order of the prompt. Elsewhere, those with the largest drop come first."""
    messages = explanation.trace.prompt.messages
    in_order = sorted(explanation.parts, key=lambda part: part.part)
    rows: list[list[str | Cell | Bar]] = []
    for number, part in enumerate(in_order):
        begins_message = len(messages) > 1 and (number == 0 or in_order[number - 1].message != part.message)
        name = Cell(excerpt(part.text, _CELL), part.text, messages[part.message].role if begins_message else "")
        figures = [phrases.signed(part.logprob_drop).removeprefix("+")]
        if explanation.score is not None:
            figures.append(phrases.effect(part.effect))
        rows.append([name, Bar(share_of_largest(part, explanation)), *figures, instead(part, explanation, _CELL)])
    footnote = ""
    if explanation.parts[_LISTED:]:
        left_out = phrases.count(len(explanation.parts) - _LISTED, "part")
        footnote = f"Not listed: {left_out} with a smaller drop. --html and --json give them all."
    header = ("Part taken out", "", *terms(explanation), "Written without it")
    listed = [in_order.index(part) for part in explanation.parts[:_LISTED]]
    return Table(header, rows, kind="bars", listed=listed, footnote=footnote)


def terms(explanation: PromptExplanation) -> dict[str, str]:
    """The columns of the table of parts."""
    meanings = {
        "Drop": "how far the text's log probability falls without the part, in nats; a drop of 2.3 makes it"
        " 10 times less likely, and one below 0 makes it likelier"
    }
    if explanation.score is not None:
        meanings["Effect"] = (
            "this text's score minus that of the text written without the part; above 0, the part raised the score"
        )
    return meanings


def answer(explanation: PromptExplanation) -> str:
    if not explanation.parts:
        return "No part of the prompt was measured."
    part = leading(explanation)
    if part.effect and explanation.score is not None:
        without_it, own = phrases.number(explanation.score - part.effect, 3), phrases.number(explanation.score, 3)
        return f"The score depends most on {excerpt(part.text)}, without which it is {without_it} and not {own}."
    if part.logprob_drop < _SLIGHT_DROP:
        return "No one part of the prompt decided this text: it is about as likely, or likelier, without any of them."
    opening = "The text" if part is explanation.parts[0] else "Apart from the question, the text"
    return (
        f"{opening} depends most on {excerpt(part.text)}, without which it is {_times(part.logprob_drop)} less likely."
    )


def leading(explanation: PromptExplanation) -> ExplainedPart:
    """The part to tell of first. That a reply depends on its question is no news, if another part matters too."""
    if moving := [part for part in explanation.parts if part.effect]:
        return max(moving, key=lambda part: (not _QUESTION.fullmatch(part.text), abs(part.effect or 0)))
    first, *others = explanation.parts
    if _QUESTION.fullmatch(first.text) and others and others[0].logprob_drop >= _CLEAR_DROP:
        return others[0]
    return first


def method(explanation: PromptExplanation) -> str:
    parts = explanation.planned
    sentences = phrases.count(explanation.sentences, "sentence")
    again = "and the text was written again with the same random numbers."
    if parts < explanation.sentences:
        return (
            f"The prompt's {sentences} were grouped into {phrases.count(parts, 'part')}; a larger --budget gives"
            f" smaller parts. Each part was taken out in turn, {again}"
        )
    return f"The prompt has {sentences}. Each was taken out in turn, {again}"


def excerpt(text: str, longest: int = _LONGEST_QUOTATION) -> str:
    return quoted(text if len(text) <= longest else text[: longest - 1] + "…")


def is_unchanged(part: ExplainedPart, explanation: PromptExplanation) -> bool:
    trace = explanation.trace
    if trace.observed and trace.finish_reason != "stop":  # the model goes on past the end of the given text
        return (part.counterfactual_text or "").startswith(trace.text)
    return part.counterfactual_text == trace.text


def changing(explanation: PromptExplanation) -> list[ExplainedPart]:
    """The parts without which another text was written."""
    written = [part for part in explanation.parts if part.counterfactual_text is not None]
    return [part for part in written if not is_unchanged(part, explanation)]


def unchanged(explanation: PromptExplanation) -> str:
    count = sum(is_unchanged(part, explanation) for part in explanation.parts)
    return f"For {phrases.count(count, 'part')}, the same text was written again." if count else ""


def without(part: ExplainedPart) -> str:
    return f"Without {excerpt(part.text)}" + (_CUT_OFF if part.cut_off else "")


def instead(part: ExplainedPart, explanation: PromptExplanation, longest: int) -> str:
    """What was written without the part, for a cell of a table."""
    if part.counterfactual_text is None:
        return "not written"
    if is_unchanged(part, explanation):
        return "the same text"
    return excerpt(part.counterfactual_text, longest) + (_CUT_OFF if part.cut_off else "")


def share_of_largest(part: ExplainedPart, explanation: PromptExplanation) -> float:
    """From 0 to 1. A part that makes the text less likely gets 0."""
    return max(part.logprob_drop, 0) / max(explanation.parts[0].logprob_drop, _SLIGHT_DROP)


def _times(drop: float) -> str:
    if drop > math.log(10**6):
        return "over a million times"
    factor = math.exp(drop)
    return f"{factor:.1f} times" if factor < 10 else f"{factor:,.0f} times"
