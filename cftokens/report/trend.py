"""The trend of a folder's evaluations, laid out for a page. Places are percentages of the drawing."""

from dataclasses import dataclass

from cftokens.evaluation.history import Entry
from cftokens.evaluation.intervals import Interval
from cftokens.evaluation.results import Evaluation
from cftokens.report import phrases

_MOST_POINTS = 60


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    low: float
    high: float
    time: str
    value: str
    verdict: str
    has_failed: bool


@dataclass(frozen=True)
class Trend:
    arm: str
    measure: str
    points: list[Point]
    ticks: list[tuple[float, str]]


def trends(evaluation: Evaluation) -> list[Trend]:
    """One for each arm that has been measured before, in the same way and against the same first arm."""
    if not evaluation.history:
        return []
    last = evaluation.history[-1]
    alike = [
        one
        for one in evaluation.history
        if one.scorer == last.scorer and one.arms[:1] and one.arms[0].name == last.arms[0].name
    ]
    arms = [pair.b for pair in evaluation.leading_pairs if pair.a == last.arms[0].name]
    found = (_trend(arm, alike, evaluation.ranked_by == "kl") for arm in arms)
    return [trend for trend in found if len(trend.points) > 1]


def _trend(arm: str, entries: list[Entry], by_kl: bool) -> Trend:
    figures: list[tuple[Entry, float, Interval]] = []
    for entry in entries:
        for change in entry.changes:
            value, interval = (change.kl, change.kl_ci) if by_kl else (change.difference, change.ci)
            if change.arm == arm and value is not None:
                figures.append((entry, value, interval or (value, value)))
    figures = figures[-_MOST_POINTS:]
    values = [0, *(end for _, value, interval in figures for end in (value, *interval))]
    lowest, highest = min(values), max(values)

    def y(value: float) -> float:
        return round(92 - 80 * (value - lowest) / (highest - lowest or 1), 1)

    points = []
    for number, (entry, value, (low, high)) in enumerate(figures):
        x = round(20 + 77 * number / max(len(figures) - 1, 1), 1)
        time = entry.time[:16].replace("T", " ") + " UTC"
        shown = f"{phrases.number(value, 3)} ({phrases.interval((low, high))})"
        points.append(Point(x, y(value), y(low), y(high), time, shown, entry.verdict or "no gate", not entry.passed))
    ends = [end for end in (lowest, highest) if abs(y(end) - y(0)) > 10]
    ticks = [(y(value), phrases.number(value, 2)) for value in (0, *ends)]
    return Trend(arm, "KL a token" if by_kl else "Change", points, ticks)
