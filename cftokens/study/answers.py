"""Finding the answer in a model's text: a number, or a multiple-choice letter."""

import re
from decimal import Decimal

NUMBER = re.compile(
    r"""
    (?P<minus> (?<![\w)%]) [-−] \\? [$€£¥₹]? )?  # "16-3" and "10-12" hold no negative number
    (?P<digits> (?: \d{1,3} (?:,\d{3})+ (?!\d) | \d+ ) (?:\.\d+)? | (?<![\w.]) \.\d+ )
    (?P<exponent> [eE] [-+]? \d{1,3} \b )?
    (?: / (?P<divisor> [1-9]\d* ) (?![.,]?\d) )?
    """,
    re.VERBOSE,
)

# A and I are also words: "A cat", "I think".
_LETTER = r"(?<![\w'’])(?![AI] (?!is\b|because\b)[a-z])([A-J])(?![\w'’])"
_OPENING = r"[\s:*(\[{$\"']{0,10}"
STATED_CHOICE = re.compile(
    rf"(?i:answer(?: is)?|(?:option|choice) is|\\boxed){_OPENING}(?i:option |choice )?"
    rf"(?:{_LETTER}|([a-j])(?=\)|\.?$))"
)
LEADING_CHOICE = re.compile(rf"{_OPENING}([A-Ja-j])(?:[)\]:*\n]|\.(?!\w)|$)")
ANY_CHOICE = re.compile(_LETTER)


def numbers_in(text: str) -> list[Decimal]:
    return [_value(match) for match in NUMBER.finditer(text.replace("{,}", ","))]  # LaTeX writes 1{,}000


def choice_in(text: str) -> str | None:
    """The letter last called the answer, else the one that opens the text, else the last lone one."""
    text = text.strip()
    if stated := STATED_CHOICE.findall(text):
        return "".join(stated[-1]).upper()
    if leading := LEADING_CHOICE.match(text):
        return leading[1].upper()
    return next(reversed(ANY_CHOICE.findall(text)), None)


def _value(match: re.Match[str]) -> Decimal:
    sign = "-" if match["minus"] else ""
    value = Decimal(sign + match["digits"].replace(",", "") + (match["exponent"] or ""))
    return value / Decimal(match["divisor"]) if match["divisor"] else value
