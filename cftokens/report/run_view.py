"""A run, and a comparison of two runs, at a terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from cftokens.evaluation.run_comparison import RowDifference, RunComparison
from cftokens.report import layout, phrases, run_phrases
from cftokens.report.terminal import line, table
from cftokens.runs.summary import RunSummary

_LISTED = 5
_PROMPT_SHOWN = 40


def summary_view(summary: RunSummary) -> RenderableType:
    answer, *details = run_phrases.made(summary)
    return Group(line(answer, "bold"), *map(line, details))


def runs_view(runs: RunComparison) -> RenderableType:
    parts: list[RenderableType] = [line(run_phrases.answer(runs), "bold")]
    parts += map(line, run_phrases.figures(runs))
    parts += [line(f"What was changed: {run_phrases.changed(runs)}"), Text()]
    for name, row, mean in zip(runs.names, runs.first_rows or (), (runs.mean_a, runs.mean_b), strict=False):
        facts = [row.model.label, *phrases.settings_of(row)]
        if mean is not None:
            facts.append(f"mean score {phrases.number(mean)}")
        parts.append(line(f"{name}: {' · '.join(facts)}"))
    if runs.most_different:
        header = ["Prompt id/sample", "Prompt", "Characters that differ"]
        if runs.difference is not None:
            header += ["First score", "Second score"]
        rows = map(_row, runs.most_different[:_LISTED])
        parts += [Text(), line("The rows that differ most", "bold"), table(header, rows)]
    return Group(*parts)


def _row(row: RowDifference) -> list[str]:
    cells = [f"{row.id}/{row.sample}", layout.first_words(row.prompt, _PROMPT_SHOWN), phrases.share(row.edit_distance)]
    return cells + [phrases.number(score) for score in (row.score_a, row.score_b) if score is not None]
