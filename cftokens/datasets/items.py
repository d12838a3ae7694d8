"""One prompt of a study, and the options that say how a file of them is to be read."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cftokens.base.errors import InputError
from cftokens.base.option import Options, check_text, option
from cftokens.datasets import layouts
from cftokens.datasets.answer_letters import answer_letters
from cftokens.datasets.choices import find_choices
from cftokens.datasets.conversations import Messages
from cftokens.datasets.reading import Reading
from cftokens.datasets.records import Record, as_text, column_key
from cftokens.text import replies

PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_PREFILL_PART = re.compile(r"\\[A-Za-z]+\{[^{}]*\}|\{\{|\}\}|\{([^\W\d][\w -]*)\}")
_COUNT = (lambda x: x >= 1, "a whole number, 1 or more")
_SHOTS = (lambda x: 0 <= x <= 1000, "from 0 to 1000")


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


@dataclass(frozen=True)
class FileOptions(Options):
    limit: int | None = option(None, int, "Take only the first N prompts.", range=_COUNT)
    prompt_column: str | None = option(None, str, "The column that holds the prompt.")
    template: str | None = option(None, str, 'Build the prompt from columns, as in "Q: {question}".', varies=True)
    id_column: str | None = option(None, str, "The column that holds the id.")
    answer_column: str | None = option(None, str, "The column that holds the answer.")
    choices_column: str | None = option(None, str, "The column that lists the options, or A,B,C: one for each.")
    columns: str | list[str] | None = option(None, str, "A,B,C: the columns of a table that has no header.")
    shots: int | None = option(None, int, "Put N worked examples before each prompt.", range=_SHOTS, varies=True)
    shots_from: Any = option(None, Path, "Take the worked examples from this file.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.columns, Iterable | None):
            raise InputError(f"--columns takes names, such as question,answer, and not {self.columns!r}.")
        if self.template is not None:
            check_text(self.template, "--template")
        if self.template is not None and self.prompt_column is not None:
            raise InputError("--prompt-column and --template both say what the prompt is. Give one of them.")
        if self.template is not None and not self.placeholders:
            raise InputError('--template names no column. Put one in braces, as in "Q: {question}".')

    @property
    def placeholders(self) -> list[str]:
        return [column_key(name) for name in PLACEHOLDER.findall(self.template or "") if name]

    @property
    def expected(self) -> set[str]:
        names = [*layouts.PROMPT_COLUMNS, "id", "answer", self.prompt_column, self.answer_column, self.id_column]
        return {column_key(name) for name in (*names, *self.placeholders) if name}

    @property
    def header(self) -> list[str] | None:
        names = self.columns.split(",") if isinstance(self.columns, str) else self.columns
        return names and [str(name).strip() for name in names]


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
