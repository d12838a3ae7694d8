"""Scorers turn an output into a number, and a judge says which of two outputs is better."""

import re
import reprlib
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from cftokens.core.errors import InputError
from cftokens.study.answers import choice_in, numbers_in
from cftokens.study.prompts import Item, as_text
from cftokens.study.user_functions import call, load_function

BUILT_IN = "exact, contains, choice, number, length, regex:PATTERN or "

Scorer = Callable[[str, Item], float]
Judge = Callable[[str, str, Item], int]


def make_scorer(spec: str | Callable[..., Any], items: list[Item]) -> Scorer:
    """The scorer that `spec` names, once every item is known to have the answer that it needs."""
    scorer = _scorer(spec)
    if scorer is not None:
        for item in items:
            scorer("", item)  # a built-in scorer refuses an unusable answer whatever the text
        return scorer
    function = load_function(spec, "scorer", BUILT_IN)
    return lambda text, item: call(function, item, text)


def is_built_in(spec: str | Callable[..., Any]) -> bool:
    return _scorer(spec) is not None


def finds_answer(spec: str | Callable[..., Any]) -> Callable[[str], bool] | None:
    """Whether a text holds an answer at all, for the scorers that look for one."""
    if isinstance(spec, str) and spec.startswith("regex:"):
        pattern = re.compile(spec.removeprefix("regex:"))
        return (lambda text: pattern.search(text) is not None) if "answer" in pattern.groupindex else None
    finders: dict[Any, Any] = {"exact": str.strip, "contains": str.strip, "choice": choice_in, "number": numbers_in}
    return (lambda text: bool(finders[spec](text))) if isinstance(spec, str) and spec in finders else None


def make_judge(spec: str | Callable[..., Any]) -> Judge:
    """A judge that returns 1 if the first text wins, -1 if the second does, and 0 for a tie."""
    function = load_function(spec, "judge")

    def judge(text_a: str, text_b: str, item: Item) -> int:
        preference = call(function, item, text_a, text_b, allow_bool=False)
        return (preference > 0) - (preference < 0)

    return judge


def _scorer(spec: object) -> Scorer | None:
    if not isinstance(spec, str):
        return None
    if spec.startswith("regex:"):
        return _regex(spec.removeprefix("regex:"))
    scorers = {
        "exact": _exact,
        "contains": _contains,
        "choice": _choice,
        "number": _number,
        "length": _length,
    }
    return scorers.get(spec)


def _exact(text: str, item: Item) -> float:
    return float(text.strip() in _answers(item))


def _contains(text: str, item: Item) -> float:
    return float(any(answer.casefold() in text.casefold() for answer in _answers(item)))


def _choice(text: str, item: Item) -> float:
    letters = [_expected_letter(answer, item) for answer in _answers(item)]
    return float(choice_in(text) in letters)


def _number(text: str, item: Item) -> float:
    expected = [_expected_number(answer, item) for answer in _answers(item)]
    found = numbers_in(text)
    return float(bool(found) and found[-1] in expected)


def _length(text: str, item: Item) -> float:
    return float(len(text))


def _regex(source: str) -> Scorer:
    if not source:
        raise InputError("The scorer regex: has no pattern. Write regex:PATTERN.")
    try:
        pattern = re.compile(source)
    except (re.error, OverflowError) as error:
        raise InputError(f"{source!r} is not a regular expression ({error}). Mend the pattern.") from None

    def captures_answer(text: str, item: Item) -> float:
        answers = _answers(item)
        found = [match["answer"] or "" for match in pattern.finditer(text)]
        return float(bool(found) and found[-1].strip() in answers)

    if "answer" in pattern.groupindex:
        return captures_answer
    return lambda text, item: float(pattern.search(text) is not None)


def _answers(item: Item) -> list[str]:
    """Every accepted answer. GSM8K's follow a worked solution and "####"."""
    values = item.answer if isinstance(item.answer, list | tuple) else [item.answer]
    if any(isinstance(value, dict | list) for value in values):
        raise _unusable(item, "text, a number or a list of them")
    answers = [as_text(value).rpartition("####")[2].strip() for value in values]
    if not answers or not all(answers):
        raise InputError(f"Prompt {item.id!r} has no answer to score against. Add one, or name its --answer-column.")
    return answers


def _expected_letter(answer: str, item: Item) -> str:
    if match := re.fullmatch(r"\(?([A-Ja-j])(?:[.):](?:\s.*)?)?", answer):
        return match[1].upper()
    raise _unusable(item, "a letter from A to J")


def _expected_number(answer: str, item: Item) -> Decimal:
    numbers = numbers_in(answer)
    if len(numbers) != 1:
        raise _unusable(item, "one number, written like 1,234.5")
    return numbers[0]


def _unusable(item: Item, wanted: str) -> InputError:
    return InputError(
        f"Prompt {item.id!r} has the answer {reprlib.repr(item.answer)}, but the scorer needs {wanted}. "
        "Mend it, or choose another --scorer or --answer-column."
    )
