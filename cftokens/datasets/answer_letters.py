"""Which option an answer means. A number can be an index, a label or an option's text, so the whole file decides."""

import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from cftokens.datasets.choices import Choices, without_label
from cftokens.datasets.reading import Reading
from cftokens.datasets.records import as_text, literal

_BY_INDEX = "an answer that is an index counts from 0, so 2 is C"
_BY_NUMBER = "an answer that is a number counts from 1, as the options do, so 2 is B"
_BY_TEXT = "an answer is an option's text"

#: A question's options, and its answer.
Question = tuple[Choices, Any]
#: The letter that an answer means, by each way of reading it that fits.
Meanings = dict[str, str]


def answer_letters(questions: Sequence[Question], reading: Reading) -> list[str | None]:
    """For each question "C", or "A, C" if its answer lists several options, or None if that cannot be told."""
    parts = [_parts(choices, answer) for choices, answer in questions]
    has_zero = any(
        as_text(part).strip() == "0" and "0" not in choices.texts
        for (choices, _), own in zip(questions, parts, strict=True)
        for part in own
    )
    meanings = [
        [_meanings(choices, part, has_zero) for part in own] for (choices, _), own in zip(questions, parts, strict=True)
    ]
    # An answer that can be read in only one way shows how the file's other answers are meant.
    shown = {way for own in meanings for ways in own if len(ways) == 1 for way in ways if way}
    for way in sorted(shown):
        reading.note(way)
    letters = [_joined([_settled(ways, shown) for ways in own]) for own in meanings]

    reaches_last = any(letter == choices.letters[-1] for (choices, _), letter in zip(questions, letters, strict=True))
    if _BY_NUMBER in shown and not reaches_last:
        reading.doubt(
            "No answer is 0 or the last option's number, so the answers could count from 0 or from 1. Write them"
            " as letters."
        )
    if shown == {_BY_INDEX} and not has_zero:
        reading.doubt("No answer is 0, so the answers could count from 0 or from 1. Write them as letters.")
    return letters


def _parts(choices: Choices, answer: Any) -> list[Any]:
    """An answer may be a list of the right options, their letters, or a 1 for each right one and a 0 for the rest."""
    text = as_text(answer).strip()
    if text in choices.texts:
        return [answer]
    if isinstance(answer, str) and re.fullmatch(r"\d+\.0+", text):  # pandas writes so in a column that has gaps
        return [text.partition(".")[0]]
    listed = literal(answer)
    if not isinstance(listed, list | tuple):
        letters = re.sub(r"[\s,;|&]|\band\b", "", text)
        are_letters = len(letters) > 1 and set(letters) <= set(choices.letters) and len(set(letters)) == len(letters)
        return list(letters) if are_letters else [answer]
    if len(listed) == len(choices.texts) and all(isinstance(part, Integral) and part in (0, 1) for part in listed):
        return [letter for letter, is_right in zip(choices.letters, listed, strict=True) if is_right]
    return list(listed)


def _meanings(choices: Choices, answer: Any, has_zero: bool) -> Meanings:
    """A label or a letter leaves no doubt, and comes under the key ""."""
    text = as_text(answer).strip()
    letters = choices.letters
    labels = choices.labels[: len(letters)]
    if text in labels and not choices.are_numbered:
        return {"": letters[labels.index(text)]}
    if text.upper() in list(letters):
        return {"": text.upper()}
    if text not in choices.texts:
        decorated = re.fullmatch(r"[(\[]?([A-Za-z])[.)\]]", text)
        if decorated and decorated[1].upper() in letters:
            return {"": decorated[1].upper()}
        text = without_label(text)

    found = {}
    if choices.are_numbered and not has_zero:
        if text in labels:
            found[_BY_NUMBER] = letters[labels.index(text)]
    elif text.isdecimal() and len(text) < 3 and int(text) < len(letters):
        found[_BY_INDEX] = letters[int(text)]
    # JSON tells a number from a text, which a table cannot.
    is_position = isinstance(answer, Integral) and (found or int(answer) == len(letters))
    if text in choices.texts and not is_position:
        found[_BY_TEXT] = letters[choices.texts.index(text)]
    return found


def _settled(ways: Meanings, shown: set[str]) -> str | None:
    letters = set(ways.values())
    if len(letters) > 1:
        letters = {letter for way, letter in ways.items() if way in shown}
    return letters.pop() if len(letters) == 1 else None


def _joined(letters: list[str | None]) -> str | None:
    if not letters or None in letters:
        return None
    return ", ".join(sorted(set(filter(None, letters))))
