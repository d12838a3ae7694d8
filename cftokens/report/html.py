"""An outline as HTML: a page that stands alone, or a fragment for a notebook or the explorer."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import jinja2

from cftokens.base.results import Result
from cftokens.report import (
    comparison,
    episode_phrases,
    evaluation_page,
    explanation,
    layout,
    location,
    phrases,
    transcript,
)
from cftokens.report.outline import Drawing, Outline
from cftokens.report.outlines import outline_of
from cftokens.report.trend import trends

_RIGHT_TO_LEFT = re.compile(r"[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")


def to_html(*results: Result) -> str:
    """One page, which needs no other file and no network, for one result or for several comparisons."""
    return render("page.html", outline=outline_of(*results))


def notebook_view(result: Result) -> str:
    """A fragment whose styles stay inside it, and which can do without its script."""
    return render("notebook.html", outline=outline_of(result))


def explorer_view(outline: Outline) -> str:
    """A fragment in which thoughts are folded, and rivals can be chosen."""
    return render("outline.html", outline=outline, in_explorer=True)


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("cftokens.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(draw=_draw, split_at_names=_split_at_names, in_explorer=False)
    templates.globals.update(layout=layout, phrases=phrases, transcript=transcript, evaluation_page=evaluation_page)
    templates.globals.update(comparison_words=comparison, episode_words=episode_phrases, location_words=location)
    templates.globals.update(explanation_words=explanation, trends=trends)
    templates.filters["kind"] = lambda part: type(part).__name__
    return templates


def _draw(drawing: Drawing, names: Sequence[str], in_explorer: bool) -> str:
    file, _, macro = drawing.macro.partition(".")
    macros = _templates().get_template(f"{file}.html").make_module({"names": names, "in_explorer": in_explorer})
    return getattr(macros, macro)(*drawing.arguments)


def _split_at_names(sentence: str, names: Sequence[str]) -> list[str]:
    """Our words and any right-to-left names, in turn. A page keeps each name's direction to itself."""
    found = sorted(filter(_RIGHT_TO_LEFT.search, names), key=len, reverse=True)
    return re.split(f"({'|'.join(map(re.escape, found))})", sentence) if found else [sentence]
