"""An edit to a generated text: the tokens that it forces, and the noise that follows them."""

import bisect
import dataclasses
import difflib
import re
from dataclasses import dataclass

from cftokens.backends.limits import check_server_settings
from cftokens.backends.protocol import Model
from cftokens.base.errors import InputError
from cftokens.options.edits import EditOptions
from cftokens.records.trace import Trace
from cftokens.text.prompt import Prompt
from cftokens.text.table import TextStream, TokenTable


class NoMatch(InputError):
    """The edit is sound, but this text has no place for it."""


@dataclass(frozen=True)
class Edit:
    """Keep the factual's steps before `first`, write `text` for those up to `last`, hold those up to `end`."""

    factual: Trace
    first: int
    last: int
    end: int
    text: str
    #: The words that go, and those that come.
    words: tuple[str, str] | None = None
    #: Where the edit gives tokens, in the factual's vocabulary.
    tokens: tuple[int, ...] = ()

    @classmethod
    def of(cls, factual: Trace, options: EditOptions | None = None) -> "Edit":
        """For an edit of text, or for none. Then an edit that the factual has already stays."""
        options, text, offsets = options or EditOptions(), factual.text, factual.offsets
        if options.replace is None:
            return cls(factual, factual.forced, factual.forced, factual.forced, "")._holding(options, 0)
        check_editable(factual)
        begin, stop, new = _located(options, text)
        first = _boundary_before(factual, begin)
        last = max(_boundary_after(factual, stop), first)
        if begin == len(text):  # text put at the very end takes the place of the stop token
            last = len(factual.steps)
        written = text[offsets[first] : begin] + new + text[stop : offsets[last]]
        return cls(factual, first, last, last, written, (text[begin:stop], new))._holding(options, stop)

    @classmethod
    def of_token(
        cls, factual: Trace, step: int, token: int, table: TokenTable, strips_space: bool, options: EditOptions
    ) -> "Edit":
        """`table` is the factual's. The steps that hold the start of a character are written again."""
        if token not in table.pieces:
            raise InputError(f"--replace-token: {factual.model.label} has no token {token}. Check the id.")
        first = step
        while first and factual.steps[first - 1].partial:
            first -= 1
        tokens = (*factual.token_ids[first:step], token)
        text = TextStream(strips_space and not table.join(factual.token_ids[:first])).feed(table.join(tokens))
        words = table.label(factual.token_ids[step]), table.label(token)
        return cls(factual, first, step + 1, step + 1, text, words, tokens)._holding(options, factual.offsets[step + 1])

    def _holding(self, options: EditOptions, after: int) -> "Edit":
        if (held := options.hold_until) is None:
            return self
        stop = _search(re.compile(re.escape(held)), held, self.factual.text, after, "--hold-until").end()
        return dataclasses.replace(self, end=max(_boundary_after(self.factual, stop), self.last))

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
        if model.info.hides_tokens and self.forced_text:
            check_server_settings(model.info, factual.settings, is_edited=True)
        if not model.reads(factual):
            return [(token, min(at, self.start)) for at, token in enumerate(model.spell(self.forced_text, prompt))]
        if self._follows_hidden_stop(model.table):
            first = _boundary_before(factual, len(factual.text) - 1)
            earlier = dataclasses.replace(self, first=first, text=factual.text[offsets[first] :] + self.text)
            return earlier.forced(model, prompt)
        steps = [(step.token_id, step.index) for step in factual.steps[: self.end]]
        if self.tokens:
            steps[self.first : self.last] = [
                (token, self._index(at)) for at, token in enumerate(self.tokens, self.first)
            ]
        elif self.text != factual.text[offsets[self.first] : offsets[self.last]]:
            tokens = model.table.spell(self.text.encode()) if self.first else model.spell(self.text, prompt)
            steps[self.first : self.last] = [(token, self._index(self.first)) for token in tokens]
        return steps

    def _follows_hidden_stop(self, table: TokenTable) -> bool:
        """Whether text is added after a token that holds the start of the stop string, which the text leaves out."""
        factual = self.factual
        is_at_end = self.first > 0 and factual.offsets[self.first] == len(factual.text)
        if self.tokens or not (self.text and is_at_end and factual.finish_reason == "stop_string"):
            return False
        last_kept = factual.steps[self.first - 1]
        return not last_kept.text.encode().endswith(table.pieces[last_kept.token_id])

    def _index(self, step: int) -> int:
        factual = self.factual
        return factual.steps[step].index if step < factual.forced else factual.start + step - factual.forced


def check_editable(factual: Trace) -> None:
    if factual.model.hides_tokens:
        raise InputError(
            f"This text is a whole reply of {factual.model.label}, so it has no tokens or noise to go on from after an"
            " edit. Change its prompt or its model, or in an episode use --replace-input."
        )


def _located(options: EditOptions, text: str) -> tuple[int, int, str]:
    """Where the old words begin and end, and the new."""
    assert options.replace
    (old, new), at = options.replace, options.replace_at
    if at is not None:
        if not (0 <= at <= len(text) and text.startswith(old, at)):
            raise NoMatch(f"{old!r} does not stand at character {at} of the generated text. Check `replace_at`.")
        return at, at + len(old), new
    found = _search(options.pattern, old, text, 0, "--replace")
    return found.start(), found.end(), found.expand(new) if options.regex else new


def _search(pattern: re.Pattern[str], wanted: str, text: str, start: int, flag: str) -> re.Match[str]:
    if found := pattern.search(text, start):
        return found
    near = difflib.get_close_matches(wanted, re.findall(r"\w+", text[start:]), n=1)
    hint = f"Did you mean {near[0]!r}?" if near else f"Copy it from there: {text[start : start + 200]!r}"
    raise NoMatch(f"{flag}: {wanted!r} is not in the generated text{' after the edit' * bool(start)}. {hint}")


def _boundary_before(trace: Trace, character: int) -> int:
    """The last place between steps, and between characters, that is not past `character`."""
    step = bisect.bisect_right(trace.offsets, character) - 1
    # A marker such as </think> may have no text of its own, and must outlive an edit of the word after it.
    keeps_markers = trace.reply != trace.text and character < len(trace.text)
    while step and (trace.steps[step - 1].partial or not (trace.steps[step - 1].text or keeps_markers)):
        step -= 1
    return step


def _boundary_after(trace: Trace, character: int) -> int:
    step = bisect.bisect_left(trace.offsets, character)
    while 0 < step < len(trace.steps) and trace.steps[step - 1].partial:
        step += 1
    return step
