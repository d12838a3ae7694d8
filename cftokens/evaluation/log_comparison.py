"""Two logs of a harness, or two tables of scores, row by row."""

from dataclasses import replace

from cftokens.base.errors import InputError
from cftokens.base.files import PathLike
from cftokens.datasets.items import Item
from cftokens.datasets.score_logs import LM_EVAL, ScoredRow, ScoreLog, read_log, score_column
from cftokens.evaluation.gates import GateOptions
from cftokens.evaluation.run_comparison import RowDifference, RunComparison
from cftokens.evaluation.stored_scores import Place, Scored, StoredScores
from cftokens.options.prompt_file import FileOptions


def compare_logs(
    a: PathLike, b: PathLike, column: str | None, options: FileOptions, gates: GateOptions, by: str | None
) -> RunComparison:
    logs = first, second = read_log(a, column, options), read_log(b, column, options)
    if first.kind != second.kind:
        raise InputError(f"{a} is {first.kind}, and {b} is {second.kind}. Compare two of one kind.")
    name = score_column(logs, column)
    rows_a, rows_b = map(_by_place, logs)
    scores_a, scores_b = (
        dict(zip(rows, map(Scored, log.scores(name)), strict=True)) for rows, log in ((rows_a, first), (rows_b, second))
    )

    differences = []
    for place, row in rows_a.items():
        other = rows_b.get(place)
        if other is None:
            continue
        if row.asked and other.asked and (row.asked, row.checked) != (other.asked, other.checked):
            raise _other_prompt(first, second, row.id)
        scores = scores_a[place].score, scores_b[place].score
        if None not in scores:
            differences.append(RowDifference.of(*place, row.prompt, (row.text or "", other.text or ""), scores))

    items = {
        row.id: (Item(row.id, row.prompt, None, dict(row.fields)), _key(row)) for row in (*second.rows, *first.rows)
    }
    planned = [*first.planned, *second.planned]
    stored = StoredScores(
        (str(a), str(b)), (scores_a, scores_b), items, name, planned, first.is_greedy and second.is_greedy
    )
    evaluation = stored.evaluation(gates, by)
    unmatched = len({*rows_a, *rows_b, *planned}) - len(differences)
    comparison = RunComparison.of(stored.names, differences, unmatched).with_figures(evaluation)
    if all(any(row.text is not None for row in log.rows) for log in logs):
        return comparison
    return replace(comparison, identical=None, edit_distance=None, first_divergence=None)


def _by_place(log: ScoreLog) -> dict[Place, ScoredRow]:
    rows = {(row.id, row.sample): row for row in log.rows}
    if len(rows) < len(log.rows):
        raise InputError(f"{log.name} holds a sample twice. Give a log as the harness wrote it.")
    return rows


def _key(row: ScoredRow) -> str:
    """Rows with one key have the same prompt."""
    return repr(row.asked) if row.asked else row.id


def _other_prompt(first: ScoreLog, second: ScoreLog, id: str) -> InputError:
    remedy = "Compare logs of one task, in one order."
    if first.kind == LM_EVAL:
        remedy += " If only the shots or the chat template differ, and you mean that, give tables of id and score."
    return InputError(f"The id {id!r} has another prompt or answer in {second.name} than in {first.name}. {remedy}")
