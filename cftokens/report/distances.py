"""The tables of an evaluation without a scorer: how far each arm is from the first."""

from cftokens.evaluation.results import Evaluation, Figures, Pair
from cftokens.report import evaluation_phrases as words
from cftokens.report import phrases
from cftokens.report.outline import Heading, Note, Part, Table

_MOST_GROUPS = 30
_MEANING = (
    "The KL divergence is 0 for equal distributions. A flip is a step at which the same random numbers pick another"
    " token. Arms whose intervals overlap may be in the wrong order, and a small KL does not prove an equal score."
)


def standings(evaluation: Evaluation) -> list[Part]:
    by_rank = sorted(zip(evaluation.models[1:], evaluation.baseline_pairs, strict=True), key=lambda both: both[0].rank)
    header = ["Arm", *_header(evaluation)]
    rows = [[evaluation.models[0].name, "the baseline", *[""] * (len(header) - 2)]]
    rows += [[model.name, *_cells(pair)] for model, pair in by_rank]
    models = [evaluation.models[0], *(model for model, _ in by_rank)]
    shares = {
        "Valid tool calls": [model.valid_calls for model in models],
        "Cut off": [model.truncated or None for model in models],
        "Failed": [model.failed or None for model in models],
    }
    for name, values in shares.items():
        if any(value is not None for value in values):
            header.append(name)
            for row, value in zip(rows, values, strict=True):
                row.append(phrases.share(value))
    notes = [_MEANING, *(_why_no_kl(pair) for _, pair in by_rank if pair.kl is None), *words.differences(evaluation)]
    notes += dict.fromkeys(pair.verdict for _, pair in by_rank if not pair.shared_noise)
    return [Heading(words.size(evaluation)), Table(header, rows, kind="stacks"), *map(Note, notes)]


def groups(evaluation: Evaluation) -> list[Table]:
    """One for each arm after the first. A terminal gets the groups with the largest KL."""
    tables = []
    found: list[tuple[str, Figures]] = list(evaluation.groups.items())
    for number, pair in enumerate(evaluation.baseline_pairs):
        rows = [[value, f"{group.prompts:,}", *_cells(group.pairs[number])] for value, group in found]
        kls = [group.pairs[number].kl or 0 for _, group in found]
        listed = sorted(sorted(range(len(rows)), key=kls.__getitem__, reverse=True)[:_MOST_GROUPS])
        footnote = "eval.json and --html have all the groups." if rows[_MOST_GROUPS:] else ""
        header = [str(evaluation.by), "Prompts", *_header(evaluation)]
        tables.append(Table(header, rows, pair.b, "stacks", listed, footnote))
    return tables


def _header(evaluation: Evaluation) -> list[str]:
    interval = words.interval_name(evaluation)
    return [f"KL a token ({interval})", "Flips", "Identical texts", f"Length ({interval})"]


def _cells(pair: Pair) -> list[str]:
    kl = phrases.UNKNOWN if pair.kl is None else f"{phrases.number(pair.kl, 3)} ({phrases.interval(pair.kl_ci)})"
    change, ends = words.length_change(pair)
    return [kl, phrases.share(pair.flip_rate), phrases.share(pair.identical), f"{change} ({ends})" if ends else change]


def _why_no_kl(pair: Pair) -> str:
    return (
        f"No KL can be had for {pair.b}, since {(pair.cross_reason or 'an arm is greedy, or nearly so').rstrip('.')}."
    )
