"""Scorers turn an output into a number, and a judge says which of two outputs is better."""

import re
import reprlib
import threading
from collections.abc import Callable
from typing import Any

from cftokens.core.errors import InputError, warn
from cftokens.datasets.items import Item
from cftokens.datasets.records import as_text
from cftokens.scoring.answers import boxes, own_part, statements
from cftokens.scoring.letters import letter_in
from cftokens.scoring.numbers import Value, expected_number, number_in
from cftokens.scoring.user_functions import call, load_function

BUILT_IN = "exact, contains, choice, number, math, length, regex:PATTERN or "

Scorer = Callable[[str, Item], float]
Judge = Callable[[str, str, Item], int]
#: Whether a text's answer is right, or None if it gives none.
Check = Callable[[str, Item], float | None]

_MATH_SECONDS = 5


def make_scorer(spec: str | Callable[..., Any], items: list[Item]) -> Scorer:
    """The scorer that `spec` names, once every item is known to have the answer that it needs."""
    if check := built_in(spec):
        for item in items:
            check("", item)  # a built-in scorer refuses an unusable answer whatever the text
        return lambda text, item: float(check(text, item) or 0)
    function = load_function(spec, "scorer", BUILT_IN)
    return lambda text, item: call(function, item, text)


def is_built_in(spec: str | Callable[..., Any]) -> bool:
    return built_in(spec) is not None


def looks_for_answer(spec: str | Callable[..., Any]) -> bool:
    return isinstance(spec, str) and (spec in _CHECKS or (spec.startswith("regex:") and "(?P<answer>" in spec))


def make_judge(spec: str | Callable[..., Any]) -> Judge:
    """A judge that returns 1 if the first text wins, -1 if the second does, and 0 for a tie."""
    function = load_function(spec, "judge")

    def judge(text_a: str, text_b: str, item: Item) -> int:
        preference = call(function, item, text_a, text_b, allow_bool=False)
        return (preference > 0) - (preference < 0)

    return judge


def built_in(spec: object) -> Check | None:
    if not isinstance(spec, str):
        return None
    if spec.startswith("regex:"):
        return _regex(spec.removeprefix("regex:"))
    if spec in _CHECKS:
        return lambda text, item: _CHECKS[spec](own_part(item.reply_in(text)), item)
    return (lambda text, item: len(text)) if spec == "length" else None


def _exact(reply: str, item: Item) -> bool | None:
    answers = _answers(item)
    return reply in (*answers, *map(_final, answers), item.letter) if reply else None


def _contains(reply: str, item: Item) -> bool | None:
    answers = _answers(item)
    chose_it = item.letter is not None and bool(_choice(reply, item))
    return chose_it or any(_final(answer).casefold() in reply.casefold() for answer in answers) if reply else None


def _choice(reply: str, item: Item) -> bool | None:
    letters = [item.letter] if item.letter else [_expected_letter(answer, item) for answer in _answers(item)]
    found = letter_in(reply, "J" if max(letters) <= "J" else "Z")
    return None if found is None else found in letters


def _number(reply: str, item: Item) -> bool | None:
    expected = [_expected_number(_final(answer), item) for answer in _answers(item)]
    found = number_in(reply)
    return None if found is None else found in expected


def _math(reply: str, item: Item) -> bool | None:
    expected = [_final(answer) for answer in _answers(item)]
    if not reply:
        return None
    import math_verify

    # Its time limit is a signal, which only the main thread can take.
    seconds = _MATH_SECONDS if threading.current_thread() is threading.main_thread() else None
    marked = [box for _, box in boxes(reply)] or [line for found, line in statements(reply) if found[0] == "####"]
    found = math_verify.parse(rf"\boxed{{{marked[-1]}}}" if marked else reply, parsing_timeout=seconds)
    golds = (math_verify.parse(rf"\boxed{{{answer.strip('$')}}}", parsing_timeout=seconds) for answer in expected)
    return any(math_verify.verify(gold, found, timeout_seconds=seconds) for gold in golds) if found else None


_CHECKS = {"exact": _exact, "contains": _contains, "choice": _choice, "number": _number, "math": _math}


def _regex(source: str) -> Check:
    if not source:
        raise InputError("The scorer regex: has no pattern. Write regex:PATTERN.")
    try:
        pattern = re.compile(source)
    except (re.error, OverflowError) as error:
        raise InputError(f"{source!r} is not a regular expression ({error}). Mend the pattern.") from None

    def check(text: str, item: Item) -> bool | None:
        found = list(pattern.finditer(text))
        if not found and item.reply and item.reply != text and pattern.search(item.reply):
            warn(
                f"The pattern {source!r} is in some replies but not in their text, which holds any thinking and lacks"
                " special tokens. To score the reply, use a function that reads record['reply']."
            )
        if "answer" not in pattern.groupindex:
            return bool(found)
        answers = _answers(item)
        return (found[-1]["answer"] or "").strip() in (*answers, item.letter) if found else None

    return check


def _answers(item: Item) -> list[str]:
    """Every accepted answer. GSM8K's follow a worked solution and "####"."""
    values = item.answer if isinstance(item.answer, list | tuple) else [item.answer]
    if any(isinstance(value, dict | list) for value in values):
        raise _unusable(item, "text, a number or a list of them")
    answers = [as_text(value).rpartition("####")[2].strip() for value in values]
    if not answers or not all(answers):
        raise InputError(f"Prompt {item.id!r} has no answer to score against. Add one, or name its --answer-column.")
    return answers


def _final(answer: str) -> str:
    """MATH's answers are in a box in a worked solution. A few have no braces."""
    bare = re.findall(r"\\boxed (\w+)", answer)
    return [answer, *bare, *(box.strip() for _, box in boxes(answer) if box.strip())][-1]


def _expected_letter(answer: str, item: Item) -> str:
    if match := re.fullmatch(r"\(?([A-Za-z])(?:[.):](?:\s.*)?)?", answer):
        return match[1].upper()
    raise _unusable(
        item, "a letter, or else one option's text or its index counted from 0, but not what could be either"
    )


def _expected_number(answer: str, item: Item) -> Value:
    if (number := expected_number(answer)) is None:
        raise _unusable(item, "one number, written like 1,234.5 (`math` reads any LaTeX)")
    return number


def _unusable(item: Item, wanted: str) -> InputError:
    return InputError(
        f"Prompt {item.id!r} has the answer {reprlib.repr(item.answer)}, but the scorer needs {wanted}. "
        "Mend it, or choose another --scorer or --answer-column."
    )
