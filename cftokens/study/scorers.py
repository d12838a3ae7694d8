"""Scorers turn an output into a number, and a judge says which of two outputs is better."""

import importlib
import importlib.util
import math
import re
import reprlib
import sys
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from types import ModuleType
from typing import Any

from cftokens.core.errors import Error, InputError, brief
from cftokens.study.answers import choice_in, numbers_in
from cftokens.study.prompts import Item, as_text

Scorer = Callable[[str, Item], float]
Judge = Callable[[str, str, Item], int]


def make_scorer(spec: str | Callable[..., Any], items: list[Item]) -> Scorer:
    """The scorer that `spec` names, once every item is known to have the answer that it needs."""
    scorer = _scorer(spec)
    if scorer is not None:
        for item in items:
            scorer("", item)  # a built-in scorer refuses an unusable answer whatever the text
        return scorer
    function = _load(spec, "scorer", "exact, contains, choice, number, length, regex:PATTERN or ")
    return lambda text, item: _call(function, item, text)


def make_judge(spec: str | Callable[..., Any]) -> Judge:
    """A judge that returns 1 if the first text wins, -1 if the second does, and 0 for a tie."""
    function = _load(spec, "judge")

    def judge(text_a: str, text_b: str, item: Item) -> int:
        preference = _call(function, item, text_a, text_b, allow_bool=False)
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


def _load(spec: str | Callable[..., Any], role: str, built_in: str = "") -> Callable[..., Any]:
    if callable(spec):
        return spec
    location, _, name = str(spec).rpartition(":")
    if not location or not name:
        raise InputError(f"There is no {role} called {spec!r}. Use {built_in}module:function.")
    try:
        module = _import_file(Path(location)) if location.endswith(".py") else _import_module(location)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot import {location} ({_described(error)}). Check the {role}.") from error
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{location} has no function {name!r}. Check the {role}'s name.")
    return function


def _import_module(name: str) -> ModuleType:
    _make_importable(Path.cwd())  # an installed command does not look there by itself
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    _make_importable(path.resolve().parent)
    # The prefix keeps a file such as statistics.py from displacing the module of that name.
    spec = importlib.util.spec_from_file_location(f"cftokens_user_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError("not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _call(function: Callable[..., Any], item: Item, *texts: str, allow_bool: bool = True) -> float:
    name = getattr(function, "__name__", type(function).__name__)
    record = {**item.fields, "id": item.id, "prompt": item.prompt, "answer": item.answer}
    try:
        value = function(*texts, record)
    except (Exception, SystemExit) as error:
        raise Error(f"{name} failed on prompt {item.id!r} ({_described(error)}). Mend it.") from error
    number = _finite(value, allow_bool)
    if number is None:
        wanted = "a finite number or a bool" if allow_bool else "a positive number, a negative number or 0"
        raise Error(f"{name} returned {reprlib.repr(value)} for prompt {item.id!r}. Return {wanted}.")
    return number


def _finite(value: Any, allow_bool: bool) -> float | None:
    try:
        value = value.item() if hasattr(value, "item") else value  # NumPy and torch scalars
        usable = math.isfinite(value) and (allow_bool or not isinstance(value, bool))
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return float(value) if usable else None


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {brief(error)}"
