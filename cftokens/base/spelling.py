"""A message names an option as `--name`. Each front end spells that as its own users write it."""

import re
from collections.abc import Callable

#: From an option's keyword, and any value that follows it, to the words for both. None leaves them as they are.
Speller = Callable[[str, str], str | None]

_QUOTED = r"""(?<!\w)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`"""
_CHOICE = "plain|speculative|power|step|clock|stream|coupled|rejection"
_VALUE = rf"\d+(?:\.\d+)?(?![\w:/]|[ ,]\d)|(?:{_CHOICE})\b|{_QUOTED}"
#: What stands in quotes is the user's own text, or a whole command, and is passed over.
_QUOTE_OR_OPTION = re.compile(rf"{_QUOTED}|(?<![^\s(])--(?P<name>[a-z][a-z\d-]*)(?: (?P<value>{_VALUE}))?")


def flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-").replace("-options", "-option")


def spelled(message: str, speller: Speller) -> str:
    """Lines after the first quote another program, and stay as they are."""

    def words(found: re.Match[str]) -> str:
        if found["name"] is None:
            return found[0]
        keyword = found["name"].replace("-option", "-options").replace("-", "_")
        return speller(keyword, found["value"] or "") or found[0]

    first, newline, rest = message.partition("\n")
    return _QUOTE_OR_OPTION.sub(words, first) + newline + rest


def as_keyword(keyword: str, value: str) -> str:
    if not value:
        return f"`{keyword}`"
    return f"`{keyword}={value!r}`" if value.isalpha() else f"`{keyword}={value}`"
