"""Texts laid out for a page: marked tokens, in rows that start level with those of the other text."""

import bisect
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import orjson
import regex
from rapidfuzz.distance import Indel

from cftokens.attribution.token_results import Explanation
from cftokens.records.comparison import Comparison, Span, align
from cftokens.records.trace import Step, Trace
from cftokens.text.prompt import Message, Prompt

#: A token's shade, and the margin under which it gets it.
SHADES = {"narrowest": 0.2, "narrower": 0.6, "narrow": 1.5}
#: So many characters in common mean that two texts have met again.
_REUNION = 30
_CHARACTER = regex.compile(r"\X")
_BREAK = re.compile(r"\n+|[.!?](?= [A-Z])|[。！？]")


@dataclass(frozen=True)
class Token:
    number: int
    step: Step
    #: Its CSS classes.
    marks: list[str]
    #: The whole characters that it completes, and the steps before it that only began them.
    text: str
    begun_by: tuple[Step, ...]
    is_thought: bool


@dataclass(frozen=True)
class Column:
    trace: Trace
    rows: list[list[Token]]
    #: The step at which the text first differs. It is past the last if the text was cut off there.
    fork: int | None = None


def alone(trace: Trace) -> Column:
    return Column(trace, [_tokens(trace, [], None)])


def shaded(explanation: Explanation) -> Column:
    """A text whose tokens are shaded by their effect, and not by their margin."""
    shades, tokens = explanation.shades(), []
    for token in _tokens(explanation.trace, [], None):
        own = [shades[at] for at in range(token.number, token.number + len(token.begun_by) + 1) if at in shades]
        marks = [mark for mark in token.marks if mark not in SHADES]
        tokens.append(replace(token, marks=[*marks, f"effect{max(own, key=abs)}" if own else "untried"]))
    return Column(explanation.trace, [tokens])


def tab_stop(column: Column, folds: bool) -> int:
    """The token that Tab goes to: the fork, or else the first that is in view."""
    tokens = [token for row in column.rows for token in row]
    forks, in_view = (
        (token for token in tokens if "fork" in token.marks),
        (t for t in tokens if not (folds and t.is_thought)),
    )
    return next((token.number for token in (*forks, *in_view)), 0)


def runs_of(row: list[Token]) -> list[tuple[bool, list[Token]]]:
    """A row's thinking, and its reply."""
    return [(is_thought, list(tokens)) for is_thought, tokens in groupby(row, lambda token: token.is_thought)]


def prompt_parts(prompt: Prompt, other: Prompt | None = None) -> list[tuple[str, list[tuple[str, bool]]]]:
    """Each part's name and stretches. Beside another prompt, a stretch says whether that one has it too."""
    if other is None:
        return [(name, [(text, True)]) for name, text in named_parts(prompt)]
    theirs, marked = named_parts(other), []
    for name, text in named_parts(prompt):
        candidates = [its_text for its_name, its_text in theirs if its_name == name]
        closest = max(candidates, key=partial(Indel.normalized_similarity, text), default="")
        pieces = stretches(text, closest)[0]
        marked.append((name, [(_shortened(piece) if same else piece, same) for piece, same in pieces]))
    return marked


def named_parts(prompt: Prompt) -> list[tuple[str, str]]:
    """Each message under its role, and then whatever else the prompt has."""
    parts = [(message.role, _message_text(message)) for message in prompt.messages]
    more = {"tools": _as_json(prompt.tools), "chat options": _as_json(prompt.chat_options), "prefill": prompt.prefill}
    return parts + [(name, text) for name, text in more.items() if text]


def _message_text(message: Message) -> str:
    other_keys = {key: value for key, value in (message.extra or {}).items() if key != "tool_calls"}
    lines = [message.content, *(f"Calls {tool_call(call)}" for call in message.tool_calls), _as_json(other_keys)]
    return "\n".join(filter(None, lines))


def tool_call(call: dict[str, Any]) -> str:
    """A call in OpenAI's form, as name(arguments)."""
    function = call.get("function", call)
    arguments = function.get("arguments")
    return f"{function.get('name')}({arguments if isinstance(arguments, str) else _as_json(arguments)})"


def _as_json(data: object) -> str:
    return orjson.dumps(data).decode() if data else ""


def _shortened(shared: str) -> str:
    """A long stretch that two prompts have in common would hide where they differ."""
    characters = _CHARACTER.findall(shared)
    if len(characters) < 500:
        return shared
    start, end = "".join(characters[:150]), "".join(characters[-150:])
    return f"{start} […{len(characters) - 300:,} characters that both prompts have are left out…] {end}"


