"""An evaluation at a terminal."""

from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from cftokens.evaluation.wording import level
from cftokens.report import evaluation_phrases, phrases
from cftokens.report.phrases import interval, share
from cftokens.report.terminal import line, table


def evaluation_view(evaluation: Any) -> RenderableType:
    e = evaluation
    models = [
        (rank, m.name, phrases.number(m.mean), interval(m.ci), share(m.truncated), share(m.unanswered))
        for rank, m in evaluation_phrases.ranked(e)
    ]
    heading = f"{e.prompts:,} prompts, {e.samples} samples each, scorer {e.scorer}, coupling {e.coupling}"
    header = ("Rank", "Arm", "Mean", f"{level(e.confidence)} interval", "Cut off", "No answer")
    parts: list[RenderableType] = [line(heading, "bold"), table(header, models)]
    for pair in e.shown_pairs:
        difference, ci = pair.best
        parts += [Text(), line(f"{pair.b} minus {pair.a}: {phrases.difference(difference)} ({interval(ci)})", "bold")]
        parts.append(line(evaluation_phrases.method(pair)))
        parts.append(line(f"{share(pair.identical)} of outputs are identical. {pair.verdict}"))
        if pair.judge:
            parts.append(line(evaluation_phrases.judged(pair)))
        means = ((x.id, phrases.number(x.mean_a, 3), phrases.number(x.mean_b, 3)) for x in pair.most_different)
        if examples := [f"{id} ({a} and {b})" for id, a, b in means]:
            parts.append(line(f"Prompts that differ most: {', '.join(examples)}."))
    gates = [line(f"Gate {'passed' if g.outcome == 'passed' else 'FAILED'}. {g.message}", "bold") for g in e.gates]
    if e.stop_message:
        gates.append(line(e.stop_message))
    return Group(*parts, *[Text()] * bool(gates), *gates)
