"""The columns that a reading leaves unused, and those among them that the model may have been meant to see."""

import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from cftokens.base.errors import InputError
from cftokens.datasets.choices import option_columns
from cftokens.datasets.conversations import are_tools
from cftokens.datasets.records import Record, column_key, literal, parsed, quoted

PASSAGE = "passage"
OPTIONS = "options"
TOOLS = "tools"
MEDIA = "media"
#: A worked solution, tests or the like. A scorer may need it, and the model must not see it.
REFERENCE = "reference"

_LOOKS = {
    PASSAGE: "a passage or other long text",
    OPTIONS: "options",
    TOOLS: "definitions of tools",
    MEDIA: "images or sound",
}
_LONG_TEXT = 100  # characters


def _any_word(words: str) -> re.Pattern[str]:
    """It finds one of them in a column's name, as `passage` in flores_passage and in passage1."""
    return re.compile(rf"(?<![a-z])(?:{words})s?(?![a-z])(?![ _-]?(?:id|idx|index|len|length|type|url|count)s?$)")


_PASSAGE_NAME = _any_word(
    "context|ctx|passage|article|paragraph|story|document|premise|hypothesis|background|evidence|support|input"
    "|sentence|table|dialogue|scenario|hint|starter"
)
_OPTIONS_NAME = _any_word("choice|option|ending|candidate|alternative|distractor|(?:incorrect|wrong)[ _]answer|mc\\d")
_REFERENCE_OPTION = _any_word("correct|right|gold|best")
_MEDIA_NAME = _any_word("image|audio|video")
_REFERENCE_NAME = _any_word(
    "solution|answer|explanation|exp|rationale|reasoning|cot|reference|response|completion|output|target|test"
    "|chosen|rejected|truth"
)
_CODE_NAME = _any_word("code|program|snippet")
_TESTS_NAME = _any_word("test")
_SOURCE_NAME = _any_word(
    "source|url|link|citation|license|author|note|comment|meta|metadata|canary|kwarg|feedback|justification"
    "|analysis|proof|step|rubric|original|tag|category|topic|fact"
)


class Usual(NamedTuple):
    """How a record's prompt is made, from which the remedies start."""

    #: The column that holds it, and a template that would give it, if any can.
    column: str
    template: str | None
    #: The columns whose options are added to it.
    options: list[str]


@dataclass(frozen=True)
class UnusedColumn:
    name: str
    #: What it looks like, if like anything that could matter.
    kind: str | None = None
    #: The options that would use it.
    remedy: str = ""
    #: The options that go on without it.
    without: str = ""


class UnusedColumns:
    """Collects them, record by record."""

    def __init__(self) -> None:
        self._found: dict[str, UnusedColumn] = {}

    @property
    def columns(self) -> tuple[UnusedColumn, ...]:
        return tuple(self._found.values())

    def add(self, row: Record, used: Collection[str], prompt: str, usual: Usual) -> None:
        with_options = f" --choices-column {shlex.quote(','.join(usual.options))}" if usual.options else ""
        series = {key: keys for keys in option_columns(row) for key in keys}
        has_tests = any(_TESTS_NAME.search(column_key(key)) for key in row.value)
        for key in row.value:
            name = str(key)
            known = self._found.get(name)
            if column_key(key) in used or (known and known.kind):
                continue
            value = row.cell(key)
            if value is None:
                continue
            if isinstance(value, str) and key not in series and value.strip() in prompt:
                kind = None  # the model sees it anyway
            elif _CODE_NAME.search(column_key(key)) and has_tests and not _PASSAGE_NAME.search(column_key(key)):
                kind = None  # beside tests, code is the solution
            else:
                kind = OPTIONS if key in series and len(series[key]) > 2 else _kind(column_key(key), value)
            remedy = ""
            if kind == OPTIONS and (key in series or _is_list_of_texts(value)):
                remedy = f"--choices-column {shlex.quote(','.join(series.get(key, [name])))}"
            elif kind == PASSAGE and usual.template:
                remedy = f"--template {shlex.quote(f'{{{name}}} {usual.template}')}{with_options}"
            without = f"--prompt-column {shlex.quote(usual.column)}"
            if usual.template and usual.template != f"{{{usual.column}}}":
                without = f"--template {shlex.quote(usual.template)}"
            self._found[name] = UnusedColumn(name, kind, remedy, without + with_options)


def refuse_doubtful(columns: Collection[UnusedColumn]) -> None:
    """Refuse a file in which a column may or may not belong to the prompt."""
    for kind, look in _LOOKS.items():
        found = [column for column in columns if column.kind == kind]
        if not found:
            continue
        # A column that is named as a passage is likelier to be one than any other long text.
        first = min(found, key=lambda column: not _PASSAGE_NAME.search(column_key(column.name)))
        sending = "If the model should see it, make it part of the prompt."
        if first.remedy:
            sending = f"To send it, add {first.remedy} to the command."
        elif kind == MEDIA:
            sending = "Prompts are text alone."
        elif kind == TOOLS:
            sending = "To send them, rename the column to 'tools'."
        names = quoted(column.name for column in found)
        raise InputError(f"{names} may hold {look}. {sending} To go on without, add {first.without} instead.")


def _kind(name: str, value: Any) -> str | None:
    listed = parsed(value) if name in ("function", "functions") else []
    if are_tools(listed) and all("name" in tool for tool in listed):
        return TOOLS
    if _MEDIA_NAME.search(name) and not isinstance(value, int | float):
        return MEDIA
    is_text = isinstance(value, str | list | tuple | dict) and bool(value)
    if _OPTIONS_NAME.search(name) and is_text and not _REFERENCE_OPTION.search(name):
        return OPTIONS
    if _REFERENCE_NAME.search(name):
        return REFERENCE if _is_long(value) else None
    is_tag = isinstance(value, str) and value.isascii() and " " not in value.strip()
    if (_PASSAGE_NAME.search(name) or _CODE_NAME.search(name)) and is_text and not is_tag:
        return PASSAGE
    return PASSAGE if isinstance(value, str) and _is_long(value) and not _SOURCE_NAME.search(name) else None


def _is_long(value: Any) -> bool:
    """An address or a hash is long too, but has no spaces. Nor has Chinese, in which fewer characters say as much."""
    if not isinstance(value, str | list | tuple | dict):
        return False
    text = str(value)
    return len(text.encode(errors="replace")) >= _LONG_TEXT and (" " in text or not text.isascii())


def _is_list_of_texts(value: Any) -> bool:
    value = literal(value)
    if isinstance(value, dict):
        value = value.get("text", list(value.values()))
    return isinstance(value, list | tuple) and 2 <= len(value) <= 26 and all(isinstance(one, str) for one in value)
