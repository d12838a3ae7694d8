"""The number that a text gives as its answer, in prose or in LaTeX."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

from cftokens.scoring.answers import boxes, statements

#: A number, or else the LaTeX of an answer that is none.
Value = Fraction | str

_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u9fff\uac00-\ud7af"
_NUMBER = re.compile(
    rf"""
    (?P<minus> (?: (?<![\w)%}}]) | (?<=[{_UNSPACED}]) ) [-−–] \\? [$€£¥₹]? )?  # "16-3" and "10-12" hold no negative one
    (?: (?P<whole> \d{{1,9}} ) [ ] (?= \d{{1,3}} / [1-9]\d{{0,2}} (?![.,]?\d) ) )?
    (?P<digits> (?: \d{{1,3}} (?:,\d{{3}})+ (?!\d) | \d+ ) (?:\.\d+)? | (?: (?<![\w.]) | (?<=[{_UNSPACED}]) ) \.\d+ )
    (?: [eE] (?P<exponent> [-+]? \d{{1,3}} ) (?![\dA-Za-z]) | \^ (?P<power> -? \d{{1,2}} ) (?!\d) )?
    (?: / (?P<divisor> [1-9]\d* ) (?![.,]?\d) )?
    """,
    re.VERBOSE,
)
_SYMBOLIC = re.compile(r"\\(?:sqrt|pi|infty|[dt]?frac|log|ln|sin|cos|tan|pm)(?![a-z])|[π√∞]|\^")
_SYMBOL_BEFORE = re.compile(r"(?:\\sqrt|√|\\pi|π|\^)[\s{(/}]*$")
_SYMBOL_AFTER = re.compile(r"[\s}{/]*(?:\\sqrt|√|\\pi\b|π|\^)")
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_PART = r"\s*(?:\{\s*(-?[\d.]{1,30})\s*\}|(\d))"
_EXPLANATION = re.compile(r"[\s*#]*(?:Explanation|Reason|Solution|Steps|Here)", re.IGNORECASE)
_END_OF_CLAUSE = re.compile(r"(?<!\d)[,;] |[.!?](?: |$)|[,;] (?=\D)|[。，]| (?:because|since) |(?<=[a-z] )\(")
_MOST_DIGITS = 1000
# A number may follow these without a space: currencies, the x of "3x4" and the e of "1e5".
_BEFORE_NUMBERS = "[xXeE]|is|R|Rs|Rp|RM|RMB|USD|EUR|GBP|INR|CNY|JPY|AUD|CAD|CHF"


def _fraction(found: re.Match[str]) -> str:
    whole, above, below = found[1], found[2] or found[3], found[4] or found[5]
    return f"{whole} {above}/{below}" if whole else f"{above}/{below}"


_PLAINER = [
    (r"\{,\}|,\\!", ","),
    (r"(?<=\d)(?:\\[,;: ]|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
    (r"(?<![\d.,/])[1-9]\d{0,2}(?: \d{3})+(?![\d/]|,\d)", lambda found: found[0].replace(" ", ",")),
    (r"[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda found: "^" + found[0].translate(_SUPERSCRIPTS)),
    (r" ?([¼-¾⅐-⅞])", lambda found: " " + unicodedata.normalize("NFKC", found[1]).replace("⁄", "/")),
    (r"[．－／]", lambda found: unicodedata.normalize("NFKC", found[0])),
    (rf"(?:(\d) ?)?\\[dt]?frac{_PART}{_PART}", _fraction),
    (r"\^\s*\{?\\circ\}?", ""),
    (r"\^\{\s*(-?\d+)\s*\}", r"^\1"),
    (r"(?<=[A-Za-z}])\^-?\d+", ""),  # the exponent of a unit, as in m^2
    (r"(?<=[A-Za-z}$])_(?:\d|\{\d+\})", ""),  # the subscript of a name, as in x_1
    (rf"(?<![\\A-Za-z])(?!(?:{_BEFORE_NUMBERS})\d)([A-Za-z]+)\d[A-Za-z\d]*(?:\.\d+)?", r"\1"),  # CO2, PM2.5
    (rf"\b(?!(?:{_BEFORE_NUMBERS})-)([A-Z]{{3,}})-\d+", r"\1"),  # COVID-19
    (r"(?<=\d)\s*(?:\\times|\\cdot|[×x*·])\s*10\^(-?\d{1,3})", r"e\1"),
]


def number_in(text: str) -> Value | None:
    """The one that is boxed or follows ####, else the one last called the answer, else the last."""
    marked = {at: _of_box(content) for at, content in boxes(text)}
    called: dict[int, Value | None] = {}
    for phrase, line in statements(text):
        places = marked if phrase[0] in ("####", "A:") else called
        places[phrase.start()] = _of_statement(phrase, line, text)
    for places in (marked, called):
        for at in sorted(places, reverse=True):
            if places[at] is not None:
                return places[at]
    return _last_value(text)


