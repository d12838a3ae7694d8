"""Where a text gives its answer: in a box, after "the answer is", and before any question that it goes on to invent."""

import re
from collections.abc import Iterator

_HEADING = r"[*#\s]{0,6}(?:Question|Problem|Exercise|Q|问题|問題)[ ]?\d{0,3}[*]{0,2}[ ]?[:：]"
_NEW_QUESTION = re.compile(rf"\n{_HEADING}", re.IGNORECASE)
_REPEATED_QUESTION = re.compile(_HEADING, re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_LONGEST_BOX = 2000
_STATED = re.compile(
    r"(?<!#)####(?!#)|^A:(?=[^\n]*\s*\Z)"  # as in GSM8K's answers, and in its example solutions
    r"|\b(?i:answer)\b[*_ ]{0,4}(?:(?i:(?:to \w+ \w+ )?(?:is|would be|should be))\b[*_ ]{0,4}:?|[:=])"
    r"|答案(?:[是为為][:：]?|[:：])|答[:：]|答えは",
    re.MULTILINE,
)


def own_part(text: str) -> str:
    """A base model that has answered goes on with further questions. One that opens the text is the one asked."""
    text = text.strip()
    repeated = _REPEATED_QUESTION.match(text)
    found = _NEW_QUESTION.search(text, repeated.end() if repeated else 0)
    return text[: found.start()].rstrip() if found else text


def boxes(text: str) -> Iterator[tuple[int, str]]:
    """Where each \\boxed{...} stands, and what it holds."""
    for box in _BOX.finditer(text):
        depth = 1
        for brace in _BRACE.finditer(text, box.end(), box.end() + _LONGEST_BOX):
            if not (depth := depth + (brace[0] == "{") - (brace[0] == "}")):
                yield box.start(), text[box.end() : brace.start()]
                break


def statements(text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Each phrase that announces an answer, and the line that follows it."""
    for found in _STATED.finditer(text):
        yield found, text[found.end() : found.end() + 400].lstrip("*_ \t\n").partition("\n")[0]
