"""An edit to a generated text: the tokens that it forces, and the noise that follows them."""

import bisect
import difflib
import re
from dataclasses import dataclass

from cftokens.backends.protocol import Model
from cftokens.core.errors import InputError
from cftokens.core.options import check_text
from cftokens.core.prompt import Prompt
from cftokens.core.trace import Trace


@dataclass(frozen=True)
class Edit:
    """Keep the factual's steps before `first`, write `text` for those up to `last`, hold those up to `end`."""

    factual: Trace
    first: int
    last: int
    end: int
    text: str

    @classmethod
    def of(cls, factual: Trace, replace: tuple[str, str] | None, hold_until: str | None, at: int | None) -> "Edit":
        """`at` is where OLD stands in the text, if its first occurrence is not the one that is meant."""
        text, offsets = factual.text, factual.offsets
        if replace is None and at is not None:
            raise InputError("`replace_at` says where to replace. Give `replace` too.")
        if replace is None:  # an edit that the factual has already stays
            begin = stop = 0
            first = last = factual.forced
            written = ""
        else:
            old, new = _pair(replace)
            begin = _find(old, text, 0, "--replace") if at is None else _confirm(old, text, at)
            stop = begin + len(old)
            first = _boundary_before(factual, begin)
            last = max(_boundary_after(factual, stop), first)
            if begin == len(text):  # text put at the very end takes the place of the stop token
                last = len(factual.steps)
            written = text[offsets[first] : begin] + new + text[stop : offsets[last]]
        end = last
        if hold_until is not None:
            held = _find(check_text(hold_until, "--hold-until"), text, stop, "--hold-until") + len(hold_until)
            end = max(_boundary_after(factual, held), last)
        return cls(factual, first, last, end, written)

    @property
    def start(self) -> int:
        """The index of the noise that followed the old words."""
        return self._index(self.end)

    @property
    def forced_text(self) -> str:
        text, offsets = self.factual.text, self.factual.offsets
        return text[: offsets[self.first]] + self.text + text[offsets[self.last] : offsets[self.end]]

    def forced(self, model: Model, prompt: Prompt) -> list[tuple[int, int]]:
        """The tokens that `model` must begin with, and their noise indices."""
        factual, offsets = self.factual, self.factual.offsets
        if not model.reads(factual):
            return [(token, min(at, self.start)) for at, token in enumerate(model.spell(self.forced_text, prompt))]
        steps = [(step.token_id, step.index) for step in factual.steps[: self.end]]
        if self.text != factual.text[offsets[self.first] : offsets[self.last]]:
            tokens = model.table.spell(self.text.encode()) if self.first else model.spell(self.text, prompt)
            steps[self.first : self.last] = [(token, self._index(self.first)) for token in tokens]
        return steps

    def _index(self, step: int) -> int:
        factual = self.factual
        return factual.steps[step].index if step < factual.forced else factual.start + step - factual.forced


def _pair(replace: object) -> tuple[str, str]:
    if not isinstance(replace, tuple | list) or len(replace) != 2:
        raise InputError('--replace takes the old text and the new, as in ("Lyra", "Maeve").')
    return check_text(replace[0], "--replace's OLD"), check_text(replace[1], "--replace's NEW")


def _find(wanted: str, text: str, start: int, flag: str) -> int:
    if not wanted:
        raise InputError(f"The text to find for {flag} is empty. Give some words of the generated text.")
    if (at := text.find(wanted, start)) >= 0:
        return at
    near = difflib.get_close_matches(wanted, re.findall(r"\w+", text[start:]), n=1)
    hint = f"Did you mean {near[0]!r}?" if near else f"Copy it from there: {text[start : start + 200]!r}"
    raise InputError(f"{flag}: {wanted!r} is not in the generated text{' after the edit' * bool(start)}. {hint}")


def _confirm(old: str, text: str, at: int) -> int:
    if not (isinstance(at, int) and 0 <= at <= len(text) and text.startswith(old, at)):
        raise InputError(f"{old!r} does not stand at character {at} of the generated text. Check `replace_at`.")
    return at


def _boundary_before(trace: Trace, character: int) -> int:
    """The last place between steps, and between characters, that is not past `character`."""
    step = bisect.bisect_right(trace.offsets, character) - 1
    while step and (trace.steps[step - 1].partial or not trace.steps[step - 1].text):
        step -= 1
    return step


def _boundary_after(trace: Trace, character: int) -> int:
    step = bisect.bisect_left(trace.offsets, character)
    while 0 < step < len(trace.steps) and trace.steps[step - 1].partial:
        step += 1
    return step