def expected_number(answer: str) -> Value | None:
    """None unless the answer holds exactly one number."""
    plain = _plain(answer)
    if _SYMBOLIC.search(_NUMBER.sub("", plain)):
        return _squeezed(answer)
    values = _values(plain)
    return values[0] if len(values) == 1 else None


def number_text(value: Value) -> str:
    """One spelling for each value: 18, 0.75, or 1/3 where no short decimal is exact."""
    if isinstance(value, str):
        return value
    if max(abs(value.numerator), value.denominator) > 10**_MOST_DIGITS:
        return f"{Decimal(value.numerator) / Decimal(value.denominator):e}"
    if value.denominator > 1:
        decimal = Decimal(value.numerator) / Decimal(value.denominator)
        if decimal == value:
            return f"{decimal:f}"
    return str(value)


def _last_value(text: str) -> Value | None:
    values = _values(_plain(text))
    return values[-1] if values else None


def _of_box(content: str) -> Value | None:
    result = content.rpartition("=")[2]
    value = expected_number(result)
    if value is None and re.search(r"\d", result):
        return _squeezed(result)
    return value


def _of_statement(phrase: re.Match[str], line: str, text: str) -> Value | None:
    """The number that a phrase such as "the answer is" announces. `line` is what follows the phrase."""
    if phrase[0] == "A:":
        return _last_value(line)
    clause = _END_OF_CLAUSE.split(line)[0]
    result = _plain(clause).rpartition("=")[2]
    number = _NUMBER.search(result)
    if not number:
        return None
    words_before = result[: number.start()]
    if re.search(r"\b(?:not|by|from)\b|n't", words_before):
        return None
    values = _values(result)
    is_heading = phrase[0].endswith((":", "：")) and not re.search(r"is|be|[是为為]", phrase[0])
    if not is_heading:
        return values[0]

    # "Answer:" may head the working, whose first number is not the result.
    rest = text[phrase.end() :].partition(line)[2]
    has_numbers_below = re.search(r"\d", rest) and not _EXPLANATION.match(rest)
    goes_on = has_numbers_below or len(_values(_plain(line))) > 1
    is_bare = not re.search(r"[^\W\d]{2}", re.sub(r"\\[a-z]+", "", words_before))
    is_final = is_bare and len(values) == 1 and "=" not in clause and (len(clause.split()) < 5 or "=" not in rest)
    opens_working = phrase.start() < 3 or not is_bare or "=" in line
    if goes_on and opens_working and not is_final:
        return None
    return values[0]


def _plain(text: str) -> str:
    for pattern, replacement in _PLAINER:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    return text


def _squeezed(latex: str) -> str:
    return re.sub(r"\s|[${}]|\\(?:left|right|[,;!])|(?<=\\)[dt](?=frac)", "", latex)


def _values(plain: str) -> list[Value]:
    """A number that is only part of a root or a multiple of π stands for no number."""
    values: list[Value] = []
    for found in _NUMBER.finditer(plain):
        before = plain[max(found.start() - 12, 0) : found.start()]
        is_part = _SYMBOL_BEFORE.search(before) or _SYMBOL_AFTER.match(plain, found.end())
        values.append(found[0] if is_part or len(found[0]) > _MOST_DIGITS else _value(found))
    return values


def _value(found: re.Match[str]) -> Fraction:
    value = Fraction(found["digits"].replace(",", "")) * Fraction(10) ** int(found["exponent"] or 0)
    value = value ** int(found["power"] or 1) if value else value
    value = value / int(found["divisor"] or 1) + int(found["whole"] or 0)
    return -value if found["minus"] else value
