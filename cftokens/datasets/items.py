"""One prompt of a study."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cftokens.base.option import check_text
from cftokens.datasets import layouts
from cftokens.datasets.answer_letters import answer_letters
from cftokens.datasets.choices import find_choices
from cftokens.datasets.conversations import Messages
from cftokens.datasets.reading import Reading
from cftokens.datasets.records import Record, as_text, column_key
from cftokens.text import replies

_PREFILL_PART = re.compile(r"\\[A-Za-z]+\{[^{}]*\}|\{\{|\}\}|\{([^\W\d][\w -]*)\}")


@dataclass(frozen=True)
class Item:
    id: str | int
    prompt: str | Messages
    answer: Any = None
    fields: dict[str, Any] = field(default_factory=dict)
    #: The user's further turns.
    later: tuple[str, ...] = ()
    #: The options of the chat that its record gives: `system` and `tools`.
    chat: dict[str, Any] = field(default_factory=dict)
    #: Worked examples, which go before the prompt.
    shots: Messages = field(default_factory=list)
    #: The letter of the option that the answer means. Several right options are written "A, C".
    letter: str | None = None
    #: Why the file does not tell which answer is right, with the remedy.
    doubt: str | None = None
    #: While an output is scored: its reply, if that is known better than its text tells.
    reply: str | None = None
    #: While two outputs are judged: for each of them, what a user would have seen of every turn.
    seen: tuple[tuple[str, ...], ...] = ()

    @property
    def prompt_text(self) -> str:
        """The prompt as a report shows it."""
        if isinstance(self.prompt, str):
            return "\n\n".join((self.prompt, *self.later))
        lines = [f"{turn['role']}: {turn['content'] or ''}" for turn in self.prompt]
        return "\n".join([*lines, *(f"user: {turn}" for turn in self.later)])

    @property
    def messages(self) -> Messages:
        own = [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt
        if own[0]["role"] == "system":
            return [own[0], *self.shots, *own[1:]]
        return self.shots + own

    def reply_in(self, text: str) -> str:
        return replies.parse(text).reply if self.reply is None else self.reply

    @property
    def answer_text(self) -> str:
        answers = self.answer if isinstance(self.answer, list | tuple) else [self.answer]
        return self.letter or as_text(answers[0] if answers else None)


def item_of_record(record: Mapping[str, Any], text: str) -> Item:
    """From what a scorer is handed. The record's reply counts only if it is that of this text."""
    columns = record.get("columns")
    row = Record("the record", "", dict(columns if isinstance(columns, Mapping) else record))
    answer = record.get("answer")
    reading = Reading()
    choices = find_choices(layouts.flattened(row, reading), None, reading, answer)
    letter = record.get("answer_letter")
    if choices and not letter:
        (letter,) = answer_letters([(choices, answer)], reading)

    reply = record.get("reply")
    is_a_column = columns is not None and "reply" in row.value
    if is_a_column or not isinstance(reply, str) or not text.endswith((reply, replies.MARKERS.sub("", reply))):
        reply = None
    return Item(record.get("id", 0), "", answer, letter=letter, reply=reply)


def prefill_columns(prefill: str) -> set[str]:
    """The keys of the columns that a prefill names."""
    return {column_key(name) for name in _PREFILL_PART.findall(prefill) if name}


def filled_prefill(prefill: str, item: Item) -> str:
    """A prefill often begins some JSON or LaTeX. So braces that hold no name are text, as are a command's."""
    row = Record("--prefill", f"prompt {item.id!r}", item.fields)

    def substitute(match: re.Match[str]) -> str:
        if match[1]:
            return as_text(row.cell(match[1], "--prefill, and write {{ and }} for plain braces"))
        return match[0] if match[0][0] == "\\" else match[0][0]

    text = check_text(prefill, "--prefill")
    if "{{" in text or prefill_columns(text):
        return _PREFILL_PART.sub(substitute, text)
    return text
