"""The plot of the sampling error against the number of samples, by each method."""

from __future__ import annotations

import io
import math
import re
import textwrap
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from cftokens.evaluation.results import Evaluation, Pair

COLUMNS = 3
PANEL_INCHES = (3.9, 3.4)
TITLE_WIDTH = 38
#: Latin, Greek, Cyrillic and punctuation, which matplotlib's own font has.
_DRAWABLE = re.compile(r"[ -\u04ff\u2010-\u2027\u2190-\u2212]*")


def error_plot(evaluation: Evaluation, format: Literal["png", "svg"]) -> bytes:
    """An image with one panel for each pair that is shown."""
    from matplotlib.figure import Figure

    panels = max(len(evaluation.shown_pairs), 1)
    columns, rows = min(panels, COLUMNS), math.ceil(panels / COLUMNS)
    figure = Figure(figsize=(PANEL_INCHES[0] * columns, PANEL_INCHES[1] * rows), layout="constrained")
    names = {
        model.name: model.name if _DRAWABLE.fullmatch(model.name) else f"arm {number}"
        for number, model in enumerate(evaluation.models, start=1)
    }
    for number, pair in enumerate(evaluation.shown_pairs, start=1):
        _draw(figure.add_subplot(rows, columns, number), pair, names[pair.a], names[pair.b])
    image = io.BytesIO()
    figure.savefig(image, format=format, dpi=150)
    return image.getvalue()


def _draw(axes: Axes, pair: Pair, a: str, b: str) -> None:
    title = "\n".join(textwrap.fill(line, TITLE_WIDTH) for line in (f"Change from {a}", f"to {b}"))
    axes.set_title(title, fontsize=10, parse_math=False, usetex=False)
    if pair.variance_ratio is None:
        axes.text(0.5, 0.5, textwrap.fill(pair.verdict, TITLE_WIDTH), ha="center", va="center")
        axes.set_axis_off()
        return
    _draw_curves(axes, pair)
    axes.set(xlabel="Samples of each prompt", ylabel="Sampling error (one standard error)")
    axes.set_ylim(bottom=0)
    axes.locator_params(axis="x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, handlelength=3)


def _draw_curves(axes: Axes, pair: Pair) -> None:
    samples = [point.samples for point in pair.error_curve]
    independent = [point.independent for point in pair.error_curve]
    coupled = [point.coupled for point in pair.error_curve]
    step = math.ceil(len(samples) / 15)
    axes.plot(samples, independent, "s--", label="Independent runs", color="#d55e00", mfc="white", markevery=step)
    # Unclipped, so that an error of zero shows on the axis.
    marks: dict[str, Any] = {"ms": 4, "markevery": step, "clip_on": False}
    axes.plot(samples, coupled, "o-", label="Shared noise", color="#0072b2", **marks)
    if pair.cross:
        crossed = list(map(pair.best_error, samples))
        axes.plot(samples, crossed, "D-", label="Shared noise, cross-scored", color="#009e73", **marks)
