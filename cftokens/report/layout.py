"""Texts laid out for a page: marked tokens, in rows that start level with those of the other text."""

import bisect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from cftokens.core.comparison import Comparison, Span, align
from cftokens.core.trace import Step, Trace

#: A token's shade, and the margin under which it gets it.
SHADES = {"narrowest": 0.2, "narrower": 0.6, "narrow": 1.5}
#: So many characters in common mean that two texts have met again.
_REUNION = 30
_BREAK = re.compile(r"\n+|[.!?](?= [A-Z])|[。！？]")


@dataclass(frozen=True)
class Token:
    number: int
    step: Step
    #: Its CSS classes.
    marks: list[str]


@dataclass(frozen=True)
class Column:
    trace: Trace
    rows: list[list[Token]]
    #: The step at which the text first differs. It is past the last if the text was cut off there.
    fork: int | None = None


def alone(trace: Trace) -> Column:
    return Column(trace, [_tokens(trace, [], None)])


def side_by_side(comparison: Comparison) -> tuple[Column, Column]:
    """Two columns with equally many rows."""
    a, b = comparison.factual, comparison.counterfactual
    spans = align(a.text, b.text)
    cuts = list(_cuts(a, b, spans))
    fork_a, fork_b = _forks(comparison)
    return (
        _column(a, [span.factual for span in spans if not span.same], [x for x, _ in cuts], fork_a),
        _column(b, [span.counterfactual for span in spans if not span.same], [y for _, y in cuts], fork_b),
    )


def stretches(a: str, b: str) -> tuple[list[tuple[str, bool]], list[tuple[str, bool]]]:
    """Two texts without traces, in pieces, each with whether the other text has it too."""
    spans = align(a, b)
    return (
        [(a[span.factual.start : span.factual.stop], span.same) for span in spans],
        [(b[span.counterfactual.start : span.counterfactual.stop], span.same) for span in spans],
    )


def _column(trace: Trace, differences: Sequence[range], cuts: Sequence[int], fork: int | None) -> Column:
    tokens, offsets = _tokens(trace, differences, fork), trace.offsets
    edges = [0, *(bisect.bisect_left(offsets, cut) for cut in cuts), len(tokens)]
    return Column(trace, [tokens[start:stop] for start, stop in pairwise(edges)], fork)


def _forks(comparison: Comparison) -> Sequence[int | None]:
    """Where two tokenizers cut the common text differently, the fork is the last token that touches it."""
    at, sides = comparison.first_divergence, comparison.rivals
    if at is None or sides is None:
        return None, None
    traces = comparison.factual, comparison.counterfactual
    return [max(side.step, bisect.bisect_left(t.offsets, at) - 1) for side, t in zip(sides, traces, strict=True)]


def _cuts(a: Trace, b: Trace, spans: Sequence[Span]) -> Iterator[tuple[int, int]]:
    """Offsets at which both texts start a row: one place in each common stretch after a difference."""
    starts_a, starts_b = set(a.offsets) - {len(a.text)}, set(b.offsets) - {len(b.text)}
    for span in spans[1:]:
        if not span.same:
            continue
        x, y = span.factual, span.counterfactual
        places = [found.end() - x.start for found in _BREAK.finditer(a.text, x.start, x.stop)]
        if len(x) >= _REUNION:
            places += range(len(x))
        shared = ((x.start + at, y.start + at) for at in places)
        if cut := next(((i, j) for i, j in shared if i in starts_a and j in starts_b), None):
            yield cut


def _tokens(trace: Trace, differences: Sequence[range], fork: int | None) -> list[Token]:
    differing = {at for stretch in differences for at in stretch}
    tokens = []
    for number, (step, (start, stop)) in enumerate(zip(trace.steps, pairwise(trace.offsets), strict=True)):
        words = range(stop - len(step.text.lstrip()), stop) or range(start, stop)  # a leading space goes with its word
        marks = {
            _shade(step): True,
            "differs": fork is not None and number >= fork and not differing.isdisjoint(words),
            "fork": number == fork,
            "forced": step.forced,
            "newline": "\n" in step.text and step.text.isspace(),
            "stop": trace.finish_reason == "stop" and number == len(trace.steps) - 1 and not step.text,
        }
        tokens.append(Token(number, step, [mark for mark, applies in marks.items() if mark and applies]))
    return tokens


def _shade(step: Step) -> str:
    return next((shade for shade, limit in SHADES.items() if step.margin is not None and step.margin < limit), "")
