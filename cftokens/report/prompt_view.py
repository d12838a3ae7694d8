"""Which part of a prompt decided a text, at a terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from cftokens.attribution.prompt_results import PromptExplanation
from cftokens.report import explanation_phrases, phrases, prompt_phrases
from cftokens.report.terminal import line, table

_LISTED = 10
_CELL = 60  # characters of a text in the table


def prompt_view(explanation: PromptExplanation) -> RenderableType:
    answer = line(prompt_phrases.answer(explanation), "bold")
    if not explanation.parts:
        return answer
    lines: list[RenderableType] = [answer]
    if explanation.score is not None:
        lines.append(line(explanation_phrases.scored(explanation)))
    lines += [Text(), line("The text:", "bold"), line(explanation.trace.text), Text()]
    top = prompt_phrases.leading(explanation)
    if top.counterfactual_text is not None and not prompt_phrases.is_unchanged(top, explanation):
        lines += [line("Written without that part:", "bold"), line(top.counterfactual_text), Text()]

    terms = prompt_phrases.terms(explanation)
    rows = []
    for part in explanation.parts[:_LISTED]:
        figures = {"Drop": phrases.signed(part.logprob_drop).removeprefix("+"), "Effect": phrases.effect(part.effect)}
        instead = prompt_phrases.instead(part, explanation, _CELL)
        rows.append([prompt_phrases.excerpt(part.text, _CELL), *(figures[term] for term in terms), instead])
    lines += [table(("Part taken out", *terms, "Written without it"), rows), Text()]
    if explanation.parts[_LISTED:]:
        left_out = phrases.count(len(explanation.parts) - _LISTED, "part")
        lines.append(line(f"Not listed: {left_out} with a smaller drop. --html and --json give them all."))
    lines += [line(f"{term}: {meaning}.") for term, meaning in terms.items()]
    return Group(*lines, line(prompt_phrases.method(explanation)))
