"""A built-in scorer is tried on a file's own answers, before any model loads."""

import random
import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from cftokens.base.errors import InputError
from cftokens.datasets.items import Item
from cftokens.scoring import expected
from cftokens.scoring.numbers import Value, expected_number
from cftokens.scoring.scorers import built_in
from cftokens.scoring.yes_no import MEANINGS

_TRIED = 40
#: Any large file has a few odd records. They lower every arm's score alike.
_SHARE_ALLOWED = 0.05
#: Answers that repeat so often are classes. Any two of those differ, even "toxic" and "non-toxic".
_RECORDS_A_CLASS = 4
_MOST_WORDS = 30  # a longer answer is an explanation, which no reply holds word for word

_REPLIES = {
    "exact": ["{}"],
    "contains": ["That is a good question. The answer is {}."],
    "choice": ["{}", "The answer is {}."],
    "number": ["The answer is {}.", "So we get \\boxed{{{}}}."],
    "math": ["So we get $\\boxed{{{}}}$."],
}
_WITH_UNIT = re.compile(r"[$€£]?(-?\d[\d,]*(?:\.\d+)?) ?(?:%|°[CF]?| [a-zA-Z][a-zA-Z/²³^\d]*(?: [a-z]+)?)")
_SEPARATOR = re.compile(r"\s*(?:;|\|\|?|\[OR\])\s*")


@dataclass(frozen=True)
class _Mistake:
    item: Item
    reply: str
    is_right: bool


def try_scorer(name: str | None, items: Sequence[Item]) -> None:
    """Refuse the file if right replies would score 0, or wrong ones 1."""
    if name not in _REPLIES:
        return
    tried = random.Random(0).sample(list(items), min(len(items), _TRIED))
    others = [*tried[1:], *tried[:1]]
    are_classes = len({_answer(name, item).casefold() for item in tried}) <= len(tried) / _RECORDS_A_CLASS
    pairs = zip(tried, others, strict=True)
    mistakes = [next(_mistakes(name, item, other, are_classes), None) for item, other in pairs]
    found = [mistake for mistake in mistakes if mistake]
    if len(found) > _SHARE_ALLOWED * len(tried):
        first = found[0]
        outcome = "0 to the right reply" if first.is_right else "1 to the wrong reply"
        raise InputError(
            f"The scorer {name} misjudges {len(found)} of {len(tried)} records that were tried. Prompt"
            f" {first.item.id!r} has the answer {reprlib.repr(first.item.answer)}, and it gives {outcome}"
            f" {first.reply[:120]!r}. Choose another --scorer or --answer-column, or write several answers as a list."
        )


def _mistakes(name: str, item: Item, other: Item, are_classes: bool) -> Iterator[_Mistake]:
    check = built_in(name)
    assert check
    own, wrong = _answer(name, item), _answer(name, other)
    for form in _REPLIES[name]:
        for answer in _spellings(name, own):
            if not check(form.format(answer), item):
                yield _Mistake(item, form.format(answer), is_right=True)
        if _is_wrong(name, wrong, item, are_classes) and check(form.format(wrong), item):
            yield _Mistake(item, form.format(wrong), is_right=False)


def _answer(name: str, item: Item) -> str:
    if name == "choice":
        return expected.letters(item)[0]
    if name in ("number", "math"):
        return expected.short_form(expected.expressions(item)[0]).strip("$")
    return item.letter or min(map(expected.short_form, expected.texts(item)), key=len)


def _spellings(name: str, answer: str) -> Iterator[str]:
    """The answer itself, and other ways in which a model that knew it would write it."""
    yield answer
    if name in ("exact", "contains"):
        parts = _SEPARATOR.split(answer)
        longest = 5 if name == "exact" else _MOST_WORDS
        if len(parts) > 1 and all(
            0 < len(part.split()) <= longest and not re.search(r"[=(){}]", part) for part in parts
        ):
            yield parts[0]
    if name == "contains":
        if len(answer.split()) > _MOST_WORDS:
            yield " ".join(answer.split()[:_MOST_WORDS])
        if with_unit := _WITH_UNIT.fullmatch(answer):
            yield with_unit[1]
    if name == "math" and (number := re.fullmatch(r"(-?\d+\.\d+)[eE]\+?(-?\d+)", answer)):
        yield rf"{number[1]} \times 10^{{{int(number[2])}}}"


def _is_wrong(name: str, answer: str, item: Item, are_classes: bool) -> bool:
    """Whether another record's answer is surely none of this one's."""
    if name == "choice" or (item.letter and name in ("exact", "contains")):
        return answer not in expected.letters(item)
    if answer in expected.labels(item):
        return False
    if name in ("number", "math"):
        wrong, *right = (expected_number(expected.short_form(one)) for one in (answer, *expected.expressions(item)))
        return all(_are_far_apart(wrong, one) for one in right)
    if are_classes or answer.casefold() in MEANINGS:
        return _class_of(answer) not in map(_class_of, expected.texts(item))
    words = set(re.findall(r"\w+", answer.casefold()))
    return not any(_shares_a_word(expected.short_form(one), words) for one in expected.texts(item))


def _class_of(answer: str) -> str | bool:
    words = " ".join(re.findall(r"\w+", expected.short_form(answer).casefold()))
    return MEANINGS.get(words, words)


def _are_far_apart(a: Value | None, b: Value | None) -> bool:
    """A share may be written as a percentage."""
    if not (isinstance(a, Fraction) and isinstance(b, Fraction)):
        return False
    return all(1000 * abs(x - y) > abs(x + y) for x, y in ((a, b), (100 * a, b), (a, 100 * b)))


def _shares_a_word(answer: str, words: set[str]) -> bool:
    own = re.findall(r"\w+", answer.casefold())
    return not own or any(one == word or (one in word and not one.isdecimal()) for one in own for word in words)
