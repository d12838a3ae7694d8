"""One prompt of a study: which part of a record is the prompt, which the id and which the answer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import orjson

from cftokens.core import replies
from cftokens.core.errors import InputError
from cftokens.core.options import Options, check_text, option
from cftokens.core.prompt import messages_of, tools_of
from cftokens.datasets import layouts
from cftokens.datasets.layouts import Choices, Notes
from cftokens.datasets.records import Record, as_text, column_key, is_blank

Messages = list[dict[str, Any]]

PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_PREFILL_PART = re.compile(r"\\[A-Za-z]+\{[^{}]*\}|\{\{|\}\}|\{([^\W\d][\w -]*)\}")
# Longer numbers stay text: spreadsheets and JavaScript would round them.
INTEGER_ID = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0)?")
_COUNT, _SHOTS = (lambda x: x >= 1, "a whole number, 1 or more"), (lambda x: 0 <= x <= 1000, "from 0 to 1000")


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
    #: The letter of the option that the answer means.
    letter: str | None = None
    #: While an output is scored: its reply, if that is known better than its text tells.
    reply: str | None = None

    @property
    def prompt_text(self) -> str:
        """The prompt as a report shows it."""
        if isinstance(self.prompt, str):
            return "\n\n".join((self.prompt, *self.later))
        return "\n".join(f"{turn['role']}: {turn['content'] or ''}" for turn in self.prompt)

    @property
    def messages(self) -> Messages:
        own = [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt
        opening = int(own[0]["role"] == "system")
        return own[:opening] + self.shots + own[opening:]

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
    choices_column: str | None = option(None, str, "The column that holds a list of options.")
    columns: str | list[str] | None = option(None, str, "A,B,C: the columns of a table that has no header.")
    shots: int | None = option(None, int, "Put N worked examples before each prompt.", range=_SHOTS, varies=True)
    shots_from: Any = option(None, Path, "Take them from this file, and not from the prompts' own.")

    def __post_init__(self) -> None:
        super().__post_init__()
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
    columns, reply = record.get("columns"), record.get("reply")
    row = Record("the record", "", dict(columns if isinstance(columns, Mapping) else record))
    choices, answer = Choices.of(layouts.flattened(row, {}), None), record.get("answer")
    is_own = (
        isinstance(reply, str)
        and text.endswith((reply, replies.MARKERS.sub("", reply)))
        and (columns is None or "reply" not in row.value)
    )
    letter = choices.letter(answer, {}) if choices else None
    return Item(record.get("id", 0), "", answer, letter=letter, reply=reply if is_own else None)


def filled_prefill(prefill: str, item: Item) -> str:
    """A prefill often begins some JSON or LaTeX. So braces that hold no name are text, as are a command's."""
    row = Record("--prefill", f"prompt {item.id!r}", item.fields)

    def substitute(match: re.Match[str]) -> str:
        if match[1]:
            return as_text(row.cell(match[1], "--prefill, and write {{ and }} for plain braces"))
        return match[0] if match[0][0] == "\\" else match[0][0]

    text = check_text(prefill, "--prefill")
    return _PREFILL_PART.sub(substitute, text) if "{{" in text or any(_PREFILL_PART.findall(text)) else text


def item_of(record: Record, given: FileOptions, default_id: int, notes: Notes | None) -> Item:
    value = record.value
    if isinstance(value, Item):
        identity = _checked_id(record, value.id, default_id)
        return replace(value, id=identity, prompt=_checked_prompt(record, value.prompt))
    fields = dict(value) if isinstance(value, Mapping) else {"prompt": value}
    row = replace(record, value=fields)
    if notes is not None:
        return _inferred(layouts.flattened(row, notes), fields, given, default_id, notes)
    prompt = _checked_prompt(row, _prompt(row, given, None)[0])
    if not isinstance(prompt, str):
        prompt = [{"role": turn["role"], "content": turn["content"]} for turn in prompt]
    return Item(_checked_id(row, _named(row, given, "id"), default_id), prompt, _named(row, given, "answer"), fields)


