"""The outline of which tokens decided a score."""

from functools import partial

from cftokens.attribution.prompt_results import PromptExplanation
from cftokens.attribution.token_results import ExplainedStep, Explanation
from cftokens.records.changes import quoted
from cftokens.report import phrases, terminal_tokens
from cftokens.report.outline import (
    AtTerminal,
    Card,
    Cell,
    Drawing,
    Heading,
    Lead,
    Note,
    Outline,
    Part,
    Quote,
    Table,
    Terms,
)

#: The columns of the table of steps.
TERMS = {
    "Doubt": "the chance that the model would have picked another token at this step",
    "Necessity": "the chance that the score changes if another token is picked",
    "Effect": "this text's score, minus the average score with another token; below 0, the token lowered the score",
    "Rival": "the other token that accounts for most of the effect",
}
RANKING = f"{phrases.STEPS} The table is sorted by doubt times the size of the effect."
#: How many steps a terminal lists, and a page.
_LISTED, _ON_A_PAGE = 8, 20


def outline(explanation: Explanation, was_cancelled: bool = False) -> Outline:
    steps = decisive(explanation)
    text = AtTerminal(partial(terminal_tokens.shaded_text, explanation, steps[:_LISTED]))
    parts: list[Part] = [Lead(answer(explanation)), scored(explanation)]
    if was_cancelled:
        parts.append(Card("warning", ["Explain was cancelled. This is what it had found by then."]))
    parts.append(Drawing("tokens.shaded_text", [explanation], [text]))
    if steps:
        header = ("Rank", "Step", "Token", "Doubt", "Necessity", "Effect (95% interval)", "Rival")
        rows = [_row(rank, step) for rank, step in enumerate(steps[:_ON_A_PAGE], 1)]
        weaker = f" {len(steps) - _ON_A_PAGE} weaker steps are not listed." if steps[_ON_A_PAGE:] else ""
        others = [(with_rival(step), step.rival_text or "") for step in steps[:_ON_A_PAGE]]
        title, other = others[0]
        parts += [
            Table(header, rows, kind="steps", listed=range(len(rows))[:_LISTED]),
            Terms(TERMS),
            Note(RANKING + weaker),
            Drawing("tokens.other_texts", [explanation.trace.text, others, 1], [Heading(f"{title}:"), Quote(other)]),
        ]
    return Outline("What decided the score", [*parts, Note(effort(explanation))])


def _row(rank: int, step: ExplainedStep) -> list[str | Cell]:
    effect = f"{phrases.effect(step.effect)} ({phrases.effect_interval(step.ci)})"
    chances = phrases.share(step.doubt), phrases.share(step.necessity)
    rival = Cell(quoted(step.rival or ""), rival=(step.step, step.rival_id or 0))
    return [str(rank), str(step.step), quoted(step.text), *chances, effect, rival]


def decisive(explanation: Explanation) -> list[ExplainedStep]:
    """The steps at which another token changed the score, the most decisive first."""
    return [step for step in explanation.steps if step.effect]


def answer(explanation: Explanation) -> str:
    if all(step.effect is None for step in explanation.steps):
        return "No other token could be tried, so nothing is known of what decided the score."
    if not decisive(explanation):
        return "None of the other tokens that were tried changed the score."
    top = decisive(explanation)[0]
    assert top.effect
    return (
        f"The token that did most to decide the score is {quoted(top.text)} at step {top.step}:"
        f" with another token there, {average_instead(explanation.score, top.effect)}."
    )


def average_instead(score: float, effect: float) -> str:
    return f"the average score is {phrases.number(score - effect, 3)} and not {phrases.number(score, 3)}"


def scored(explanation: Explanation | PromptExplanation) -> str:
    assert explanation.score is not None
    sentence = f"The scorer {quoted(explanation.scorer)} gives this text {phrases.number(explanation.score)}"
    if explanation.answer is None:
        return f"{sentence}."
    return f"{sentence}, where the right answer is {quoted(explanation.answer)}."


def effort(explanation: Explanation) -> str:
    tried = sum(step.effect is not None for step in explanation.steps)
    steps, tokens = phrases.count(len(explanation.steps), "step"), phrases.count(explanation.tokens, "token")
    return (
        f"Other tokens were tried at {tried:,} of {steps}, and each time the rest of the text was written again"
        f" with the same random numbers. Steps that changed no score are not in the table."
        f" In all, {tokens} were written, and a larger --budget tries more."
    )


def with_rival(step: ExplainedStep) -> str:
    return f"With {quoted(step.rival or '')} in place of {quoted(step.text)} at step {step.step}"


def notes(explanation: Explanation) -> dict[int, str]:
    """What a token's tooltip adds, by step."""
    return {step.step: _note(step) for step in explanation.steps}


def _note(step: ExplainedStep) -> str:
    doubt = f"doubt {phrases.share(step.doubt)}"
    if step.effect is None:
        return f"{doubt}, not tried"
    figures = f"necessity {phrases.share(step.necessity)}, effect {phrases.effect(step.effect)}"
    return f"{doubt}, {figures}, rival {quoted(step.rival or '')}"
