"""Explain, for the page. Its result can take minutes, so it is stored with its branch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
from pydantic import BaseModel

import cftokens
from cftokens.attribution.token_results import Explanation
from cftokens.base.errors import InputError, Interrupted
from cftokens.explore import tree
from cftokens.explore.allowed_models import AllowedModels
from cftokens.explore.jobs import Event
from cftokens.records.trace import Trace
from cftokens.report.explanation import outline
from cftokens.report.html import explorer_view
from cftokens.scoring.scorers import BUILT_IN, is_built_in


class Question(BaseModel, extra="forbid"):
    scorer: str
    answer: str = ""


def explain(id: str, question: Question, allowed: AllowedModels, on_text: Callable[[str], None]) -> Event:
    """Only by a built-in scorer: a page must not make the server import a file."""
    if not is_built_in(question.scorer):
        raise InputError(f"The explorer has these scorers: {BUILT_IN.removesuffix(' or ')}. Choose one.")
    trace = tree.trace(id)
    allowed.check(trace)
    options = {"scorer": question.scorer, "answer": question.answer or None, **allowed.options}
    try:
        result = cftokens.explain(trace, progress=lambda *_: on_text(""), **options)
        explained = tree.Explained(result.to_dict(), cancelled=False)
    except Interrupted as interrupted:
        explained = tree.Explained(interrupted.result.to_dict(), cancelled=True)
    if tree.has(id):
        branch = tree.branch(id)
        if not (explained.cancelled and branch.explained):  # half a result must not replace a whole one
            tree.link(id, replace(branch, explained=explained))
    return shown(explained, trace)


def shown(explained: tree.Explained, trace: Trace) -> dict[str, Any]:
    """The result as HTML, and the question that it answers."""
    result = msgspec.convert(explained.result | {"trace": trace}, Explanation)
    return {
        "html": explorer_view(outline(result, explained.cancelled)),
        "cancelled": explained.cancelled,
        "question": {"scorer": result.scorer, "answer": result.answer or ""},
    }
