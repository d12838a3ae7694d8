"""The outline of an evaluation."""

from cftokens.evaluation.results import Evaluation, Pair
from cftokens.report import evaluation_phrases as words
from cftokens.report import evaluation_tables as tables
from cftokens.report.outline import (
    Card,
    Drawing,
    Heading,
    Lead,
    Note,
    Outline,
    Part,
)


def outline(evaluation: Evaluation) -> Outline:
    arms: list[Part] = [Heading(words.size(evaluation)), tables.arms(evaluation)]
    arms += [Note(" ".join(words.arm_notes(evaluation))), *map(Note, words.differences(evaluation))]
    parts: list[Part] = [Lead(words.answer(evaluation)), *map(words.gate_line, evaluation.gates)]
    parts += [evaluation.stop_message or "", Card("standings", arms)]
    parts += [_difference(evaluation, pair) for pair in evaluation.shown_pairs]
    if evaluation.metrics:
        notes = Note(" ".join(words.metric_notes(evaluation)))
        parts += [Heading("Further metrics"), Card("metrics", [*tables.metrics(evaluation), notes])]
    if evaluation.groups:
        notes = Note(" ".join(words.group_notes(evaluation)))
        groups = Card("groups", [words.groups_answer(evaluation), *tables.groups(evaluation), notes])
        parts += [Heading(f"By {evaluation.by}"), groups]
    parts += [Drawing(f"evaluation.{name}", [evaluation]) for name in ("arms", "examples", "cut_off", "plots")]
    names = [*(model.name for model in evaluation.models), evaluation.scorer, evaluation.by or ""]
    return Outline("Evaluation", parts, names)


def _difference(evaluation: Evaluation, pair: Pair) -> Card:
    parts: list[Part] = [Heading(words.change_heading(evaluation, pair)), words.intervals(evaluation, pair)]
    parts += [Drawing("evaluation.whisker", [evaluation, pair]), *map(Note, words.pair_notes(evaluation, pair))]
    if pair.most_different:
        parts.append(tables.most_different(evaluation, pair))
    return Card("difference", parts)
