"""The option that a text chooses, by its letter."""

import re
import unicodedata

from cftokens.scoring.answers import boxes, statements

_NO_WORD_BEFORE, _NO_WORD_AFTER = r"(?<![A-Za-zÀ-ɏ\d'’\\°])", r"(?![A-Za-zÀ-ɏ\d'’])"
_MARKUP = r"""(?:[\s:*_(\[{$"'“（【]|\\[(\[]|\\(?:text|math)(?:bf|rm)?\b|\\boxed){0,12}"""
_CLOSING = r"""(?:[\s*_)\]}$"'”）】]|\\[)\]]){0,8}"""
_LETTER = rf"{_NO_WORD_BEFORE}([A-Z]){_NO_WORD_AFTER}"
_NAMED = re.compile(rf"{_MARKUP}(?i:(?:option|choice|letter) {_MARKUP})?(?:{_LETTER}|([a-z])(?=[)}}]|\.?$))")
_HEDGE = re.compile(rf"{_CLOSING}(?:or|and|/|,|或|和){_MARKUP}(?i:option {_MARKUP})?{_LETTER}(?!{_CLOSING}[a-z])")
_CHOSEN = re.compile(
    r"(?i:(?<!other )(?<!wrong )(?<!incorrect )\b(?:option|choice|letter) (?:is|would be)\b"
    r"|\b(?:correct|right|best) (?:option|choice)[*_]{0,2}:|\bI(?: would|'d| will)? (?:choose|pick|select|go with)\b)"
    r"|正[确確]的?[选選][项項][是为為]|(?<!不)(?:选择|選擇|选|選)(?![项項])"
)
_PRAISED = re.compile(rf"(?<!nor ){_LETTER}{_CLOSING}(?:is (?:the )?(?:correct|right|best|answer)|fits best|正确)")
_LEADING = re.compile(rf"{_MARKUP}([A-Za-z])(?:[)\]:*_}}\n）。]|\\\)|\.(?!\w)|$)")
# A and I are also words: "A cat", "I think".
_WORD = re.compile(r"A (?!(?:is|was|because|since|and|or|as|but|which|not)\b)[a-z]|I (?!(?:is|because|since)\b)[a-z]")


def letter_in(text: str, last: str = "J") -> str | None:
    """The letter last called the answer, else the one that opens the text, else the one that it leaves no doubt of."""
    text = unicodedata.normalize("NFKC", text)  # full-width, circled and bold letters become plain ones
    declared = [letter for letter in _declared(text) if letter <= last]
    if declared:
        return declared[-1] or None
    praised = [letter for letter in _PRAISED.findall(text) if letter <= last]
    if praised:
        return praised[-1]
    return _opening_letter(text, last) or _lone_letter(text, last)


def letters_in(text: str, last: str) -> list[str]:
    """Where several options are right: the letters last boxed or called the answer, else all that stand alone."""
    text = unicodedata.normalize("NFKC", text)
    stated = [(phrase.start(), line) for phrase, line in statements(text) if phrase[0] != "A:"]
    boxed = list(boxes(text))
    if boxed:
        stated.append((boxed[-1][0], " ".join(content for _, content in boxed)))
    for _, part in [*sorted(stated, reverse=True), (0, text)]:
        # "ACD" is three letters. A word in capitals is rarely in the alphabet's order.
        groups = re.finditer(rf"{_NO_WORD_BEFORE}[A-{last}]+{_NO_WORD_AFTER}", part)
        found = [one[0] for one in groups if list(one[0]) == sorted(set(one[0])) and not _is_word(part, one.start())]
        if found:
            return sorted(set("".join(found)))
    return []


def _declared(text: str) -> list[str]:
    """The letters that are boxed, called the answer or chosen, in order. Two that are offered together give ""."""
    found = []
    for at, content in boxes(text):
        if not re.search(r"[=+^<>]", content):
            found.append((at, _named(content, opens_sentence=False)))
    for phrase, line in statements(text):
        if phrase[0] != "A:":
            found.append((phrase.start(), _named(line, opens_sentence=":" in phrase[0])))
    for phrase in _CHOSEN.finditer(text):
        found.append((phrase.start(), _named(text[phrase.end() : phrase.end() + 80], opens_sentence=False)))
    found.sort(key=lambda pair: pair[0])
    return [letter for _, letter in found if letter is not None]


def _opening_letter(text: str, last: str) -> str | None:
    leading = _LEADING.match(text)
    if not leading:
        return None
    letter = leading[1].upper()
    lists_options = letter == "A" and re.search(rf"\n{_MARKUP}B[.):]", text)
    return None if letter > last or lists_options else letter


def _lone_letter(text: str, last: str) -> str | None:
    """The only letter that stands alone, or else the one that ends the text."""
    lone = [found for found in re.finditer(_LETTER, text) if found[1] <= last and not _is_word(text, found.start())]
    if not lone:
        return None
    if len({found[1] for found in lone}) == 1:
        return lone[-1][1]
    ends_text = re.fullmatch(rf"{_CLOSING}[.!。]?{_CLOSING}", text[lone[-1].end() :])
    is_hedged = _HEDGE.match(text, lone[-2].end())
    return lone[-1][1] if ends_text and not is_hedged else None


def _named(rest: str, opens_sentence: bool) -> str | None:
    """The letter that `rest` begins with. It is empty if a second is offered beside it."""
    found = _NAMED.match(rest)
    if not found or (found[1] and (opens_sentence or found[1] == "I") and _is_word(rest, found.start(1))):
        return None
    return "" if _HEDGE.match(rest, found.end()) else (found[1] or found[2]).upper()


def _is_word(text: str, at: int) -> bool:
    return bool(_WORD.match(text, at)) and not text[max(at - 7, 0) : at].lower().endswith(("option ", "choice "))
