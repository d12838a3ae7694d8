"""What an evaluation's page draws."""

import base64
from dataclasses import replace

from cftokens.evaluation.results import Evaluation, Pair
from cftokens.report.plot import error_plot


def plot_address(evaluation: Evaluation, pair: Pair) -> str:
    """A plot of its own for each pair, so that a narrow window can put one under another."""
    return (
        "data:image/svg+xml;base64," + base64.b64encode(error_plot(replace(evaluation, pairs=(pair,)), "svg")).decode()
    )


def reach(evaluation: Evaluation) -> float:
    """How far from zero the axis of differences has to go."""
    ends = [abs(end) for pair in evaluation.shown_pairs for end in (pair.best[0], *(pair.best[1] or ()))]
    return max(ends, default=0) or 1
