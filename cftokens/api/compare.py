"""Comparing what is stored. No model is loaded."""

from cftokens.core.comparison import Comparison, RunComparison, compare_runs
from cftokens.core.stored import TraceLike, as_trace, is_run
from cftokens.core.trace import Trace


def compare(a: TraceLike, b: TraceLike) -> Comparison | RunComparison:
    """Compare two traces, or two whole runs row by row."""
    if not isinstance(a, Trace) and not isinstance(b, Trace) and is_run(a) and is_run(b):
        return compare_runs(a, b)
    return Comparison(as_trace(a), as_trace(b))
