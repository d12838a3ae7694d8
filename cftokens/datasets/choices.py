"""The options of a multiple-choice question: finding them in a record, and listing them under the question."""

import functools
import re
import string
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from cftokens.datasets.reading import Reading
from cftokens.datasets.records import Record, as_text, column_key, literal

LETTERS = string.ascii_uppercase
_NUMBERS = [str(number) for number in range(27)]

# opa, option_b, Choice 3, ending0, answerD. The second kind may also hold several right answers, or models' replies.
_OPTION_COLUMN = re.compile(r"((?:op|opt|option|choice|alternative|ending|sol|mc_answer)[ _-]?)([a-z]|\d\d?)")
_ANSWER_COLUMN = re.compile(r"((?:answer|ans)[ _-]?)([a-z]|\d\d?)")
# "(A) ", "A)", "a. ", "A: " and "1. ", but not the start of "1.5" or "1:2".
_OWN_LABEL = re.compile(r"\s*[(\[（]?([A-Za-z](?= ?[.:)\]）．、])|\d\d?(?=[)\]）]|[.:] )) ?[.:)\]）．、]\s*(?=\S)")


@dataclass(frozen=True)
class Choices:
    #: The one column that lists them, or a column for each.
    columns: list[str]
    texts: list[str]
    #: The file's own names for them, if it has any.
    labels: list[str]
    #: Whether they are only numbered from 1, as by columns option1 and option2. Answers may still count from 0.
    are_numbered: bool = False

    @property
    def letters(self) -> str:
        return LETTERS[: len(self.texts)]

    @property
    def lettered(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in zip(self.letters, self.texts, strict=True))

    def are_in(self, prompt: str) -> bool:
        """Whether the prompt lists them itself, each after a label or on a line of its own."""
        texts = [text.strip() for text in self.texts]
        if not all(text in prompt for text in texts):
            return False
        listed = 0
        for at, text in enumerate(map(re.escape, texts)):
            label = rf"{LETTERS[at]}[.):\]]\s*|(?:{at}|{at + 1}|[IVX]+)(?:[):\]]\s*|\.\s+)"
            if re.search(rf"(?<![\w.])(?:{label}){text}(?!\w)|^[-*]?\s*{text}\s*$", prompt, re.I | re.MULTILINE):
                listed += 1
        return 2 * listed >= len(texts)

    def added_to(self, prompt: str, several_are_right: bool) -> str:
        if several_are_right:
            return f"{prompt}\n{self.lettered}\nAnswer with the letters of all the right options."
        return f"{prompt}\n{self.lettered}\nAnswer with the letter of the right option."


def find_choices(row: Record, column: str | None, reading: Reading, answer: Any) -> Choices | None:
    """`column` is what --choices-column names. `answer` helps to tell options from other columns."""
    choices: Choices | None
    if column:
        choices = _named(row, column)
    else:
        listing = row.first_filled("choices", "options")
        choices = _listed(listing, row.cell(listing)) if listing else _in_columns(row, answer)
    return choices and _without_own_labels(choices, reading)


def without_label(text: str) -> str:
    found = _OWN_LABEL.match(text)
    return text[found.end() :] if found else text


def label_in(prompt: str, option: str) -> str | None:
    """The letter or number under which a prompt's own text lists this option."""
    for line in reversed(prompt.splitlines()):
        found = _OWN_LABEL.match(line)
        if found and option in (line.strip(), line[found.end() :].strip()):
            return found[1]
    return None


def option_columns(row: Record) -> list[list[str]]:
    """Each series of columns that could hold an option each."""
    return [[key for key, _ in series] for series in _series(tuple(row.value)).values()]


def _named(row: Record, column: str) -> Choices:
    if "," in str(column) and not row.columns(column_key(column)):
        names = [name.strip() for name in column.split(",")]
        for name in names:
            row.cell(name, "--choices-column")
        choices = _of_series(row, [(name, re.sub(r".*\D", "", name)) for name in names])
    else:
        choices = _listed(column, row.cell(column, "--choices-column"))
    if choices is None:
        raise row.error(f"{column!r} holds no list of 2 to 26 options. Check --choices-column.")
    return choices


