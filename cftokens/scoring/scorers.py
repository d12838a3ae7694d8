"""Scorers turn an output into a number, and a judge says which of two outputs is better."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

from cftokens.base.errors import InputError
from cftokens.datasets.items import Item
from cftokens.scoring import expected, latex, yes_no
from cftokens.scoring.answers import own_part, statements
from cftokens.scoring.letters import letter_in, letters_in
from cftokens.scoring.numbers import number_in, number_text
from cftokens.scoring.user_functions import call, load_function

BUILT_IN = "exact, contains, choice, number, math, length, regex:PATTERN or "

Scorer = Callable[[str, Item], float]
Judge = Callable[[str, str, Item], int]
#: Whether a text's answer is right, or None if it gives none.
Check = Callable[[str, Item], float | None]
#: A text's answer, or None if it gives none. Equal answers have one spelling, so that they can be counted.
Extractor = Callable[[str, Item], str | None]


def make_scorer(spec: str | Callable[..., Any], items: list[Item]) -> Scorer:
    """The scorer that `spec` names, once every item is known to have the answer that it needs."""
    check = built_in(spec)
    if check:
        for item in items:
            check("", item)  # a built-in scorer refuses an unusable answer whatever the text
        return lambda text, item: float(check(text, item) or 0)
    function = load_function(spec, "scorer", BUILT_IN)
    return lambda text, item: call(function, item, text)


def is_built_in(spec: str | Callable[..., Any]) -> bool:
    return built_in(spec) is not None


def looks_for_answer(spec: str | Callable[..., Any]) -> bool:
    return isinstance(spec, str) and (spec in _CHECKS or (spec.startswith("regex:") and "(?P<answer>" in spec))


def stops_reading(spec: str | None, reply: str) -> bool:
    """Whether a built-in scorer leaves the end of a reply unread, such as a question that a model invents."""
    return spec in _CHECKS and own_part(reply) != reply.strip()


def make_judge(spec: str | Callable[..., Any]) -> Judge:
    """A judge that returns 1 if the first text wins, -1 if the second does, and 0 for a tie."""
    function = load_function(spec, "judge")

    def judge(text_a: str, text_b: str, item: Item) -> int:
        preference = call(function, item, text_a, text_b, allow_bool=False)
        if preference == 0:
            return 0
        return 1 if preference > 0 else -1

    return judge


def built_in(spec: object) -> Check | None:
    if not isinstance(spec, str):
        return None
    if spec.startswith("regex:"):
        return _regex(spec.removeprefix("regex:"))
    if spec in _CHECKS:
        return lambda text, item: _CHECKS[spec](own_part(item.reply_in(text)), item)
    if spec == "length":
        return lambda text, item: len(text)
    return None


def answer_extractor(spec: object) -> Extractor | None:
    """How a built-in scorer reads a text's answer. It is None for a scorer that reads none, such as `contains`."""
    if not isinstance(spec, str):
        return None
    if spec in _EXTRACTORS:
        return lambda text, item: _EXTRACTORS[spec](own_part(item.reply_in(text)), item)
    if spec.startswith("regex:"):
        pattern = _compiled(spec.removeprefix("regex:"))
        if "answer" in pattern.groupindex:
            return lambda text, item: _last_group(pattern, item.reply_in(text))
    return None


# Each check reads the right answers first, so that an unusable one is refused whatever the reply.


def _exact(reply: str, item: Item) -> bool | None:
    answers = expected.texts(item)
    if not reply:
        return None
    said = yes_no.MEANINGS.get(reply.casefold())
    if said is not None and said in (yes_no.MEANINGS.get(answer.casefold()) for answer in answers):
        return True
    return reply in (*answers, *map(expected.short_form, answers), item.letter, *expected.labels(item))


def _contains(reply: str, item: Item) -> bool | None:
    answers = expected.texts(item)
    if not reply:
        return None
    if item.letter and _choice(reply, item):
        return True
    stated = [reply, *(line for _, line in statements(reply))][-1]
    if stated.strip("().* ") in expected.labels(item):
        return True
    return any(_occurs(expected.short_form(answer), reply) for answer in answers)


