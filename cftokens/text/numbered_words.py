"""Words that hold a digit, such as a time or an id. They are what varies in a program that otherwise repeats."""

import re
from collections.abc import Mapping

#: A time or a UUID is one word. An escaped line break is no part of the word after it.
_WORD = re.compile(r"(\\[nrt]|\w+(?:[-:.+]\w+)*)")
_DIGIT = re.compile(r"\d")
#: A framework's log is padded to the width of its lines, and has commas in large numbers.
_LAYOUT = re.compile(r"[\s\u2500-\u257f]+|(?<=\d),(?=\d{3})")


def differing_words(first: str, second: str) -> list[tuple[str, str]] | None:
    """The pairs of words in which two texts differ. None unless they differ only in words that hold a digit."""
    if first == second:
        return []
    a, b = _WORD.split(first), _WORD.split(second)
    if a[::2] != b[::2]:
        return None
    pairs = [(x, y) for x, y in zip(a[1::2], b[1::2], strict=True) if x != y]
    return pairs if all(_DIGIT.search(x + y) for x, y in pairs) else None


def with_words(text: str, replacements: Mapping[str, str]) -> str:
    return _WORD.sub(lambda found: replacements.get(found[0], found[0]), text) if replacements else text


def without_numbers(text: str) -> str:
    """For telling whether two texts are alike but for such words."""
    tidy = _LAYOUT.sub(lambda found: "" if found[0] == "," else " ", text)
    return _WORD.sub(lambda found: "0" if _DIGIT.search(found[0]) else found[0], tidy)
