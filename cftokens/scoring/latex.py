"""The `math` scorer's reading of LaTeX, which is Math-Verify's."""

import math
import re
import sys
import threading
from fractions import Fraction
from numbers import Integral
from typing import Any

from cftokens.scoring.answers import boxes, statements
from cftokens.scoring.numbers import number_text

_SECONDS = 5
#: Math-Verify compares six decimal places. Outside this range, numbers go by their significant digits instead.
_ORDINARY = (0.01, 1e15)
_SIX_DIGITS = 5e-6
#: Powers and factorials that could be too large to work out.
_TOWER = re.compile(r"\^\{?[^}]*\^|\^\{?\d{4}|!|binom")
_E_NOTATION = re.compile(r"(?<![\w.])(\d+(?:\.\d*)?|\.\d+)[eE]([-+]?)0*(\d{1,3})(?![\w.]\d|\w)")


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
    same_number = _are_equal_numbers(expected, found)
    if same_number is not None:
        return same_number
    return math_verify.verify(expected, found, timeout_seconds=_time_limit())


def expression_text(found: list[Any]) -> str:
    """One spelling for 0.5 and for \\frac{1}{2}. Other expressions are worked out, and printed by SymPy."""
    value = _evaluated(found)
    text = str(found[0] if value is None else value)
    if re.fullmatch(r"-?\d{1,100}(?:\.\d{1,100}|/[1-9]\d{0,100})?", text):
        return number_text(Fraction(text))
    return text


def _parse(text: str) -> list[Any]:
    import math_verify

    text = re.sub(r"\bnp\.(?=[a-z])", r"\\", text)  # some files give an answer as NumPy code
    return math_verify.parse(_E_NOTATION.sub(_as_power, text), parsing_timeout=_time_limit())


def _as_power(number: re.Match[str]) -> str:
    """Math-Verify would take the e of 2.5e-7 for Euler's. But in 2e-1, as in 2e+1, it may well be."""
    mantissa, sign, exponent = number.groups()
    if re.fullmatch(r"[2-9]e[-+][12]", number[0]):
        return number[0]
    return rf"{mantissa} \times 10^{{{sign.lstrip('+')}{exponent}}}"


def _evaluated(found: list[Any]) -> Any:
    """The value of an answer such as x = 1/sqrt(2), in SymPy's usual form. It is None if that cannot be had."""
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    expression: Any = found[0] if found else None
    if getattr(expression, "is_Equality", False) and expression.lhs.is_Symbol:
        expression = expression.rhs
    if not hasattr(expression, "doit") or _TOWER.search(str(found[-1])):
        return None
    try:
        return timeout(_time_limit())(expression.doit)()
    except (TimeoutException, Exception):
        return None


def _are_equal_numbers(expected: list[Any], found: list[Any]) -> bool | None:
    """None leaves it to Math-Verify."""
    a, b = _float_of(expected), _float_of(found)
    if a is None or b is None or all(isinstance(_evaluated(one), Integral) for one in (expected, found)):
        return None
    if not (a and b and _ORDINARY[0] < max(abs(a), abs(b)) < _ORDINARY[1]):
        return math.isclose(a, b, rel_tol=_SIX_DIGITS)
    is_equation = any(getattr(one[0], "is_Equality", False) for one in (expected, found))
    return True if math.isclose(a, b, rel_tol=1e-14) and not is_equation else None  # a float's last bit may differ


def _float_of(found: list[Any]) -> float | None:
    """None for what is no real number, and for a percentage, which Math-Verify reads in two ways."""
    if "%" in str(found[-1:]):
        return None
    try:
        value = float(_evaluated(found))
    except (TypeError, ValueError, OverflowError):
        return None
    return value if math.isfinite(value) else None


def _time_limit() -> int | None:
    """Math-Verify's limit is an alarm signal, which only the main thread can take, and which Windows lacks."""
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        return None
    return _SECONDS
