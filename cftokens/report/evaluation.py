"""The outline of an evaluation."""

from cftokens.evaluation.results import Evaluation, Pair
from cftokens.report import distances
from cftokens.report import evaluation_phrases as words
from cftokens.report import evaluation_tables as tables
from cftokens.report.outline import (
    Card,
    Drawing,
    Glossary,
    Heading,
    Lead,
    Note,
    Outline,
    Part,
)


def outline(evaluation: Evaluation) -> Outline:
    parts: list[Part] = [Lead(words.answer(evaluation)), *verdicts(evaluation), evaluation.stop_message or ""]
    if evaluation.ranked_by == "kl":
        parts.append(Card("standings", distances.standings(evaluation)))
    else:
        arms: list[Part] = [Heading(words.size(evaluation)), tables.arms(evaluation)]
        arms += [Glossary(" ".join(words.arm_terms(evaluation))), Note(" ".join(words.arm_notes(evaluation)))]
        arms += map(Note, words.differences(evaluation))
        parts += [Card("standings", arms), *(_difference(evaluation, pair) for pair in evaluation.leading_pairs)]
    if evaluation.metrics:
        notes = Note(" ".join(words.metric_notes(evaluation)))
        parts += [Heading("Further metrics"), Card("metrics", [*tables.metrics(evaluation), notes])]
    parts += groups(evaluation)
    parts += [
        Drawing(f"evaluation.{name}", [evaluation])
        for name in ("trend", "worse", "arms", "examples", "cut_off", "plots")
    ]
    names = [*(model.name for model in evaluation.models), evaluation.scorer, evaluation.by or ""]
    return Outline("Evaluation", parts, names)


def verdicts(evaluation: Evaluation) -> list[Part]:
    """Each gate's, the worst first."""
    pairs = {pair.b: pair for pair in evaluation.baseline_pairs}
    parts: list[Part] = []
    for gate in evaluation.gates_by_outcome:
        counts = words.counts(evaluation, pairs[gate.arm]) if gate.option == "max_drop" else ""
        parts.append(f"{words.gate_line(gate)} {counts}".strip())
    return parts


def groups(evaluation: Evaluation) -> list[Part]:
    if not evaluation.groups:
        return []
    if evaluation.ranked_by == "kl":
        inside: list[Part] = [*distances.groups(evaluation)]
    else:
        notes = Note(" ".join(words.group_notes(evaluation)))
        inside = [words.groups_answer(evaluation), *tables.groups(evaluation), notes]
    return [Heading(f"By {evaluation.by}"), Card("groups", inside)]


def _difference(evaluation: Evaluation, pair: Pair) -> Card:
    parts: list[Part] = [Heading(words.change_heading(evaluation, pair)), words.intervals(evaluation, pair)]
    if pair.a != evaluation.models[0].name or not any(gate.option == "max_drop" for gate in evaluation.gates):
        parts.append(words.counts(evaluation, pair))
    parts += [Drawing("evaluation.whisker", [evaluation, pair]), *map(Note, words.pair_notes(evaluation, pair))]
    if pair.most_different:
        parts.append(tables.most_different(evaluation, pair))
    return Card("difference", parts)