def _occurs(answer: str, reply: str) -> bool:
    """A number is no part of a longer one. A word begins where a word does, and a short one ends there too."""
    answer, reply = _plain(answer), _plain(reply)
    answer = answer.strip('"') or answer
    if answer in yes_no.MEANINGS:
        return yes_no.meaning_of(reply, answer) == yes_no.MEANINGS[answer]
    before = after = ""
    if answer[:1].isdigit():
        before = r"(?<!\d)(?<!\d[.,/])(?<!(?<![\w)])[-−.])"
    elif answer[:1].isascii() and answer[:1].isalpha():
        before = "(?<![a-z])"
    if answer[-1:].isdigit():
        after = r"(?!\d|[,/]\d|\.0*[1-9])"
    elif re.search(r"\b[a-z]{1,3}$", answer):
        after = "(?![a-z])" if re.search(r"\b[a-z]{1,2}$", answer) else "s?(?![a-z])"
    return re.search(before + re.escape(answer) + after, reply) is not None


def _plain(text: str) -> str:
    """Without letter case, bold type, or differences among spaces and quotation marks."""
    text = unicodedata.normalize("NFKC", text).casefold().translate(str.maketrans("“”‘’", "\"\"''"))
    return " ".join((text.replace("**", "") or text).split())


def _choice(reply: str, item: Item) -> bool | None:
    found = _chosen_letter(reply, item)
    return None if found is None else found in expected.letters(item)


def _number(reply: str, item: Item) -> bool | None:
    answers = expected.numbers(item)
    found = number_in(reply)
    return None if found is None else found in answers


def _math(reply: str, item: Item) -> bool | None:
    answers = expected.expressions(item)
    found = latex.expression_in(reply) if reply else None
    if not found:
        return None
    return any(latex.is_equivalent(found, answer) for answer in answers)


def _whole_reply(reply: str, item: Item) -> str | None:
    return reply or None


def _chosen_letter(reply: str, item: Item) -> str | None:
    """Letters past J are mostly initials and symbols, so they count only where the answer is one."""
    if item.letter and "," in item.letter:
        return ", ".join(letters_in(reply, last=max(item.letter[-1], "J"))) or None
    last = "J" if max(expected.letters(item)) <= "J" else "Z"
    return letter_in(reply, last)


def _number_text(reply: str, item: Item) -> str | None:
    found = number_in(reply)
    return None if found is None else number_text(found)


def _expression_text(reply: str, item: Item) -> str | None:
    found = latex.expression_in(reply) if reply else None
    return latex.expression_text(found) if found else None


_CHECKS = {"exact": _exact, "contains": _contains, "choice": _choice, "number": _number, "math": _math}
_EXTRACTORS = {"exact": _whole_reply, "choice": _chosen_letter, "number": _number_text, "math": _expression_text}


def _regex(source: str) -> Check:
    pattern = _compiled(source)

    def check(text: str, item: Item) -> bool | None:
        reply = item.reply_in(text)
        if "answer" not in pattern.groupindex:
            return pattern.search(reply) is not None
        answers = expected.texts(item)
        found = _last_group(pattern, reply)
        return None if found is None else found in (*answers, item.letter)

    return check


def _compiled(source: str) -> re.Pattern[str]:
    if not source:
        raise InputError("The scorer regex: has no pattern. Write regex:PATTERN.")
    try:
        return re.compile(source)
    except (re.error, OverflowError) as error:
        raise InputError(f"{source!r} is not a regular expression ({error}). Mend the pattern.") from None


def _last_group(pattern: re.Pattern[str], text: str) -> str | None:
    """What the group `answer` holds in the last match."""
    matches = list(pattern.finditer(text))
    if not matches:
        return None
    return (matches[-1]["answer"] or "").strip()
