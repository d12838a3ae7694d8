"""The prompts of a study, from a file or from Python."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from cftokens.base.errors import InputError
from cftokens.base.files import PathLike
from cftokens.datasets import layouts
from cftokens.datasets.answer_letters import answer_letters
from cftokens.datasets.choices import Choices
from cftokens.datasets.conversations import Messages
from cftokens.datasets.items import Item
from cftokens.datasets.prompt_files import PromptFile
from cftokens.datasets.reading import Reading
from cftokens.datasets.record_reader import RecordReader
from cftokens.datasets.records import Record, column_key
from cftokens.datasets.unused import UnusedColumn, UnusedColumns
from cftokens.options.prompt_file import FileOptions

#: A path, "-" for standard input, a DataFrame, or an iterable of strings, dicts, message lists or Items.
Source = PathLike | Iterable[Any] | PromptFile


_LIST = "the prompt list"


class Prompts(list[Item]):
    #: What was inferred about their layout.
    notes: tuple[str, ...] = ()
    unused: tuple[UnusedColumn, ...] = ()


class _ArrowRows(list[Any]):
    """The rows of a table in memory that is built on Arrow, and so pads its objects as Parquet does."""


def opened(source: Source) -> PromptFile | list[Any]:
    """The source in a form that can be read again."""
    if isinstance(source, PromptFile | _ArrowRows):
        return source
    if isinstance(source, str | os.PathLike):
        return PromptFile.read(os.fspath(source))
    given: Any = source
    if hasattr(given, "columns") and hasattr(given, "iloc"):  # a DataFrame iterates over its column names
        return given.to_dict("records")
    for method in ("to_dicts", "to_pylist"):  # as do those of Polars and Arrow
        if hasattr(type(given), method):
            return _ArrowRows(getattr(given, method)())
    if isinstance(given, Mapping | bytes | set) or not hasattr(given, "__iter__"):
        advice = "Choose one of its splits" if hasattr(given, "num_rows") else "Give a path or a list"
        raise InputError(f"Prompts cannot be read from a {type(given).__name__}. {advice}.")
    is_hugging_face_dataset = hasattr(given, "features")
    return _ArrowRows(given) if is_hugging_face_dataset else list(given)


def read_prompts(source: Source, given: FileOptions) -> Prompts:
    """All of them, whatever the limit."""
    reading = Reading()
    items = _items(opened(source), given, reading)
    if given.shots:
        plain = replace(given, shots=None, shots_from=None)
        examples = items if given.shots_from is None else read_prompts(given.shots_from, plain)
        if examples[0].doubt:
            raise InputError(f"--shots needs the right answers. {examples[0].doubt}")
        usable = [one for one in examples if one.answer_text and not one.later]
        items[:] = [replace(item, shots=_shots(item, usable, given.shots)) for item in items]
        origin = given.shots_from if isinstance(given.shots_from, str | os.PathLike) else "--shots-from"
        reading.note(
            f"each follows the first {given.shots} other examples of {'the file' if examples is items else origin}"
        )
    items.notes = tuple(reading.notes)
    return items


def _items(source: PromptFile | list[Any], given: FileOptions, reading: Reading) -> Prompts:
    name = source.name if isinstance(source, PromptFile) else _LIST
    items = Prompts()
    unused = UnusedColumns()
    first_use: dict[str | int, str] = {}
    questions: dict[int, tuple[Choices, bool]] = {}
    for record in records_of(source, given):
        reader = RecordReader(record, given, reading)
        item = reader.item(len(items), unused)
        if item.id in first_use:
            raise record.error(
                f"the id {item.id!r} is already used at {first_use[item.id]}. "
                "Give every prompt its own id, or choose another --id-column."
            )
        first_use[item.id] = record.position
        if reader.choices:
            questions[len(items)] = reader.choices, reader.adds_choices
        items.append(item)
    if not items:
        raise InputError(f"There are no prompts in {name}. Add at least one.")
    _letter_questions(items, questions, reading)
    if reading.doubts:
        items[:] = [replace(item, doubt=reading.doubts[0]) for item in items]
    items.unused = unused.columns
    return items


def records_of(
    source: PromptFile | list[Any], given: FileOptions, more_columns: Iterable[str] = ()
) -> Iterator[Record]:
    """A table's header is known by the usual columns, those that the options name, and `more_columns`."""
    if isinstance(source, PromptFile):
        named = [given.prompt_column, given.answer_column, given.id_column, *given.placeholders, *more_columns]
        expected = {column_key(name) for name in (*layouts.PROMPT_COLUMNS, "id", "answer", *named) if name}
        return source.records(expected, given.header)
    is_padded = isinstance(source, _ArrowRows)
    return (Record(_LIST, f"item {index}", value, is_padded) for index, value in enumerate(source))


def _letter_questions(items: Prompts, questions: dict[int, tuple[Choices, bool]], reading: Reading) -> None:
    """`questions` gives, by an item's number, its options and whether they are to be listed under its prompt."""
    letters = answer_letters([(choices, items[at].answer) for at, (choices, _) in questions.items()], reading)
    # Every question gets the same instruction, which would otherwise give away how many options are right.
    several_are_right = any("," in letter for letter in letters if letter)
    if several_are_right:
        reading.note('an answer that lists several options is written "A, C"')
    for (at, (choices, adds_choices)), letter in zip(questions.items(), letters, strict=True):
        prompt = items[at].prompt
        if adds_choices:
            prompt = choices.added_to(str(prompt), several_are_right)
        items[at] = replace(items[at], prompt=prompt, letter=letter)


def _shots(item: Item, examples: list[Item], count: int) -> Messages:
    chosen = list(islice((one for one in examples if one.prompt != item.prompt), count))
    if len(chosen) < count:
        raise InputError(
            f"--shots {count} needs as many other prompts with an answer, and there are {len(chosen)}."
            " Lower it, or give --shots-from FILE."
        )
    turns = ([*one.messages, {"role": "assistant", "content": one.answer_text}] for one in chosen)
    return [message for example in turns for message in example if message["role"] != "system"]
