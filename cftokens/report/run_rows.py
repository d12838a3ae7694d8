"""The rows of compared runs, as data for their page's script."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cftokens.core.comparison import RowDifference, RunComparison, align

_MOST_ROWS, _MOST_CHARACTERS = 20_000, 40_000_000


@dataclass(frozen=True)
class RunRows:
    names: list[str]
    #: The most different first.
    rows: list[dict[str, Any]]
    left_out: int

    @classmethod
    def of(cls, comparisons: Sequence[RunComparison]) -> "RunRows":
        """For comparisons with one first run."""
        merged: dict[tuple, list[RowDifference | None]] = {}
        for number, comparison in enumerate(comparisons):
            for row in comparison.every_row or comparison.most_different:
                merged.setdefault((str(row.id), row.sample), [None] * len(comparisons))[number] = row
        ordered = sorted(merged.values(), key=lambda others: max(row.gap for row in others if row), reverse=True)
        rows, size = [], 0
        for others in ordered[:_MOST_ROWS]:
            size += sum(len(row.prompt) + len(row.text_a) + len(row.text_b) for row in others if row)
            if size > _MOST_CHARACTERS:
                break
            rows.append(_row(others))
        total = max(len(merged), *(comparison.rows for comparison in comparisons))
        return cls([comparisons[0].names[0], *(one.names[1] for one in comparisons)], rows, total - len(rows))


def _row(others: list[RowDifference | None]) -> dict[str, Any]:
    present = [row for row in others if row]
    first, partings = present[0], [row.first_divergence for row in present if row.first_divergence is not None]
    spans = [
        [span for span in align(row.text_a, row.text_b) if not span.same] if row and row.edit_distance else []
        for row in others
    ]
    marks = [
        [span.factual for span in next(filter(None, spans), [])],
        *([span.counterfactual for span in own] for own in spans),
    ]
    return {
        "id": str(first.id),
        "sample": first.sample,
        "prompt": first.prompt,
        "scores": [first.score_a, *(row and row.score_b for row in others)],
        "change": max(row.gap[0] for row in present),
        "distance": round(max(row.edit_distance for row in present), 4),
        "divergence": min(partings, default=None),
        "texts": [first.text_a, *(row and row.text_b for row in others)],
        "marks": [[(mark.start, mark.stop) for mark in own] for own in marks],
    }
