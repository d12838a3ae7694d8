"""The rows of compared runs, as data for their page's script."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cftokens.evaluation.results import Pair
from cftokens.evaluation.run_comparison import RowDifference, RunComparison
from cftokens.records.comparison import Span, align
from cftokens.report.layout import named_parts

_MOST_ROWS, _MOST_CHARACTERS = 20_000, 40_000_000


@dataclass(frozen=True)
class RunRows:
    names: list[str]
    #: The most different first.
    rows: list[dict[str, Any]]
    left_out: int

    @classmethod
    def of_worse(cls, pair: Pair, is_scored: bool) -> "RunRows":
        """The prompts on which an evaluation's second arm is behind."""
        rows = []
        for one in pair.worse_prompts:
            scores = (one.mean_a, one.mean_b) if is_scored else (None, None)
            rows.append(RowDifference.of(one.id, one.sample, one.prompt, (one.text_a, one.text_b), scores))
        return cls._of([pair.a, pair.b], [[row] for row in rows], len(rows))

    @classmethod
    def of(cls, comparisons: Sequence[RunComparison]) -> "RunRows":
        """For comparisons with one first run."""
        merged: dict[tuple, list[RowDifference | None]] = {}
        for number, comparison in enumerate(comparisons):
            for row in comparison.every_row or comparison.most_different:
                merged.setdefault((str(row.id), row.sample), [None] * len(comparisons))[number] = row
        names = [comparisons[0].names[0], *(one.names[1] for one in comparisons)]
        return cls._of(names, list(merged.values()), max(len(merged), *(one.rows for one in comparisons)))

    @classmethod
    def _of(cls, names: list[str], merged: list[list[RowDifference | None]], total: int) -> "RunRows":
        ordered = sorted(merged, key=lambda others: max(row.gap for row in others if row), reverse=True)
        rows, size = [], 0
        for others in ordered[:_MOST_ROWS]:
            size += sum(_size(row) for row in others if row)
            if size > _MOST_CHARACTERS:
                break
            rows.append(_row(others))
        return cls(names, rows, total - len(rows))


def _size(row: RowDifference) -> int:
    prompts = sum(len(prompt.text) for prompt in row.prompts or ())
    return len(row.prompt) + prompts + len(row.text_a) + len(row.text_b)


def _row(others: list[RowDifference | None]) -> dict[str, Any]:
    """`others` compares each further run with the first, and has None for a run that lacks the row."""
    present = [row for row in others if row]
    first = present[0]
    partings = [row.first_divergence for row in present if row.first_divergence is not None]
    differences = [_differences(row) for row in others]
    marks_of_first = [span.factual for span in next(filter(None, differences), [])]
    marks_of_others = [[span.counterfactual for span in spans] for spans in differences]
    return {
        "id": str(first.id),
        "sample": first.sample,
        "prompt": first.prompts[0].question if first.prompts else first.prompt,
        "prompts": _prompts(others),
        "edits": [None, *(row and row.edit for row in others)],
        "scores": [first.score_a, *(row and row.score_b for row in others)],
        "change": max(row.gap[0] for row in present),
        "distance": round(max(row.edit_distance for row in present), 4),
        "divergence": min(partings, default=None),
        "texts": [first.text_a, *(row and row.text_b for row in others)],
        "marks": [[(mark.start, mark.stop) for mark in own] for own in (marks_of_first, *marks_of_others)],
    }


def _differences(row: RowDifference | None) -> list[Span]:
    if row is None or row.text_a == row.text_b:
        return []
    return [span for span in align(row.text_a, row.text_b) if not span.same]


def _prompts(others: list[RowDifference | None]) -> list[list[tuple[str, str]]] | None:
    """Each run's whole prompt, in named parts, if the runs did not all ask the same."""
    differing = [row.prompts for row in others if row and row.prompts]
    if not differing:
        return None
    of_first = differing[0][0]
    of_others = [row.prompts[1] if row and row.prompts else of_first for row in others]
    return [named_parts(prompt) for prompt in (of_first, *of_others)]
