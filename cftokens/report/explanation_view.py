"""Which tokens decided a score, at a terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from cftokens.attribution.token_results import ExplainedStep, Explanation
from cftokens.records.changes import quoted
from cftokens.report import explanation_phrases, phrases
from cftokens.report.terminal import harmless, line, table

_LISTED = 8
#: By shade: orange where the token lowered the score, and blue where it raised it.
_COLOURS = {-3: "#f08a4b", -2: "#f9b98c", -1: "#fde3d0", 1: "#dcebf9", 2: "#a9cdf0", 3: "#6eaae4"}


def explanation_view(explanation: Explanation, styled: bool) -> RenderableType:
    decisive = explanation_phrases.decisive(explanation)[:_LISTED]
    parts: list[RenderableType] = [
        line(explanation_phrases.answer(explanation), "bold"),
        line(explanation_phrases.scored(explanation)),
        Text(),
        _shaded(explanation) if styled else _numbered(explanation, decisive),
        Text(),
    ]
    if decisive:
        top = decisive[0]
        parts += [line(f"{explanation_phrases.with_rival(top)}:", "bold"), line(top.rival_text or ""), Text()]
        header = ("Rank", "Step", "Token", "Doubt", "Necessity", "Effect (95% interval)", "Rival")
        parts += [table(header, [_row(rank, step) for rank, step in enumerate(decisive, 1)]), Text()]
        parts += [line(f"{term}: {meaning}.") for term, meaning in explanation_phrases.TERMS.items()]
        marks = "In the text, the tokens of the table stand in brackets, after their rank."
        if styled:
            marks = "Orange tokens lowered the score, and blue ones raised it."
        parts.append(line(f"{explanation_phrases.RANKING} {marks}"))
    return Group(*parts, line(explanation_phrases.effort(explanation)))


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


def _row(rank: int, step: ExplainedStep) -> tuple[object, ...]:
    effect = f"{phrases.effect(step.effect)} ({phrases.effect_interval(step.ci)})"
    chances = phrases.share(step.doubt), phrases.share(step.necessity)
    return rank, step.step, quoted(step.text), *chances, effect, quoted(step.rival or "")
