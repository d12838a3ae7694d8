"""The outlines of a run, and of a comparison of two runs."""

from itertools import groupby

from cftokens.evaluation.run_comparison import RowDifference, RunComparison
from cftokens.records.changes import changes_between
from cftokens.report import evaluation, evaluation_phrases, layout, phrases
from cftokens.report.outline import Changed, Drawing, Heading, Lead, Outline, Part, Table
from cftokens.report.run_rows import RunRows
from cftokens.runs.summary import RunSummary

ROWS = "A row is one sample of one prompt."
_EDITS_LISTED = 3
_LISTED = 5
_PROMPT_SHOWN = 40


def summary_outline(summary: RunSummary) -> Outline:
    """What a command that writes a run has done."""
    if summary.rows < summary.total:
        answer = f"{summary.path} holds {summary.rows:,} of {phrases.count(summary.total, 'row')} so far."
    else:
        answer = f"{summary.path} is complete, with {summary.rows:,} of {phrases.count(summary.total, 'row')}."
    lines: list[Part] = [
        Lead(answer),
        f"{ROWS} This command made {summary.generated:,} of them, in {summary.seconds:.0f} s.",
    ]
    if summary.left_out:
        lines.append(f"Left out, since the edit does not match them: {phrases.count(summary.left_out, 'row')}.")
    return Outline("Run", lines)


def outline(*comparisons: RunComparison) -> Outline:
    def tables() -> list[RunRows]:
        return [RunRows.of(list(group)) for _, group in groupby(comparisons, lambda one: one.names[0])]

    names = [name for runs in comparisons for name in runs.names]
    parts = [part for runs in comparisons for part in _parts(runs)]
    return Outline("Runs", [*parts, Drawing("runs.rows", [tables, comparisons[0].difference is not None])], names)


def _parts(runs: RunComparison) -> list[Part]:
    scored = runs.evaluation
    parts: list[Part] = [Lead(answer(runs)), *(evaluation.verdicts(scored) if scored else ()), *figures(runs)]
    if runs.first_rows:
        parts.append(Changed(changed(runs)))
    parts += [Drawing("runs.warning", [warning]) for warning in runs.warnings]  # a terminal has had them
    if runs.first_rows:
        parts.append(Drawing("runs.first_rows", [runs], _first_rows(runs)))
    parts += evaluation.groups(scored) if scored else []
    return [*parts, Drawing("runs.nothing", [], _most_different(runs))]


def _first_rows(runs: RunComparison) -> list[Part]:
    parts: list[Part] = []
    for name, row, mean in zip(runs.names, runs.first_rows or (), (runs.mean_a, runs.mean_b), strict=False):
        facts = [row.model.label, *phrases.settings_of(row)]
        if mean is not None:
            facts.append(f"mean score {phrases.number(mean)}")
        parts.append(f"{name}: {' · '.join(facts)}")
    return parts


def _most_different(runs: RunComparison) -> list[Part]:
    """A page has all rows in place of these."""
    parts: list[Part] = []
    if runs.most_different:
        header = ["Prompt id/sample", "Prompt", "Characters that differ"]
        if runs.difference is not None:
            header += ["First score", "Second score"]
        rows = [_row(row) for row in runs.most_different[:_LISTED]]
        parts += [Heading("The rows that differ most"), Table(header, rows)]
    return parts


def _row(row: RowDifference) -> list[str]:
    cells = [f"{row.id}/{row.sample}", layout.first_words(row.prompt, _PROMPT_SHOWN), phrases.share(row.edit_distance)]
    return cells + [phrases.number(score) for score in (row.score_a, row.score_b) if score is not None]


def answer(runs: RunComparison) -> str:
    first, second = runs.names
    if runs.evaluation and runs.gates:
        return evaluation_phrases.answer(runs.evaluation)
    if runs.identical == 1 and not runs.difference:
        return f"{second} has the same text as {first} in every row that both have."
    if runs.difference is None:
        return f"{second} has another text than {first} in {_differing(runs):,} of {phrases.count(runs.rows, 'row')}."
    if runs.ci and runs.ci[0] > 0:
        return f"{second} scores higher than {first}."
    if runs.ci and runs.ci[1] < 0:
        return f"{second} scores lower than {first}."
    return f"The scores of {second} and {first} cannot be told apart."


def figures(runs: RunComparison) -> list[str]:
    sentences = []
    if runs.difference is not None:
        sentences.append(_scores(runs, runs.difference))
    if runs.evaluation and not runs.first_rows:
        means = (f"{model.name} {phrases.number(model.mean)}" for model in runs.evaluation.models)
        sentences.append(f"The mean of {runs.evaluation.scorer}: {', '.join(means)}.")
    if runs.evaluation and not runs.gates:
        sentences.append(evaluation_phrases.counts(runs.evaluation, runs.evaluation.pairs[0]))
    same = "" if runs.identical is None else f", and the texts are identical in {phrases.share(runs.identical)} of them"
    sentences.append(f"{ROWS} The runs have {phrases.count(runs.rows, 'row')} in common{same}.")
    if runs.first_divergence is not None:
        sentences.append(
            f"Where two texts differ, they typically part after {phrases.count(runs.first_divergence, 'character')}"
            f" (the median). Over all rows, {phrases.share(runs.edit_distance)} of a text's characters differ"
            " (the mean edit distance)."
        )
    if runs.unmatched:
        sentences.append(f"Left out, since a run lacks them or their score: {phrases.count(runs.unmatched, 'row')}.")
    return sentences


def changed(runs: RunComparison) -> str:
    """The edits, and the ways in which the first rows of the two runs were made differently."""
    changes = list(runs.edits[:_EDITS_LISTED])
    if len(runs.edits) > _EDITS_LISTED:
        changes.append(phrases.count(len(runs.edits) - _EDITS_LISTED, "other edit"))
    if runs.first_rows:
        a, b = runs.first_rows
        for change in changes_between(a, b.model, b.prompt, b.settings, None):
            # A row's seed is worked out from the run's, so its number would tell the reader nothing.
            changes.append("the seed" if change.startswith("seed ") else change)
    return "; ".join(changes) or "nothing"


def _differing(runs: RunComparison) -> int:
    return round(runs.rows * (1 - (runs.identical or 0)))


def _scores(runs: RunComparison, difference: float) -> str:
    sentence = f"The second run's mean score minus the first's is {phrases.difference(difference)}"
    if runs.ci:
        return f"{sentence}, with a 95% interval of {phrases.interval(runs.ci)}."
    return f"{sentence}. There are too few rows for an interval."