def _inferred(row: Record, fields: dict[str, Any], given: FileOptions, default_id: int, notes: Notes) -> Item:
    prompt, *later = (_checked_prompt(row, turn) for turn in _prompt(row, given, notes))
    is_reshaped = bool(later) or "body" in fields  # other files keep the ids that release 1 gave them
    answer, identity = _named(row, given, "answer"), _named(row, given, "id")
    if not (given.answer_column or row.columns("answer")) and (column := row.first_filled(*layouts.OTHER_ANSWERS)):
        answer, notes[f"the answer is {row.columns(column)[0]!r}"] = row.cell(column), None

    choices = Choices.of(row, given.choices_column)
    if choices and isinstance(prompt, str) and not choices.are_in(prompt):
        if given.choices_column or not (given.template or given.prompt_column):
            prompt, notes[f"the options in {choices.column!r} are added, lettered"] = choices.added_to(prompt), None
        elif column_key(choices.column.partition(",")[0]) not in given.placeholders:
            notes[f"the options in {choices.column!r} are left out (--choices-column adds them)"] = None
    if identity is None and is_reshaped and (column := row.first_filled(*layouts.OTHER_IDS)):
        identity = row.cell(column)

    chat: dict[str, Any] = {}
    has_system = not isinstance(prompt, str) and prompt[0]["role"] == "system"
    system = row.first_filled("system", "system_prompt")
    if system and not has_system and system not in given.placeholders:
        chat["system"], notes[f"the system prompt is {system!r}, unless --system is given"] = (
            as_text(row.cell(system)),
            None,
        )
    if row.first_filled("tools") and _are_tools(tools := _parsed(row.cell("tools"))):
        chat["tools"], notes["the tools are passed to the chat template"] = tools_of(tools), None
    letter = choices.letter(answer, notes) if choices else None
    return Item(
        _checked_id(row, identity, default_id), prompt, answer, fields, tuple(map(str, later)), chat, [], letter
    )


def _named(row: Record, given: FileOptions, part: str) -> Any:
    column = getattr(given, f"{part}_column")
    return row.cell(column or part, f"--{part}-column" if column else None)


def _prompt(row: Record, given: FileOptions, notes: Notes | None) -> list[Any]:
    """The user's turns."""
    if given.template:
        turns = row.cell("turns") if notes is not None and "turns" in given.placeholders else None
        if notes is None or not layouts.is_turns(turns):
            return [_filled(row, given, notes is None)]
        notes["each of the 'turns' is a message of its own"] = None
        return [_filled(replace(row, value=row.value | {"turns": turn}), given, False) for turn in turns or ()]
    column = given.prompt_column or layouts.prompt_column(row, notes)
    value, key = row.cell(column, "--prompt-column"), column_key(column)
    if key == "messages" and isinstance(value, str) and isinstance(value := _parsed(value), str):
        raise row.error("the messages are not valid JSON. Write them as a JSON array.")
    if notes is None:
        return [value]
    if key == "instruction" and not given.prompt_column and isinstance(value, str) and row.cell("input") is not None:
        value, notes["its 'input' follows it"] = f"{value}\n\n{as_text(row.cell('input'))}", None
    turns = _parsed(value) if key == "turns" else value
    if (key == "turns" or given.prompt_column) and layouts.is_turns(turns):
        notes[f"each of the {column!r} is a message of its own"] = None
        return list(turns or ())
    return [value]


def _parsed(value: Any) -> Any:
    """A table holds lists as JSON text."""
    try:
        return orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError:
        return value


def _are_tools(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(tool, dict) for tool in value)


def _filled(row: Record, given: FileOptions, as_release_1: bool) -> str:
    def substitute(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0][0]
        is_choices = given.choices_column and column_key(match[1]) == column_key(given.choices_column)
        if is_choices and not as_release_1 and (choices := Choices.of(row, given.choices_column)):
            return choices.lettered
        return as_text(row.cell(match[1], "--template, and write {{ and }} for plain braces"))

    return PLACEHOLDER.sub(substitute, given.template or "")


def _checked_id(record: Record, value: Any, default: int) -> str | int:
    if is_blank(value):
        return default
    if isinstance(value, bool) or not isinstance(value, str | Integral | float):
        raise record.error("the id is neither text nor a number. Mend it, or choose another --id-column.")
    text = _checked_text(record, as_text(value).strip())
    integer = INTEGER_ID.fullmatch(text)
    return int(integer[1]) if integer else text


def _checked_prompt(record: Record, value: Any) -> str | Messages:
    if is_blank(value) or (isinstance(value, list) and not value):
        raise record.error("the prompt is empty. Fill it in, or remove the record.")
    if isinstance(value, str):
        return _checked_text(record, value)
    if not layouts.is_conversation(value):
        raise record.error(
            'the prompt is neither text nor messages. Write "..." or [{"role": "user", "content": "..."}].'
            + " If these are a user's turns, name the column with --prompt-column." * layouts.is_turns(value)
        )
    try:
        return [message.for_template() for message in messages_of(value)]
    except InputError as error:
        raise record.error(str(error)) from None


def _checked_text(record: Record, text: str) -> str:
    if half := re.search(r"[\ud800-\udfff]", text):
        raise record.error(f"{half[0]!a} is only half of a character. Complete or remove it.")
    return text
