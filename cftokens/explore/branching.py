"""From what the page asks for to a stored branch."""

import re
import statistics
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel
from rapidfuzz.distance import Levenshtein

import cftokens
from cftokens.base.errors import InputError, Interrupted
from cftokens.explore import tree
from cftokens.explore.allowed_models import AllowedModels, bits_of
from cftokens.records.comparison import Comparison
from cftokens.records.trace import Trace
from cftokens.report.layout import excerpt
from cftokens.text.chat_template import strips_space

_SETTINGS = {"seed", "temperature", "coupling", "max_new_tokens"}
_LINE_END = re.compile(r"\r\n|\r|\n")
PROMPT_SHOWN = 120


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
    #: Another kind of edit: a step, and the id of the token to put there.
    token: tuple[int, int] | None = None
    #: For a branch: drop the parent's constraint.
    unconstrained: bool = False
    model: str | None = None
    quantization: str | None = None
    seed: int | None = None
    temperature: float | None = None
    coupling: str | None = None
    max_new_tokens: int | None = None


def grow(asked: BranchRequest, allowed: AllowedModels, on_text: Callable[[str], None]) -> dict[str, str]:
    """Generate and store a branch. A cancelled one keeps its text so far."""
    if existing := _opened_before(asked):
        return {"branch": existing}
    model = None if asked.model is None else allowed.name(asked.model, asked.quantization or "")
    options = {**asked.model_dump(include=_SETTINGS, exclude_none=True), **allowed.options, "on_text": on_text}
    parent = None if asked.parent is None else tree.trace(asked.parent)
    if parent:
        allowed.check(parent)
    try:
        trace = _branch(parent, asked, model, options) if parent else _root(asked, model, options)
    except Interrupted as interrupted:
        trace = interrupted.trace
    return {"branch": tree.add(trace, describe(trace, allowed, parent, asked))}


def _opened_before(asked: BranchRequest) -> str | None:
    """A rival of Explain stands for one branch, however often it is clicked."""
    if not asked.token:
        return None
    for id, branch in tree.branches().items():
        if (branch.parent, branch.token) == (asked.parent, asked.token) and not branch.interrupted:
            return id
    return None


def _root(asked: BranchRequest, model: str | None, options: dict[str, Any]) -> Trace:
    if asked.prompt is None or model is None or asked.edit or asked.token:
        raise InputError("A new tree takes a prompt and a model, and no edit. Give both, or name a parent.")
    options |= {"system": asked.system, "prefill": asked.prefill}
    if asked.observed:
        del options["on_text"]
        return cftokens.observe(asked.prompt, asked.observed, model, **options)
    return cftokens.generate(asked.prompt, model, **options)


def _branch(parent: Trace, asked: BranchRequest, model: str | None, options: dict[str, Any]) -> Trace:
    if asked.observed:
        raise InputError("An observed text begins a tree of its own. Choose New prompt.")
    if asked.edit:
        options |= {"replace": (asked.edit.old, asked.edit.new), "replace_at": asked.edit.at}
    if asked.token:
        options["replace_token"] = asked.token
    if asked.unconstrained:
        options["pattern"] = ""  # an empty constraint replaces one of any kind
    if model == parent.model.unsteered_label:  # it keeps the parent's arithmetic and steering
        model = None
    elif model is None and asked.quantization is not None:
        options["quantize"] = bits_of(asked.quantization)

    before = {"prompt": parent.prompt.question, "system": parent.prompt.system or "", "prefill": parent.prompt.prefill}
    for name, original in before.items():
        options[name] = _changed_text(getattr(asked, name), original)
    return cftokens.counterfactual(parent, model, **options).counterfactual


def _changed_text(typed: str | None, original: str) -> str | None:
    """None if the user left it alone. A browser's text field turns every line end into \\n, so that is no change."""
    if typed is None or typed in (original, _LINE_END.sub("\n", original)):
        return None
    old, ends, new = _LINE_END.split(original), _LINE_END.findall(original), _LINE_END.split(typed)
    kept: dict[int, str] = {}  # a line that is still there keeps its end, and a new one gets the commonest
    for edit in Levenshtein.opcodes(old, new):
        kept |= dict(zip(range(edit.dest_start, edit.dest_end), ends[edit.src_start : edit.src_end], strict=False))
    usual = statistics.mode(ends or ["\n"])
    return "".join(line + kept.get(number, usual) for number, line in enumerate(new[:-1])) + new[-1]


def describe(
    trace: Trace, allowed: AllowedModels, parent: Trace | None = None, asked: BranchRequest | None = None
) -> tree.Branch:
    table = allowed.table(trace)
    rivals = {rival.token_id: rival.text for step in trace.steps for rival in step.rivals}
    not_text = [token for token, label in rivals.items() if table and table.pieces.get(token) != label.encode()]
    return tree.Branch(
        parent=asked.parent if asked else None,
        label=_label(trace, parent),
        excerpt=excerpt(trace, parent),
        not_text=sorted(not_text),
        strips_space=bool(table and strips_space(table, trace.prompt)),
        knows_tokens=table is not None,
        interrupted=trace.finish_reason == "interrupted",
        token=asked.token if asked else None,
    )


def _label(trace: Trace, parent: Trace | None) -> str:
    if not parent:
        return trace.prompt.question.strip()[:PROMPT_SHOWN] or "An empty prompt"
    changes = [f"fresh noise (seed {trace.seed})" if one.startswith("seed ") else one for one in trace.changes]
    if changes:
        return "; ".join(changes)
    return "goes on" if Comparison(parent, trace).goes_on else "no change"
