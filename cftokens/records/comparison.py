"""How two traces differ, by their text, so that any two tokenizers can be compared. No model is needed."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex
from rapidfuzz.distance import Indel, Levenshtein, Prefix

from cftokens.base.errors import warn
from cftokens.base.results import Viewable
from cftokens.base.serialization import to_data
from cftokens.records.trace import Rival, Step, Trace

_WORDS = regex.compile(r"(?:(?=\w)\X)+|\s+|\X")  # \X is what a reader takes for one character


@dataclass(frozen=True)
class Side:
    """One text at the first divergence."""

    #: Which of its steps that is.
    step: int
    #: The token that it chose, or None if its text had been cut off.
    own: Rival | None
    #: What it thought of the other text's token, if its trace recorded that.
    other: Rival | None


@dataclass(frozen=True)
class Span:
    """A stretch of each text, as character ranges. Both say the same, or neither does."""

    same: bool
    factual: range
    counterfactual: range


@dataclass(frozen=True)
class Comparison(Viewable):
    factual: Trace
    counterfactual: Trace

    @cached_property
    def first_divergence(self) -> int | None:
        """The offset of the first character at which the texts differ."""
        a, b = self.factual.text, self.counterfactual.text
        return None if a == b else Prefix.similarity(a, b)

    @cached_property
    def edit_distance(self) -> float:
        """Levenshtein distance in characters, over the longer text's length."""
        return Levenshtein.normalized_distance(self.factual.text, self.counterfactual.text)

    @property
    def goes_on(self) -> bool:
        """Whether one text is unfinished, and the other only continues it."""
        pairs = ((self.factual, self.counterfactual), (self.counterfactual, self.factual))
        return self.first_divergence is not None and any(
            is_unfinished(a) and b.text.startswith(a.text) for a, b in pairs
        )

    @cached_property
    def rivals(self) -> tuple[Side, Side] | None:
        """Each text's choice at the last token boundary that they share."""
        if self.first_divergence is None:
            return None
        a, b = self.factual, self.counterfactual
        shared = max(at for at in set(a.offsets) & set(b.offsets) if at <= self.first_divergence)
        i, j = a.offsets.index(shared), b.offsets.index(shared)
        by_id = a.model.vocabulary == b.model.vocabulary and not a.model.hides_tokens
        while by_id and a.token_ids[i : i + 1] == b.token_ids[j : j + 1] != []:  # bytes of one character
            i, j = i + 1, j + 1
        x, y = _step(a, i), _step(b, j)
        return Side(i, _chosen(x), _opinion(x, y, by_id)), Side(j, _chosen(y), _opinion(y, x, by_id))

    def to_dict(self) -> dict[str, Any]:
        return {
            "factual": self.factual.to_dict(),
            "counterfactual": self.counterfactual.to_dict(),
            "first_divergence": self.first_divergence,
            "edit_distance": self.edit_distance,
            "rivals": to_data(self.rivals),
        }


def is_unfinished(trace: Trace) -> bool:
    """Whether a text is only a beginning: it was interrupted, or it was observed without its end."""
    return trace.finish_reason == "interrupted" or (trace.observed and trace.finish_reason == "length")


def align(a: str, b: str) -> list[Span]:
    """Both texts cut into stretches that agree and stretches that do not, by whole words."""
    words = _WORDS.findall(a), _WORDS.findall(b)
    common = Prefix.similarity(*words)  # the first divergence is where the marks must begin
    blocks = [(0, 0, common)]
    blocks += [
        (common + op.src_start, common + op.dest_start, op.src_end - op.src_start)
        for op in Indel.opcodes(words[0][common:], words[1][common:])
        if op.tag == "equal"
    ]
    starts = [[found.start() for found in _WORDS.finditer(text)] + [len(text)] for text in (a, b)]
    spans, x, y = [], 0, 0
    for i, j, length in blocks:
        left, right = range(starts[0][i], starts[0][i + length]), range(starts[1][j], starts[1][j + length])
        at_edge = i == j == 0 or (left.stop, right.stop) == (len(a), len(b))
        if at_edge or len(a[left.start : left.stop].strip()) > 3:  # a space or a short word in common is chance
            spans += [Span(False, range(x, left.start), range(y, right.start)), Span(True, left, right)]
            x, y = left.stop, right.stop
    spans.append(Span(False, range(x, len(a)), range(y, len(b))))
    return [span for span in spans if span.factual or span.counterfactual]


def _step(trace: Trace, at: int) -> Step | None:
    return trace.steps[at] if at < len(trace.steps) else None


def _chosen(step: Step | None) -> Rival | None:
    return Rival(step.token_id, step.text, step.logprob, step.noise) if step else None


def _opinion(step: Step | None, other: Step | None, by_id: bool) -> Rival | None:
    if not (step and other):
        return None
    matches = (r for r in step.rivals if (r.token_id == other.token_id if by_id else r.text == other.text))
    return next(matches, None)


def check_same_prompt(labels: tuple[str, str], ids: tuple[list[int], list[int]]) -> None:
    """For two models with one tokenizer, that were given one prompt."""
    if ids[0] != ids[1]:
        warn(
            f"{labels[0]} and {labels[1]} see the same prompt differently, as {len(ids[0])} and {len(ids[1])} tokens."
            " One has another chat template, or has lost its own. That is part of what is being compared."
        )