def first_words(text: str, length: int) -> str:
    """The start of a text, on one line of at most this length."""
    text = " ".join(text[: 4 * length].split())
    return text if len(text) <= length else text[: length - 1] + "…"


def side_by_side(comparison: Comparison) -> tuple[Column, Column]:
    """Two columns with equally many rows."""
    a, b = comparison.factual, comparison.counterfactual
    if comparison.goes_on:
        shared = min(len(a.text), len(b.text))
        return _continuing(a, shared), _continuing(b, shared)
    spans = align(a.text, b.text)
    cuts = list(_cuts(a, b, spans))
    sides = comparison.rivals
    fork_a, fork_b = (sides[0].step, sides[1].step) if sides else (None, None)
    return (
        _column(a, [span.factual for span in spans if not span.same], [x for x, _ in cuts], fork_a),
        _column(b, [span.counterfactual for span in spans if not span.same], [y for _, y in cuts], fork_b),
    )


def _continuing(trace: Trace, shared: int) -> Column:
    """A text whose tokens past the first `shared` characters are marked as the other text's continuation."""
    tokens, offsets = [], trace.offsets
    for token in _tokens(trace, [], None):
        is_new = len(trace.text) > shared and offsets[token.number] >= shared
        tokens.append(replace(token, marks=[*token.marks, "continued"]) if is_new else token)
    return Column(trace, [tokens])


def excerpt(trace: Trace, parent: Trace | None) -> str:
    """The first words that the parent does not have."""
    at = Comparison(parent, trace).first_divergence if parent else 0
    if at is None:
        return "the same text"
    word = max(found.start() for found in _CHARACTER.finditer(trace.text[: at + 1] or " "))
    word = trace.text.rfind(" ", max(at - 20, 0), at) + 1 or word
    words = " ".join("".join(_CHARACTER.findall(trace.text[word : word + 600])[:60]).split())
    return f"…{words}" if word else words


def ending_of(text: str, length: int) -> str:
    return "".join(_CHARACTER.findall(text)[-length:])


def stretches(a: str, b: str) -> tuple[list[tuple[str, bool]], list[tuple[str, bool]]]:
    """Two texts without traces, in pieces, each with whether the other text has it too."""
    spans = align(a, b)
    return (
        [(a[span.factual.start : span.factual.stop], span.same) for span in spans],
        [(b[span.counterfactual.start : span.counterfactual.stop], span.same) for span in spans],
    )


def _column(trace: Trace, differences: Sequence[range], cuts: Sequence[int], fork: int | None) -> Column:
    tokens, offsets = _tokens(trace, differences, fork), trace.offsets
    starts = [offsets[token.number] for token in tokens]
    edges = [0, *(bisect.bisect_left(starts, cut) for cut in cuts), len(tokens)]
    return Column(trace, [tokens[start:stop] for start, stop in pairwise(edges)], fork)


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
    """Steps that end inside a character, be it a letter or a family of emoji, are shown with the one that ends it."""
    differing, offsets = {at for stretch in differences for at in stretch}, trace.offsets
    between = {0, *(found.end() for found in _CHARACTER.finditer(trace.text))}
    tokens, first, turn = [], 0, trace.reply_start
    for last, step in enumerate(trace.steps):
        if (step.partial or offsets[last + 1] not in between) and last + 1 < len(trace.steps):
            continue
        start, stop, steps = offsets[first], offsets[last + 1], trace.steps[first : last + 1]
        text = trace.text[start:stop]
        words = range(stop - len(text.lstrip()), stop) or range(start, stop)  # a leading space goes with its word
        marks = {
            _shade(min(steps, key=lambda one: math.inf if one.margin is None else one.margin)): True,
            "differs": fork is not None and last >= fork and not differing.isdisjoint(words),
            "fork": fork is not None and first <= fork <= last,
            "forced": step.forced,
            "overruled": any(one.overruled for one in steps),
            "newline": "\n" in text and text.isspace(),
            "stop": trace.finish_reason == "stop" and last == len(trace.steps) - 1 and not text,
        }
        names = [mark for mark, applies in marks.items() if mark and applies]
        is_thought = trace.reasoning is not None and (start < turn or not trace.reply) and "stop" not in names
        tokens.append(Token(first, step, names, text, tuple(steps[:-1]), is_thought))
        first = last + 1
    return tokens


def _shade(step: Step) -> str:
    return next((shade for shade, limit in SHADES.items() if step.margin is not None and step.margin < limit), "")
