"""Whether a text says yes or no. Files write these answers as true and false too, and so do models."""

import re

from cftokens.scoring.answers import statements

#: What each word means.
MEANINGS = {"yes": True, "true": True, "no": False, "false": False}

_WORD = re.compile(r"\b(not )?(yes|no|true|false)\b")
_OPENING = re.compile(r"\W*(yes|no|true|false)\s*(?:[^\w\s]|$)")


def meaning_of(text: str, answer: str) -> bool | None:
    """The word that is called the answer, else one that opens the text, else the first of the answer's own kind.

    Both are in lower case. So "yes, and no exception applies" says yes, and "no factor exists, so true" says true.
    """
    for _, line in reversed(list(statements(text))):
        if found := _WORD.search(line):
            return _meaning(found)
    if opening := _OPENING.match(text):
        return MEANINGS[opening[1]]
    kind = ("yes", "no") if answer in ("yes", "no") else ("true", "false")
    return next((_meaning(found) for found in _WORD.finditer(text) if found[2] in kind), None)


def _meaning(word: re.Match[str]) -> bool:
    is_denied = bool(word[1])
    return MEANINGS[word[2]] != is_denied
