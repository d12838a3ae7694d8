"""From what the page asks for to a stored branch."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

import cftokens
from cftokens.core.comparison import Comparison
from cftokens.core.errors import InputError, Interrupted
from cftokens.core.trace import Trace
from cftokens.explore import tree
from cftokens.explore.allowed_models import AllowedModels
from cftokens.report import phrases

_SETTINGS = {"seed", "temperature", "coupling", "max_new_tokens"}
_LABEL_LENGTH = 120


class Replacement(BaseModel, extra="forbid"):
    at: int
    old: str
    new: str


class Order(BaseModel, extra="forbid"):
    """A root, or a branch of `parent`. Whatever a branch leaves out stays as its parent has it."""

    parent: str | None = None
    prompt: str | None = None
    edit: Replacement | None = None
    model: str | None = None
    quantization: str = ""
    seed: int | None = None
    temperature: float | None = None
    coupling: str | None = None
    max_new_tokens: int | None = None


def grow(order: Order, allowed: AllowedModels, on_text: Callable[[str], None]) -> str:
    """Generate and store a branch, and return its id. A cancelled one keeps its text so far."""
    model = None if order.model is None else allowed.name(order.model, order.quantization)
    options = {**order.model_dump(include=_SETTINGS, exclude_none=True), **allowed.options, "on_text": on_text}
    parent = None if order.parent is None else tree.trace(order.parent)
    if parent:
        allowed.check(parent)
    try:
        trace = _branch(parent, order, model, options) if parent else _root(order, model, options)
    except Interrupted as interrupted:
        trace = interrupted.trace
    return tree.add(trace, _describe(trace, parent, order, allowed))


def _root(order: Order, model: str | None, options: dict[str, Any]) -> Trace:
    if order.prompt is None or model is None or order.edit:
        raise InputError("A new tree takes a prompt and a model, and no edit. Give both, or name a parent.")
    return cftokens.generate(order.prompt, model, **options)


def _branch(parent: Trace, order: Order, model: str | None, options: dict[str, Any]) -> Trace:
    if edit := order.edit:
        options = {**options, "replace": (edit.old, edit.new), "replace_at": edit.at}
    return cftokens.counterfactual(parent, model, prompt=order.prompt, **options).counterfactual


def _describe(trace: Trace, parent: Trace | None, order: Order, allowed: AllowedModels) -> tree.Branch:
    model = cftokens.load(trace.model, **allowed.options)  # still in memory
    rivals = {rival.token_id: rival.text for step in trace.steps for rival in step.rivals}
    return tree.Branch(
        parent=order.parent,
        label=_label(trace, parent, order.edit)[:_LABEL_LENGTH],
        excerpt=_excerpt(trace, parent),
        not_text=sorted(token for token, label in rivals.items() if model.table.pieces[token] != label.encode()),
        strips_space=model.strips_space(trace.prompt),
    )


def _label(trace: Trace, parent: Trace | None, edit: Replacement | None) -> str:
    if not parent:
        return trace.prompt.text.strip() or "An empty prompt"
    if edit:
        return f"{phrases.quoted(edit.old)} → {phrases.quoted(edit.new)}"
    changes = ["fresh noise" if change.startswith("seed ") else change for change in phrases.changes(parent, trace)]
    return "; ".join(changes) or "no change"


def _excerpt(trace: Trace, parent: Trace | None) -> str:
    at = Comparison(parent, trace).first_divergence if parent else 0
    if at is None:
        return "the same text"
    word = trace.text.rfind(" ", max(at - 20, 0), at) + 1 or at
    return "…" * bool(word) + " ".join(trace.text[word : word + _LABEL_LENGTH].split())
