"""The tables of an evaluation, as plain text."""

from collections.abc import Mapping

from rapidfuzz.distance import Prefix

from cftokens.evaluation import wording
from cftokens.evaluation.results import Evaluation, Figures, ModelScore, Pair
from cftokens.report import evaluation_phrases, phrases
from cftokens.report.layout import first_words
from cftokens.report.outline import Table

_MOST_GROUPS = 30
_PROMPT_LENGTH = 44
_LONG_OPENING = 20  # characters that all prompts begin with, which would leave little room for what tells them apart


def arms(evaluation: Evaluation) -> Table:
    """A column of shares is left out where all of them are 0."""
    models = evaluation_phrases.ranked(evaluation)
    ranks = [model.rank for model in models]
    columns = {
        "Arm": [model.name for model in models],
        "Rank": [f"{rank} (tied)" if ranks.count(rank) > 1 else str(rank) for rank in ranks],
    }
    if evaluation.ranked_by != "judge":
        means = [wording.mean_and_interval(model.mean, model.ci, _largest(evaluation.models)) for model in models]
        columns["Mean score"] = [mean for mean, _ in means]
        columns[evaluation_phrases.interval_name(evaluation)] = [interval for _, interval in means]
    shares: dict[str, list[float | None]] = {
        "Wins": [model.win_rate for model in models],
        "Cut off": [model.truncated for model in models],
        "No answer": [model.unanswered for model in models],
        "Failed": [model.failed for model in models],
        "Unknown": [model.unknown for model in models],
    }
    for name, values in shares.items():
        if any(values):
            columns[name] = list(map(phrases.share, values))
    if any(model.valid_calls is not None for model in models):
        columns["Valid tool calls"] = [phrases.share(model.valid_calls) for model in models]
    return Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)], kind="stacks")


def metrics(evaluation: Evaluation) -> list[Table]:
    """One for each pair."""
    tables = []
    for number, pair in enumerate(evaluation.shown_pairs):
        rows = [[name, *_cells(evaluation, figures, number)] for name, figures in evaluation.metrics.items()]
        tables.append(Table(["Metric", pair.a, pair.b, _change_name(evaluation)], rows, kind="stacks"))
    return tables


def groups(evaluation: Evaluation) -> list[Table]:
    """One for each pair, by the score and then by each metric."""
    is_judged = evaluation.ranked_by == "judge"
    tables = []
    for number in range(len(evaluation.shown_pairs)):
        caption = "Wins" if is_judged else "Mean score"
        tables.append(_by_group(evaluation, evaluation.groups, number, caption, is_judged))
        for name in evaluation.metrics:
            own = {value: group.metrics[name] for value, group in evaluation.groups.items()}
            tables.append(_by_group(evaluation, own, number, name, is_judged=False))
    return tables


def most_different(evaluation: Evaluation, pair: Pair) -> Table:
    examples = pair.most_different
    columns = {"Id": [str(example.id) for example in examples]}
    columns["Prompt"] = _told_apart([example.prompt for example in examples])
    header, cells = list(columns), list(columns.values())
    if evaluation.ranked_by != "judge":
        header += [pair.a, pair.b]
        cells.append([phrases.number(example.mean_a, 3) for example in examples])
        cells.append([phrases.number(example.mean_b, 3) for example in examples])
    if pair.judge:
        header.append("The judge preferred")
        cells.append([example.winner or "neither" for example in examples])
    caption = "Prompts that differ most" + ("" if evaluation.ranked_by == "judge" else ", with each arm's mean score")
    return Table(header, [list(row) for row in zip(*cells, strict=True)], caption, "prompts")


def _by_group(
    evaluation: Evaluation,
    groups: Mapping[str, Figures],
    number: int,
    caption: str,
    is_judged: bool,
) -> Table:
    """Where there are too many groups, those with a clear change are kept first, and then those with a large one."""

    def interest(value: str) -> tuple[bool, float]:
        pair = groups[value].pairs[number]
        return pair.clear, abs(pair.estimate.mean)

    kept = set(sorted(groups, key=interest, reverse=True)[:_MOST_GROUPS])
    rows = [
        [value, f"{figures.prompts:,}", *_cells(evaluation, figures, number, is_judged)]
        for value, figures in groups.items()
    ]
    listed = [number for number, value in enumerate(groups) if value in kept]
    footnote = ""
    if len(kept) < len(groups):
        footnote = f"These {len(kept)} of the {len(groups):,} groups changed most. eval.json and --html have them all."
    pair = evaluation.shown_pairs[number]
    header = [str(evaluation.by), "Prompts", pair.a, pair.b, _change_name(evaluation, is_judged)]
    return Table(header, rows, caption if evaluation.metrics or is_judged else "", "stacks", listed, footnote)


def _cells(evaluation: Evaluation, figures: Figures, number: int, is_judged: bool = False) -> list[str]:
    """The figures of a pair's two arms, and then their change."""
    pair = figures.pairs[number]
    if is_judged and pair.judge:
        standings = [phrases.share(pair.judge.loss), phrases.share(pair.judge.win)]
    else:
        means = {model.name: model.mean for model in figures.models}
        largest = _largest(figures.models)
        standings = [wording.mean_and_interval(means[name], None, largest)[0] for name in (pair.a, pair.b)]
    # A star goes by the interval for prompts like these, whichever the gates go by.
    change, interval = wording.change_and_interval(pair.estimate.mean, pair.estimate.interval(evaluation.alpha))
    mark = evaluation_phrases.CLEAR_MARK if pair.clear else ""
    return [*standings, f"{change}{mark} ({interval})"]


def _change_name(evaluation: Evaluation, is_judged: bool = False) -> str:
    name = "Wins minus losses" if is_judged else "Change"
    where = " on prompts like these" if evaluation.fixed_prompts else ""
    return f"{name} ({evaluation_phrases.interval_name(evaluation)}{where})"


def _largest(models: tuple[ModelScore, ...]) -> float:
    return max(abs(model.mean) for model in models)


def _told_apart(prompts: list[str]) -> list[str]:
    """The first words of each prompt, after any long opening that they share."""
    shared = ""
    if len(set(prompts)) > 1:
        length = min(Prefix.similarity(prompts[0], prompt) for prompt in prompts)
        shared = prompts[0][:length].rpartition(" ")[0]
    if len(shared) < _LONG_OPENING:
        return [first_words(prompt, _PROMPT_LENGTH) for prompt in prompts]
    return ["…" + first_words(prompt.removeprefix(shared), _PROMPT_LENGTH - 1) for prompt in prompts]
