"""Cutting a prompt into parts, and taking one of them out.

A part is one sentence. If there are too many sentences, a part is several neighbours: a line, a paragraph, a message
or some messages.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from cftokens.text.prompt import Message, Prompt

# How strongly a sentence is set apart from the one before it.
_SENTENCE, _LINE, _PARAGRAPH, _MESSAGE = range(4)

#: It matches the space after a sentence. Chinese and Japanese put none there.
_GAP = re.compile(r"""\s+|(?<=[。！？])(?![。！？」』）”])""")
_ENDS_SENTENCE = re.compile(r"""[.!?…؟।。！？]["'”’»」』）)\]*]*$""")
#: A full stop that ends no sentence: after a title, an initial, or the number of an item in a list.
_ABBREVIATION = re.compile(r"(\b(Mr|Mrs|Ms|Dr|Prof|St|Mt|No|vs|e\.g|i\.e|[A-Z])|^\W*\d+)\.$")
_LOOK_BACK = 12  # characters, which is enough for both patterns


@dataclass(frozen=True)
class Sentence:
    #: The number of its message, and where it lies in that message's content.
    message: int
    start: int
    stop: int
    #: What kind of break comes before it.
    break_before: int


Part = Sequence[Sentence]


def sentences_of(prompt: Prompt) -> list[Sentence]:
    sentences: list[Sentence] = []
    for number, message in enumerate(prompt.messages):
        sentences += _sentences_in(message.content or "", number)
    return sentences


def _sentences_in(content: str, message: int) -> Iterator[Sentence]:
    start = len(content) - len(content.lstrip())
    end = len(content.rstrip())
    break_before = _MESSAGE
    for gap in _GAP.finditer(content, start, end):
        line_breaks = gap[0].count("\n")
        last_words = content[max(start, gap.start() - _LOOK_BACK) : gap.start()]
        is_over = _ENDS_SENTENCE.search(last_words) and not _ABBREVIATION.search(last_words)
        if (line_breaks or is_over) and gap.end() < end:
            yield Sentence(message, start, gap.start(), break_before)
            start = gap.end()
            break_before = (_SENTENCE, _LINE, _PARAGRAPH)[min(line_breaks, 2)]
    if start < end:
        yield Sentence(message, start, end, break_before)


def group(sentences: Part, most: int) -> list[Part]:
    """At most so many parts. The prompt is cut between messages first, then between paragraphs, and so on."""
    if len(sentences) <= most:
        return [[sentence] for sentence in sentences]

    def need_to_cut(part: Part) -> tuple[int, int]:
        return _strongest_break(part), sum(sentence.stop - sentence.start for sentence in part)

    parts = [sentences]
    needs = [need_to_cut(sentences)]
    while len(parts) < most:
        at = needs.index(max(needs))
        halves = _halves(parts[at])
        parts[at : at + 1] = halves
        needs[at : at + 1] = map(need_to_cut, halves)
    return parts


def _strongest_break(part: Part) -> int:
    return max((sentence.break_before for sentence in part[1:]), default=-1)


def _halves(part: Part) -> list[Part]:
    """Of the strongest breaks, the one nearest the middle divides them."""
    strongest = _strongest_break(part)
    places = [at for at in range(1, len(part)) if part[at].break_before == strongest]
    cut = min(places, key=lambda at: abs(at - len(part) / 2))
    return [part[:cut], part[cut:]]


def text_of(prompt: Prompt, part: Part) -> str:
    pieces = [(prompt.messages[number].content or "")[start:stop] for number, start, stop in _spans(part)]
    return "\n\n".join(pieces)


def without(prompt: Prompt, part: Part, drops_empty: bool) -> Prompt:
    """The prompt less one part. With `drops_empty`, a message that has nothing left goes too, where it can."""
    messages: dict[int, Message] = dict(enumerate(prompt.messages))
    for number, start, stop in _spans(part):
        message = messages[number]
        rest = _cut_out(message.content or "", start, stop)
        # The model replies to the last message, and a tool's call and its result belong together.
        is_needed = number == len(prompt.messages) - 1 or message.role == "tool" or bool(message.extra)
        if drops_empty and not rest.strip() and not is_needed:
            del messages[number]
        else:
            messages[number] = replace(message, content=rest)
    return replace(prompt, messages=tuple(messages.values()))


def _spans(part: Part) -> Iterator[tuple[int, int, int]]:
    """For each message that the part reaches into: its number, and where the part starts and stops in it."""
    for number, of_one_message in groupby(part, lambda sentence: sentence.message):
        sentences = list(of_one_message)
        yield number, sentences[0].start, sentences[-1].stop


def _cut_out(content: str, start: int, stop: int) -> str:
    """Of the spaces on either side, the one with more line breaks stays, so that paragraphs do not run together."""
    before = content[:start].rstrip()
    after = content[stop:].lstrip()
    space_before = content[len(before) : start]
    space_after = content[stop : len(content) - len(after)]
    if not before:
        return space_before + after
    if not after:
        return before + space_after
    return before + max(space_before, space_after, key=lambda space: space.count("\n")) + after
