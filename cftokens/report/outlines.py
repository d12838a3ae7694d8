"""The outline of each result that has a page."""

from collections.abc import Callable

from cftokens.attribution.call_results import EpisodeExplanation
from cftokens.attribution.layer_results import Location
from cftokens.attribution.prompt_results import PromptExplanation
from cftokens.attribution.token_results import Explanation
from cftokens.auditing.results import Audit
from cftokens.base.errors import InputError
from cftokens.base.results import Result
from cftokens.evaluation.results import Evaluation
from cftokens.evaluation.run_comparison import RunComparison
from cftokens.records.comparison import Comparison
from cftokens.records.episode import Episode
from cftokens.records.episode_comparison import EpisodeComparison
from cftokens.records.trace import Trace
from cftokens.report import (
    audit,
    comparison,
    episode,
    episode_comparison,
    episode_explanation,
    evaluation,
    explanation,
    location,
    prompt_explanation,
    runs,
    trace,
)
from cftokens.report.outline import Outline

_OUTLINES: dict[type, Callable[..., Outline]] = {
    Trace: trace.outline,
    Comparison: comparison.outline,
    RunComparison: runs.outline,
    Evaluation: evaluation.outline,
    Explanation: explanation.outline,
    PromptExplanation: prompt_explanation.outline,
    Episode: episode.outline,
    EpisodeComparison: episode_comparison.outline,
    EpisodeExplanation: episode_explanation.outline,
    Audit: audit.outline,
    Location: location.outline,
}
#: One outline can hold several of these.
_SEVERAL = (Comparison, RunComparison)


def outline_of(*results: Result) -> Outline:
    kinds = {type(result) for result in results}
    kind = kinds.pop() if len(kinds) == 1 else object
    if kind in _OUTLINES and (len(results) == 1 or kind in _SEVERAL):
        return _OUTLINES[kind](*results)
    given = ", ".join(type(result).__name__ for result in results) or "nothing"
    raise InputError(
        f"Cannot make a report of {given}. Give one result, such as a trace or an evaluation,"
        " or comparisons of one kind as separate arguments."
    )
