"""From what the page asks for to a stored branch."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

import cftokens
from cftokens.core.changes import changes_of, quoted
from cftokens.core.comparison import Comparison
from cftokens.core.errors import InputError, Interrupted
from cftokens.core.trace import Trace
from cftokens.explore import tree
from cftokens.explore.allowed_models import AllowedModels
from cftokens.report.html import render
from cftokens.report.layout import excerpt
from cftokens.scoring.scorers import BUILT_IN, is_built_in
from cftokens.vocabulary.chat_template import strips_space

_SETTINGS = {"seed", "temperature", "coupling", "max_new_tokens", "system", "prefill"}
_PROMPT_SHOWN = 120


class Replacement(BaseModel, extra="forbid"):
    at: int
    old: str
    new: str


class BranchRequest(BaseModel, extra="forbid"):
    """A root, or a branch of `parent`. Whatever a branch leaves out stays as its parent has it."""

    parent: str | None = None
    prompt: str | None = None
    system: str | None = None
    prefill: str | None = None
    #: For a root: a text that the model is supposed to have written.
    observed: str | None = None
    edit: Replacement | None = None
    model: str | None = None
    quantization: str = ""
    seed: int | None = None
    temperature: float | None = None
    coupling: str | None = None
    max_new_tokens: int | None = None


class Question(BaseModel, extra="forbid"):
    scorer: str
    answer: str = ""


def explain(id: str, question: Question, allowed: AllowedModels, on_text: Callable[[str], None]) -> dict[str, str]:
    """Only by a built-in scorer: a page must not make the server import a file."""
    if not is_built_in(question.scorer):
        raise InputError(f"The explorer has these scorers: {BUILT_IN.removesuffix(' or ')}. Choose one.")
    allowed.check(trace := tree.trace(id))
    options = {"scorer": question.scorer, "answer": question.answer or None, **allowed.options}
    try:
        result = cftokens.explain(trace, progress=lambda *_: on_text(""), **options)
    except Interrupted as interrupted:
        result = interrupted.result
    return {"html": render("explanation.html", results=[result])}


def grow(asked: BranchRequest, allowed: AllowedModels, on_text: Callable[[str], None]) -> dict[str, str]:
    """Generate and store a branch. A cancelled one keeps its text so far."""
    model = None if asked.model is None else allowed.name(asked.model, asked.quantization)
    options = {**asked.model_dump(include=_SETTINGS, exclude_none=True), **allowed.options, "on_text": on_text}
    parent = None if asked.parent is None else tree.trace(asked.parent)
    if parent:
        allowed.check(parent)
    try:
        trace = _branch(parent, asked, model, options) if parent else _root(asked, model, options)
    except Interrupted as interrupted:
        trace = interrupted.trace
    return {"branch": tree.add(trace, describe(trace, allowed, parent, asked))}


def _root(asked: BranchRequest, model: str | None, options: dict[str, Any]) -> Trace:
    if asked.prompt is None or model is None or asked.edit:
        raise InputError("A new tree takes a prompt and a model, and no edit. Give both, or name a parent.")
    if asked.observed:
        del options["on_text"]
        return cftokens.observe(asked.prompt, asked.observed, model, **options)
    return cftokens.generate(asked.prompt, model, **options)


def _branch(parent: Trace, asked: BranchRequest, model: str | None, options: dict[str, Any]) -> Trace:
    if edit := asked.edit:
        options = {**options, "replace": (edit.old, edit.new), "replace_at": edit.at}
    if asked.observed:
        raise InputError("An observed text begins a tree of its own. Choose New prompt.")
    if model == parent.model.unsteered_label:  # it keeps the parent's arithmetic and steering
        model = None
    prompt = None if asked.prompt == parent.prompt.question else asked.prompt
    return cftokens.counterfactual(parent, model, prompt=prompt, **options).counterfactual


def describe(
    trace: Trace, allowed: AllowedModels, parent: Trace | None = None, asked: BranchRequest | None = None
) -> tree.Branch:
    table, rivals = allowed.table(trace), {rival.token_id: rival.text for step in trace.steps for rival in step.rivals}
    return tree.Branch(
        parent=asked.parent if asked else None,
        label=_label(trace, parent, asked.edit if asked else None),
        excerpt=excerpt(trace, parent),
        not_text=sorted(
            token for token, label in rivals.items() if table and table.pieces.get(token) != label.encode()
        ),
        strips_space=bool(table and strips_space(table, trace.prompt)),
        interrupted=trace.finish_reason == "interrupted",
    )


def _label(trace: Trace, parent: Trace | None, edit: Replacement | None) -> str:
    if not parent:
        return trace.prompt.question.strip()[:_PROMPT_SHOWN] or "An empty prompt"
    if edit:
        return f"{quoted(edit.old)} → {quoted(edit.new[:_PROMPT_SHOWN])}"
    changes = ["fresh noise" if change.startswith("seed ") else change for change in changes_of(parent, trace)]
    return "; ".join(changes) or ("goes on" if Comparison(parent, trace).goes_on else "no change")
