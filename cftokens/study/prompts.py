"""The prompts of a study: which part of a record is the prompt, which the id and which the answer."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import orjson

from cftokens.core.errors import InputError
from cftokens.core.files import PathLike
from cftokens.core.options import Options, option
from cftokens.study.prompt_files import Record, is_conversation, read_records, source_name
from cftokens.study.tables import column_key

Messages = list[dict[str, str]]

PROMPT_COLUMNS = ("prompt", "messages", "question", "text")
PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
# Longer numbers stay text: spreadsheets and JavaScript would round them.
INTEGER_ID = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0)?")


@dataclass(frozen=True)
class Item:
    id: str | int
    prompt: str | Messages
    answer: Any = None
    fields: dict[str, Any] = field(default_factory=dict)

    @property
    def prompt_text(self) -> str:
        """The prompt as a report shows it."""
        if isinstance(self.prompt, str):
            return self.prompt
        return "\n".join(f"{turn['role']}: {turn['content']}" for turn in self.prompt)


@dataclass(frozen=True)
class FileOptions(Options):
    prompt_column: str | None = option(None, str, "The column that holds the prompt.")
    template: str | None = option(None, str, 'Build the prompt from columns, as in "Q: {question}".', varies=True)
    id_column: str | None = option(None, str, "The column that holds the id.")
    answer_column: str | None = option(None, str, "The column that holds the answer.")

    def __post_init__(self) -> None:
        if self.template is not None and self.prompt_column is not None:
            raise InputError("--prompt-column and --template both say what the prompt is. Give one of them.")
        if self.template is not None and not self.placeholders:
            raise InputError('--template names no column. Put one in braces, as in "Q: {question}".')

    @property
    def placeholders(self) -> list[str]:
        return [name for name in PLACEHOLDER.findall(self.template or "") if name]

    @property
    def expected(self) -> set[str]:
        names = [*PROMPT_COLUMNS, "id", "answer", self.prompt_column, self.answer_column, self.id_column]
        names += self.placeholders
        return {column_key(name) for name in names if name}


def read_prompts(source: PathLike | Iterable[Any], **options: str | None) -> list[Item]:
    """Read a file, "-" for standard input, or an iterable of strings, dicts, message lists or Items."""
    columns = FileOptions.of(options)
    if isinstance(source, str | os.PathLike):
        name, records = source_name(os.fspath(source)), read_records(os.fspath(source), columns.expected)
    else:
        name = "the prompt list"
        records = (Record(name, f"item {index}", value) for index, value in enumerate(_listed(source)))

    items: list[Item] = []
    first_use: dict[str | int, str] = {}
    for record in records:
        item = _item(record, columns, default_id=len(items))
        if item.id in first_use:
            raise record.error(
                f"the id {item.id!r} is already used at {first_use[item.id]}. "
                "Give every prompt its own id, or choose another --id-column."
            )
        first_use[item.id] = record.position
        items.append(item)
    if not items:
        raise InputError(f"There are no prompts in {name}. Add at least one.")
    return items


def as_text(value: Any) -> str:
    """A cell's text, the same whether the file held 18, 18.0 or "18"."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)


def _listed(source: Any) -> Iterable[Any]:
    if hasattr(source, "columns") and hasattr(source, "iloc"):  # a DataFrame iterates over its column names
        return source.to_dict("records")
    if isinstance(source, Mapping | bytes | set) or not hasattr(source, "__iter__"):
        raise InputError(f"Prompts cannot be read from a {type(source).__name__}. Give a path or a list.")
    return source


def _item(record: Record, columns: FileOptions, default_id: int) -> Item:
    value = record.value
    if isinstance(value, Item):
        identity = _checked_id(record, value.id, default_id)
        return replace(value, id=identity, prompt=_checked_prompt(record, value.prompt))
    row = replace(record, value=dict(value) if isinstance(value, Mapping) else {"prompt": value})
    prompt = _filled(row, columns.template) if columns.template else _prompt_cell(row, columns.prompt_column)
    identity = _cell(row, columns.id_column or "id", "--id-column" if columns.id_column else None)
    answer = _cell(row, columns.answer_column or "answer", "--answer-column" if columns.answer_column else None)
    return Item(_checked_id(row, identity, default_id), _checked_prompt(row, prompt), answer, row.value)


def _cell(row: Record, name: str, required_by: str | None = None) -> Any:
    """A column's value, or None if it is blank. A column that an option names has to exist."""
    keys = [name] if name in row.value else [key for key in row.value if column_key(key) == column_key(name)]
    if len(keys) > 1:
        raise row.error(f"the columns {_quoted(keys)} could each be {name!r}. Rename all but one.")
    if not keys and required_by:
        raise row.error(f"no column {name!r} among {_quoted(row.value)}. Check {required_by}.")
    value = row.value[keys[0]] if keys else None
    return None if _is_blank(value) else value


def _prompt_cell(row: Record, column: str | None) -> Any:
    if column is None:
        column = _usual_prompt_column(row)
    value = _cell(row, column, "--prompt-column")
    if column_key(column) == "messages" and isinstance(value, str):  # a table holds them as JSON text
        try:
            return orjson.loads(value)
        except orjson.JSONDecodeError:
            raise row.error("the messages are not valid JSON. Write them as a JSON array.") from None
    return value


def _usual_prompt_column(row: Record) -> str:
    present = [key for key in row.value if column_key(key) in PROMPT_COLUMNS]
    if not present:
        raise row.error(
            f"no prompt column among {_quoted(row.value)}. Name it with --prompt-column, or use --template."
        )
    filled = [key for key in present if not _is_blank(row.value[key])]
    if len(filled) > 1:
        raise row.error(f"{_quoted(filled)} could each be the prompt. Choose one with --prompt-column.")
    return (filled or present)[0]


def _filled(row: Record, template: str) -> str:
    def substitute(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0][0]
        return as_text(_cell(row, match[1], "--template, and write {{ and }} for plain braces"))

    return PLACEHOLDER.sub(substitute, template)


def _checked_id(record: Record, value: Any, default: int) -> str | int:
    if _is_blank(value):
        return default
    if isinstance(value, bool) or not isinstance(value, str | Integral | float):
        raise record.error("the id is neither text nor a number. Mend it, or choose another --id-column.")
    text = _checked_text(record, as_text(value).strip())
    integer = INTEGER_ID.fullmatch(text)
    return int(integer[1]) if integer else text


def _checked_prompt(record: Record, value: Any) -> str | Messages:
    if _is_blank(value):
        raise record.error("the prompt is empty. Fill it in, or remove the record.")
    if isinstance(value, str):
        return _checked_text(record, value)
    if not is_conversation(value) or not all(isinstance(turn["role"], str) for turn in value):
        raise record.error(
            'the prompt is neither text nor messages. Write "..." or [{"role": "user", "content": "..."}].'
        )
    return [{"role": turn["role"], "content": _content(record, turn["content"])} for turn in value]


def _content(record: Record, content: Any) -> str:
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise record.error("a message holds something other than text. Remove images, audio and tool calls.")
    return _checked_text(record, "".join(texts))


def _checked_text(record: Record, text: str) -> str:
    if half := re.search(r"[\ud800-\udfff]", text):
        raise record.error(f"{half[0]!a} is only half of a character. Complete or remove it.")
    return text


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _quoted(names: Iterable[Any]) -> str:
    shown = [repr(str(name)[:40]) for name in names]
    return ", ".join(shown[:12]) + (", ..." if len(shown) > 12 else "") or "no columns"
