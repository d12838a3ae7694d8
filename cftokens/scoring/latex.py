"""The `math` scorer's reading of LaTeX, which is Math-Verify's."""

import re
import sys
import threading
from fractions import Fraction
from typing import Any

from cftokens.scoring.answers import boxes, statements
from cftokens.scoring.numbers import number_text

_SECONDS = 5


def expression_in(reply: str) -> list[Any]:
    """The reply's answer as Math-Verify parses it. The list is empty if there is none."""
    boxed = [content for _, content in boxes(reply)]
    if len(boxed) > 1:
        return _parse(reply)  # boxes that stand side by side are the parts of one answer
    marked = boxed or [line for phrase, line in statements(reply) if phrase[0] == "####"]
    if marked:
        return _parse(rf"\boxed{{{marked[-1]}}}")
    return _parse(reply)


def is_equivalent(found: list[Any], answer: str) -> bool:
    """`answer` is bare LaTeX, or a worked solution with boxes."""
    import math_verify

    boxed = rf"\boxed{{{answer.strip('$')}}}"
    expected = expression_in(answer) if list(boxes(answer)) else _parse(boxed)
    return math_verify.verify(expected, found, timeout_seconds=_time_limit())


def expression_text(found: list[Any]) -> str:
    """One spelling for 0.5 and for \\frac{1}{2}. Other expressions are spelled as SymPy prints them."""
    text = str(found[0])
    if re.fullmatch(r"-?\d{1,100}(?:\.\d{1,100}|/[1-9]\d{0,100})?", text):
        return number_text(Fraction(text))
    return text


def _parse(text: str) -> list[Any]:
    import math_verify

    return math_verify.parse(text, parsing_timeout=_time_limit())


def _time_limit() -> int | None:
    """Math-Verify's limit is an alarm signal, which only the main thread can take, and which Windows lacks."""
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        return None
    return _SECONDS
