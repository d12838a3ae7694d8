"""Where a text gives its answer: in a box, after "the answer is", and before any question that it goes on to invent."""

import re
from collections.abc import Iterator

_HEADING = (
    r"[*#\s]{0,6}(?:(?:Question|Problem|Exercise|Q|Human|User|问题|問題)[ ]?\d{0,3}[*]{0,2}[ ]?[:：]"
    r"|(?:Question|Problem|Exercise) \d{1,3}\.(?!\d)|\[Question\])"
)
_NEW_QUESTION = re.compile(rf"\n{_HEADING}|(?<=[.!]) (?-i:Question):", re.IGNORECASE)
_REPEATED_QUESTION = re.compile(_HEADING, re.IGNORECASE)
_PREAMBLE = re.compile(r"(?:let['’ ]|sure|ok|here|to solve|first|given|we )[^=]*|.*:\s*", re.IGNORECASE | re.DOTALL)
_BARE_QUESTION = re.compile(
    r"\n\n(?![*_]{0,2}(?:Wait|But|Hmm|However|Is th|Does th|Let|Why|Or|So|Check)[a-z]*\b)"
    r"(?:[^\n]{0,1000}[?？]|(?:Find|Compute|Evaluate|Solve|Simplify|Calculate|Determine) )"
)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_LONGEST_BOX = 2000
_STATED = re.compile(
    # As in GSM8K's answers, and in its example solutions. With words after it, #### is a heading.
    r"(?<!#)####(?!#|[ *]*(?:[^\W\d]{2}|\d+[.)] +\S|\d+\.\d+ +[A-Z]))|^A:(?=[^\n]*\s*\Z)|<answer>"
    r"""|\b(?i:answer)\b[*_" ]{0,4}(?:(?i:(?:to (?:[\w-]+ ){1,5})?(?:is|would be|should be))\b[*_ ]{0,4}:?|[:=])"""
    r"|答案(?:[是为為][:：]?|[:：])|答[:：]|答えは",
    re.MULTILINE,
)
_OPENING = re.compile(r"""(?:[*_\s"]|\\\[\s|\$\$\s)*""")


def own_part(text: str) -> str:
    """A base model that has answered goes on with further questions. A chat model may first restate the one asked."""
    text = text.strip()
    declared = [at for at, _ in boxes(text)] + list(_ends_of_answers(text))
    answered = 1 if re.match(r"[A-Z]\n", text) else min(declared, default=len(text))
    repeated = _REPEATED_QUESTION.match(text)
    found = _NEW_QUESTION.search(text, repeated.end() if repeated else 0)
    if (
        found
        and found.start() < answered
        and (re.search(r"[*#]", found[0]) or _PREAMBLE.fullmatch(text, 0, found.start()))
    ):
        found = _NEW_QUESTION.search(text, found.end())
    ends = (one.start() for one in (found, _BARE_QUESTION.search(text, answered)) if one)
    return text[: min(ends, default=None)].rstrip()


def _ends_of_answers(text: str) -> Iterator[int]:
    """The heading "Answer:" may only open the working, so it counts where little follows on its line."""
    for phrase, line in statements(text):
        if not phrase[0].endswith(":") or (len(line.split()) < 5 and re.search(r"\d|\b[A-Z]\b", line)):
            yield text.index(line, phrase.end()) + len(line)


def boxes(text: str) -> Iterator[tuple[int, str]]:
    """Where each \\boxed{...} stands, and what it holds."""
    for box in _BOX.finditer(text):
        depth = 1
        for brace in _BRACE.finditer(text, box.end(), box.end() + _LONGEST_BOX):
            if brace[0] == "{":
                depth += 1
            elif brace[0] == "}":
                depth -= 1
            if depth == 0:
                yield box.start(), text[box.end() : brace.start()]
                break


def statements(text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Each phrase that announces an answer, and the line that follows it."""
    for found in _STATED.finditer(text):
        rest = _OPENING.sub("", text[found.end() : found.end() + 400], count=1)
        yield found, re.split(r"\n|</answer>", rest)[0]
