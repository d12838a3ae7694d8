"""The prompts of a study, from a file or from Python."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from cftokens.core.errors import InputError
from cftokens.core.files import PathLike
from cftokens.datasets import layouts
from cftokens.datasets.items import FileOptions, Item, Messages, item_of
from cftokens.datasets.layouts import Notes
from cftokens.datasets.prompt_files import PromptFile
from cftokens.datasets.records import Record

#: A path, "-" for standard input, a DataFrame, or an iterable of strings, dicts, message lists or Items.
Source = PathLike | Iterable[Any] | PromptFile


class Prompts(list[Item]):
    #: What was inferred about their layout.
    notes: tuple[str, ...] = ()


def opened(source: Source) -> PromptFile | list[Any]:
    """The source in a form that can be read again."""
    if isinstance(source, str | os.PathLike | PromptFile):
        return source if isinstance(source, PromptFile) else PromptFile.read(os.fspath(source))
    given: Any = source
    if hasattr(given, "columns") and hasattr(given, "iloc"):  # a DataFrame iterates over its column names
        return given.to_dict("records")
    for method in ("to_dicts", "to_pylist"):  # as do those of Polars and Arrow
        if hasattr(type(given), method):
            return getattr(given, method)()
    if isinstance(given, Mapping | bytes | set) or not hasattr(given, "__iter__"):
        advice = "Choose one of its splits" if hasattr(given, "num_rows") else "Give a path or a list"
        raise InputError(f"Prompts cannot be read from a {type(given).__name__}. {advice}.")
    return list(given)


def read_prompts(source: Source, as_release_1: bool = False, /, **options: Any) -> Prompts:
    """All of them, whatever the limit. `as_release_1` infers no layout, for a run that was begun that way."""
    given, source, notes = FileOptions.of(options), opened(source), Notes()
    if isinstance(source, PromptFile):
        name, records = source.name, source.records(given.expected, given.header, as_release_1)
    else:
        name = "the prompt list"
        records = (Record(name, f"item {index}", value) for index, value in enumerate(source))

    items = Prompts()
    first_use: dict[str | int, str] = {}
    unsettled: list[tuple[int, Record]] = []
    for record in records:
        item = item_of(record, given, len(items), None if as_release_1 else notes)
        if item.id in first_use:
            raise record.error(
                f"the id {item.id!r} is already used at {first_use[item.id]}. "
                "Give every prompt its own id, or choose another --id-column."
            )
        first_use[item.id] = record.position
        if not (item.letter or as_release_1) and isinstance(item.answer, str) and item.answer.strip().isdecimal():
            unsettled.append((len(items), record))
        items.append(item)
    for at, record in unsettled if layouts.knows_kind_of_answer(notes) else ():
        items[at] = item_of(record, given, at, notes)
    if not items:
        raise InputError(f"There are no prompts in {name}. Add at least one.")
    if given.shots:
        plain = {name: value for name, value in options.items() if not name.startswith("shots")}
        examples = items if given.shots_from is None else read_prompts(given.shots_from, **plain)
        examples = Prompts(one for one in examples if one.answer_text and not one.later)
        items[:] = [replace(item, shots=_shots(item, examples, given.shots)) for item in items]
        notes[f"each follows the first {given.shots} other examples of {given.shots_from or 'the file'}"] = None
    items.notes = tuple(notes)
    return items


def _shots(item: Item, examples: list[Item], count: int) -> Messages:
    chosen = list(islice((one for one in examples if one.prompt != item.prompt), count))
    if len(chosen) < count:
        raise InputError(
            f"--shots {count} needs as many other prompts with an answer, and there are {len(chosen)}."
            " Lower it, or give --shots-from FILE."
        )
    turns = ([*one.messages, {"role": "assistant", "content": one.answer_text}] for one in chosen)
    return [message for example in turns for message in example if message["role"] != "system"]
