"""Results as HTML: a page that stands alone, or a fragment for a notebook."""

import functools
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import jinja2

from cftokens.attribution.call_results import EpisodeExplanation
from cftokens.attribution.layer_results import Location
from cftokens.attribution.prompt_results import PromptExplanation
from cftokens.attribution.token_results import Explanation
from cftokens.base.errors import InputError
from cftokens.base.results import Result
from cftokens.evaluation.results import Evaluation
from cftokens.evaluation.run_comparison import RunComparison
from cftokens.records.changes import changes_of
from cftokens.records.comparison import Comparison
from cftokens.records.episode import Episode
from cftokens.records.episode_comparison import EpisodeComparison
from cftokens.records.trace import Trace
from cftokens.report import (
    comparison_phrases,
    episode_phrases,
    evaluation_page,
    evaluation_phrases,
    evaluation_tables,
    explanation_phrases,
    layout,
    location_phrases,
    phrases,
    prompt_phrases,
    run_phrases,
    transcript,
)
from cftokens.report.run_rows import RunRows


@dataclass(frozen=True)
class _Page:
    #: A file in templates/. It gets `results`, a list.
    template: str
    title: str
    #: Whether one page can show several results of this type.
    takes_several: bool = False


_PAGES: dict[type, _Page] = {
    Trace: _Page("trace.html", "Trace"),
    Comparison: _Page("comparison.html", "Counterfactual", takes_several=True),
    RunComparison: _Page("runs.html", "Runs", takes_several=True),
    Evaluation: _Page("evaluation.html", "Evaluation"),
    Explanation: _Page("explanation.html", "What decided the score"),
    PromptExplanation: _Page("prompt_explanation.html", "What in the prompt mattered"),
    Episode: _Page("episode.html", "Episode"),
    EpisodeComparison: _Page("episodes.html", "Counterfactual episode"),
    EpisodeExplanation: _Page("episode_explanation.html", "Which call decided the score"),
    Location: _Page("location.html", "Where two models differ"),
}


def to_html(*results: Result) -> str:
    """One page, which needs no other file and no network, for one result or for several comparisons."""
    return render("page.html", page=_page(results), results=results)


def notebook_view(result: Result) -> str:
    """A fragment whose styles stay inside it, and which can do without its script."""
    return render("notebook.html", page=_page((result,)), results=[result])


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


def _page(results: tuple[Result, ...]) -> _Page:
    types = {type(result) for result in results}
    page = _PAGES.get(types.pop()) if len(types) == 1 else None
    if page and (len(results) == 1 or page.takes_several):
        return page
    given = ", ".join(type(result).__name__ for result in results) or "nothing"
    raise InputError(
        f"Cannot make a report of {given}. Give one result, such as a trace or an evaluation,"
        " or comparisons of one kind as separate arguments."
    )


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("cftokens.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(layout=layout, phrases=phrases, run_phrases=run_phrases)
    templates.globals.update(comparison_phrases=comparison_phrases, explanation_phrases=explanation_phrases)
    templates.globals.update(evaluation_page=evaluation_page, evaluation_phrases=evaluation_phrases)
    templates.globals.update(evaluation_tables=evaluation_tables)
    templates.globals.update(changes_of=changes_of, run_tables=_run_tables, folds=False)
    templates.globals.update(location_phrases=location_phrases, prompt_phrases=prompt_phrases)
    templates.globals.update(episode_phrases=episode_phrases, transcript=transcript)
    return templates


def _run_tables(comparisons: list[RunComparison]) -> list[RunRows]:
    return [RunRows.of(list(group)) for _, group in groupby(comparisons, lambda one: one.names[0])]