def _listed(column: str, cell: Any) -> Choices | None:
    """From a list of texts, a list of labelled texts, lists of labels and of texts, or {label: text}."""
    texts = literal(cell)
    labels: Any = []
    if isinstance(texts, dict) and "text" in texts:
        labels = texts.get("label", [])
        texts = texts["text"]
    elif isinstance(texts, dict):
        labels = list(texts)
        texts = list(texts.values())
    elif isinstance(texts, list) and all(isinstance(one, dict) and "text" in one for one in texts):
        labels = [one.get("label") for one in texts]
        texts = [one["text"] for one in texts]
    if not _are_options(texts):
        return None
    return Choices([column], list(map(as_text, texts)), list(map(as_text, labels or [])))


def _in_columns(row: Record, answer: Any) -> Choices | None:
    answer = as_text(answer).strip()
    for prefix, series in _series(tuple(row.value)).items():
        choices = _of_series(row, series)
        if choices is None:
            continue
        names_one = answer.upper() in list(choices.letters)
        if not prefix:  # a and b may be the terms of a sum
            quotes_one = answer in choices.texts and not re.fullmatch(r"[-\d.,]*", answer)
            are_capitals = len(series) > 2 and all(key.isupper() for key, _ in series)
            are_options = names_one or quotes_one or are_capitals
        elif _ANSWER_COLUMN.fullmatch(prefix + "a"):
            are_options = names_one or answer in _NUMBERS[: len(series) + 1]
        else:
            are_options = True
        if are_options:
            return choices
    return None


def _of_series(row: Record, series: list[tuple[str, str]]) -> Choices | None:
    """A question with fewer options than the others leaves its last cells empty."""
    cells = [row.cell(key) for key, _ in series]
    while cells and cells[-1] is None:
        cells.pop()
    if not _are_options(cells):
        return None
    are_numbered = [label for _, label in series] == _NUMBERS[1 : len(series) + 1]
    labels = _NUMBERS[1 : len(cells) + 1] if are_numbered else []
    return Choices([key for key, _ in series], list(map(as_text, cells)), labels, are_numbered)


@functools.lru_cache(maxsize=64)
def _series(keys: tuple[Any, ...]) -> dict[str, list[tuple[str, str]]]:
    """Columns whose names differ only in a label that counts up, by their common start. Each comes with its label."""
    groups: dict[str, dict[str, str]] = {}
    for key in keys:
        name = column_key(key)
        found = _OPTION_COLUMN.fullmatch(name) or _ANSWER_COLUMN.fullmatch(name) or re.fullmatch("()([a-z])", name)
        if found:
            groups.setdefault(found[1], {})[found[2]] = key
    series = {}
    for prefix, by_label in sorted(groups.items()):
        for counting in (string.ascii_lowercase, _NUMBERS, _NUMBERS[1:]):
            labels = list(takewhile(by_label.__contains__, counting))
            if len(labels) > 1:
                series[prefix] = [(by_label[label], label) for label in labels]
                break
    return series


def _without_own_labels(choices: Choices, reading: Reading) -> Choices:
    """Options such as "A) Venus" are not to be lettered twice."""
    found = [_OWN_LABEL.match(text) for text in choices.texts]
    own = [match[1].upper() for match in found if match]
    if own not in (list(choices.letters), _NUMBERS[1 : len(found) + 1]):
        return choices
    reading.note("the options' own labels give way to letters")
    texts = [without_label(text) for text in choices.texts]
    if own[0] == "1" and not choices.labels:
        return replace(choices, texts=texts, labels=own, are_numbered=True)
    return replace(choices, texts=texts)


def _are_options(value: Any) -> bool:
    if not isinstance(value, list | tuple) or any(isinstance(one, dict | list) for one in value):
        return False
    return 2 <= len(value) <= len(LETTERS)
