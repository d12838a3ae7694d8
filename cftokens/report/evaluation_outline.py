"""What a terminal and Markdown say of an evaluation, and in which order."""

from dataclasses import dataclass

from cftokens.evaluation.results import Evaluation
from cftokens.report import evaluation_phrases, evaluation_tables
from cftokens.report.evaluation_tables import Table

_MOST_GROUPS = 30


@dataclass(frozen=True)
class Section:
    heading: str
    #: Paragraphs and tables.
    parts: list[str | Table]


def outline(evaluation: Evaluation) -> list[Section]:
    opening: list[str | Table] = list(map(evaluation_phrases.gate_line, evaluation.gates))
    if evaluation.stop_message:
        opening.append(evaluation.stop_message)
    arms: list[str | Table] = [evaluation_tables.arms(evaluation)]
    arms += [" ".join(evaluation_phrases.arm_notes(evaluation)), *evaluation_phrases.differences(evaluation)]
    sections = [
        Section(evaluation_phrases.answer(evaluation), opening),
        Section(evaluation_phrases.size(evaluation), arms),
    ]

    for pair in evaluation.shown_pairs:
        parts: list[str | Table] = [evaluation_phrases.intervals(evaluation, pair)]
        parts += evaluation_phrases.pair_notes(evaluation, pair)
        if pair.most_different:
            parts.append(evaluation_tables.most_different(evaluation, pair))
        sections.append(Section(evaluation_phrases.change_heading(evaluation, pair), parts))

    if evaluation.metrics:
        parts = [*evaluation_tables.metrics(evaluation), " ".join(evaluation_phrases.metric_notes(evaluation))]
        sections.append(Section("Further metrics", parts))
    if evaluation.groups:
        parts = [evaluation_phrases.groups_answer(evaluation), *evaluation_tables.groups(evaluation, _MOST_GROUPS)]
        parts.append(" ".join(evaluation_phrases.group_notes(evaluation)))
        sections.append(Section(f"By {evaluation.by}", parts))
    return [Section(section.heading, [part for part in section.parts if part]) for section in sections]
