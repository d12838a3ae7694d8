"""The right answers of a prompt, in the form that each built-in scorer needs. An unusable answer is refused."""

import re
import reprlib
import unicodedata

from cftokens.base.errors import InputError, warn
from cftokens.datasets.choices import label_in
from cftokens.datasets.items import Item
from cftokens.datasets.records import as_text, literal, quoted
from cftokens.scoring.answers import boxes
from cftokens.scoring.numbers import Value, expected_number

# What a failed formula leaves in its cell, in Excel, Sheets and LibreOffice, in any language: #DIV/0!, #WERT!, Err:502.
_SPREADSHEET_ERROR = re.compile(r"#[¡¿]?[A-ZÀ-ÞА-Я][A-ZÀ-ÞА-Я\d_/]*[!?]|#N/[ADB]|#NV|(?:Err|Fehler) ?:\d{3}")
# A number, and in brackets what it counts: "9 (apples)".
_WITH_NOTE = re.compile(r"(-?\d[\d,./]*) \([^\d()]+\)")


def texts(item: Item) -> list[str]:
    """Every accepted answer. A table's cell may hold a list of them as text."""
    answers = _answers(item)
    for answer in filter(_SPREADSHEET_ERROR.fullmatch, answers):  # it could be meant
        warn(f"An answer is {answer!r}, which looks like a spreadsheet's error. If it is one, mend its formula.")
    answers += [found[1] for found in map(_WITH_NOTE.fullmatch, answers) if found]
    listed = literal(item.answer)
    if isinstance(item.answer, str) and isinstance(listed, list) and all(isinstance(one, str) for one in listed):
        answers += filter(None, (one.strip() for one in listed))
    return answers


def labels(item: Item) -> list[str]:
    """Where the prompt's text lists the answer among options, its label. Among numbers, a number would be unclear."""
    found = [(label_in(item.prompt_text, answer), answer) for answer in _answers(item)]
    return [label for label, answer in found if label and not (label.isdecimal() and answer.isdecimal())]


def letters(item: Item) -> list[str]:
    _refuse_doubt(item)
    if item.letter:
        return [item.letter]
    found = []
    for answer in _answers(item):
        match = re.fullmatch(r"[(\[]?([A-Za-z])(?:[.):\]](?:\s.*)?)?", unicodedata.normalize("NFKC", answer))
        if not match:
            wanted = "a letter, or else one option's text or its index counted from 0, but not what could be either"
            raise _unusable(item, wanted)
        found.append(match[1].upper())
    return found


def numbers(item: Item) -> list[Value]:
    found = []
    for answer in expressions(item):
        number = expected_number(short_form(answer))
        if number is None:
            raise _unusable(item, "one number, written like 1,234.5 (`math` reads any LaTeX)")
        found.append(number)
    return found


def expressions(item: Item) -> list[str]:
    """Each is LaTeX, or a worked solution with its answer in boxes."""
    answers = _answers(item)
    if any(map(_SPREADSHEET_ERROR.fullmatch, answers)):
        raise _unusable(item, "a value, and this is a spreadsheet's error")
    return [
        answer if any(content.strip() for _, content in boxes(answer)) else short_form(answer) for answer in answers
    ]


def short_form(answer: str) -> str:
    """MATH's answers are in a box in a worked solution. A few of its boxes have no braces."""
    boxed = [content.strip() for _, content in boxes(answer) if content.strip()]
    boxed = boxed or re.findall(r"\\boxed (\w+)", answer)
    return boxed[-1] if boxed else answer


def _answers(item: Item) -> list[str]:
    """GSM8K's answers follow a worked solution and "####"."""
    _refuse_doubt(item)
    values = item.answer if isinstance(item.answer, list | tuple) else [item.answer]
    if any(isinstance(value, dict | list) for value in values):
        raise _unusable(item, "text, a number or a list of them")
    answers = [as_text(value).rpartition("####")[2].strip() for value in values]
    if not answers or not all(answers):
        columns = f", among {quoted(item.fields)}" if len(item.fields) > 1 else ""
        raise InputError(
            f"Prompt {item.id!r} has no answer to score against. Add one, or name its --answer-column{columns}."
        )
    return answers


def _refuse_doubt(item: Item) -> None:
    if item.doubt:
        raise InputError(item.doubt)


def _unusable(item: Item, wanted: str) -> InputError:
    return InputError(
        f"Prompt {item.id!r} has the answer {reprlib.repr(item.answer)}, but the scorer needs {wanted}. "
        "Mend it, or choose another --scorer or --answer-column."
    )
