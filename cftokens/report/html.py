"""Results as HTML: a page that stands alone, or a fragment for a notebook."""

import functools
from itertools import groupby
from typing import Any

import jinja2

from cftokens.core import replies
from cftokens.core.changes import changes_of
from cftokens.core.comparison import Comparison, RunComparison
from cftokens.core.errors import InputError
from cftokens.core.explanation import Explanation
from cftokens.core.trace import Trace
from cftokens.evaluation.results import Evaluation
from cftokens.report import (
    comparison_phrases,
    evaluation_page,
    evaluation_phrases,
    explanation_phrases,
    layout,
    phrases,
    run_phrases,
)
from cftokens.report.run_rows import RunRows

Result = Trace | Comparison | RunComparison | Evaluation | Explanation

_KINDS = {
    Trace: "trace",
    Comparison: "comparison",
    RunComparison: "runs",
    Evaluation: "evaluation",
    Explanation: "explanation",
}


def to_html(*results: Result) -> str:
    """One page, which needs no other file and no network, for one result or for several comparisons."""
    return render("page.html", kind=_kind(results), results=results)


def notebook_view(result: Result) -> str:
    """A fragment whose styles stay inside it, and which can do without its script."""
    return render("notebook.html", kind=_kind((result,)), results=[result])


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


def _kind(results: tuple[Result, ...]) -> str:
    kinds = [_KINDS.get(type(result)) for result in results]
    if kinds and kinds[0] and (len(kinds) == 1 or set(kinds) in ({"comparison"}, {"runs"})):
        return kinds[0]
    given = ", ".join(type(result).__name__ for result in results) or "nothing"
    raise InputError(
        f"Cannot make a report of {given}. Give one trace, one evaluation, one explanation,"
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
    templates.globals.update(changes_of=changes_of, run_tables=_run_tables, parse_output=replies.parse, folds=False)
    return templates


def _run_tables(comparisons: list[RunComparison]) -> list[RunRows]:
    return [RunRows.of(list(group)) for _, group in groupby(comparisons, lambda one: one.names[0])]
