"""The sentences that describe runs and their comparison, at a terminal and on a page."""

from cftokens.evaluation.run_comparison import RunComparison
from cftokens.records.changes import changes_between
from cftokens.report import phrases
from cftokens.runs.summary import RunSummary

ROWS = "A row is one sample of one prompt."
_EDITS_LISTED = 3


def made(summary: RunSummary) -> list[str]:
    """What a command that writes a run has done."""
    if summary.rows < summary.total:
        answer = f"{summary.path} holds {summary.rows:,} of {phrases.count(summary.total, 'row')} so far."
    else:
        answer = f"{summary.path} is complete, with {summary.rows:,} of {phrases.count(summary.total, 'row')}."
    lines = [answer, f"{ROWS} This command made {summary.generated:,} of them, in {summary.seconds:.0f} s."]
    if summary.left_out:
        lines.append(f"Left out, since the edit does not match them: {phrases.count(summary.left_out, 'row')}.")
    return lines


def answer(runs: RunComparison) -> str:
    first, second = runs.names
    if runs.identical == 1:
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
    sentences.append(
        f"{ROWS} The runs have {phrases.count(runs.rows, 'row')} in common,"
        f" and the texts are identical in {phrases.share(runs.identical)} of them."
    )
    if runs.first_divergence is not None:
        sentences.append(
            f"Where two texts differ, they typically part after {phrases.count(runs.first_divergence, 'character')}"
            f" (the median). Over all rows, {phrases.share(runs.edit_distance)} of a text's characters differ"
            " (the mean edit distance)."
        )
    if runs.unmatched:
        sentences.append(f"Left out, since only one run has them: {phrases.count(runs.unmatched, 'row')}.")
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
    return round(runs.rows * (1 - runs.identical))


def _scores(runs: RunComparison, difference: float) -> str:
    sentence = f"The second run's mean score minus the first's is {phrases.difference(difference)}"
    if runs.ci:
        return f"{sentence}, with a 95% interval of {phrases.interval(runs.ci)}."
    return f"{sentence}. There are too few rows for an interval."
