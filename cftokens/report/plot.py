"""The plot of error against sample count, coupled beside independent."""

from __future__ import annotations

import io
import math
import textwrap
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from cftokens.evaluation.results import Evaluation, Pair

COLUMNS = 3
PANEL_INCHES = (3.9, 3.4)
TITLE_WIDTH = 38


def error_plot(evaluation: Evaluation, format: Literal["png", "svg"]) -> bytes:
    """An image with one panel for each pair that is shown."""
    from matplotlib.figure import Figure

    panels = max(len(evaluation.shown_pairs), 1)
    columns, rows = min(panels, COLUMNS), math.ceil(panels / COLUMNS)
    figure = Figure(figsize=(PANEL_INCHES[0] * columns, PANEL_INCHES[1] * rows), layout="constrained")
    for number, pair in enumerate(evaluation.shown_pairs, start=1):
        _draw(figure.add_subplot(rows, columns, number), pair)
    image = io.BytesIO()
    figure.savefig(image, format=format, dpi=150)
    return image.getvalue()


def _draw(axes: Axes, pair: Pair) -> None:
    title = "\n".join(textwrap.fill(line, TITLE_WIDTH) for line in (pair.b, f"minus {pair.a}"))
    axes.set_title(title, fontsize=10, parse_math=False, usetex=False)
    if pair.variance_ratio is None:
        axes.text(0.5, 0.5, textwrap.fill(pair.verdict, TITLE_WIDTH), ha="center", va="center")
        axes.set_axis_off()
        return
    _draw_curves(axes, pair)
    axes.set(xlabel="Samples per prompt", ylabel="Standard error of the difference")
    axes.set_ylim(bottom=0)
    axes.locator_params(axis="x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    ratio = pair.cross.variance_ratio if pair.cross else pair.variance_ratio
    axes.legend(title=f"Variance ratio {ratio:.2f}", frameon=False, handlelength=3)


def _draw_curves(axes: Axes, pair: Pair) -> None:
    samples = [point.samples for point in pair.error_curve]
    independent = [point.independent for point in pair.error_curve]
    coupled = [point.coupled for point in pair.error_curve]
    step = math.ceil(len(samples) / 15)
    if pair.cross:
        crossed = list(map(pair.best_error, samples))
        axes.plot(samples, crossed, "D-", label="Cross-scored", color="#009e73", ms=4, markevery=step, clip_on=False)
    axes.plot(samples, independent, "s--", label="Independent", color="#d55e00", mfc="white", markevery=step)
    # Unclipped, so that an error of zero shows on the axis.
    axes.plot(samples, coupled, "o-", label="Coupled", color="#0072b2", ms=4, markevery=step, clip_on=False)
