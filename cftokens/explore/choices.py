"""What can be written in a token's place."""

from dataclasses import dataclass

from cftokens.base.errors import InputError
from cftokens.explore.tree import Branch
from cftokens.records.trace import Rival, Trace


@dataclass(frozen=True)
class Choice:
    #: The text that would go, and the offset at which it stands.
    old: str
    at: int
    #: Each rival, and the text that forces it if there is one.
    rivals: list[tuple[Rival, str | None]]


def choice_at(trace: Trace, branch: Branch, number: int) -> Choice:
    if not 0 <= number < len(trace.steps):
        raise InputError(f"This branch has no token {number}. Reload the page.")
    first, last = _whole_characters(trace, number)

    def text_of(rival: Rival) -> str | None:
        if rival.token_id in branch.not_text or first != number:
            return None
        return rival.text.removeprefix(" ") if branch.strips_space and number == 0 else rival.text

    start, stop = trace.offsets[first], trace.offsets[last + 1]
    return Choice(trace.text[start:stop], start, [(rival, text_of(rival)) for rival in trace.steps[number].rivals])


def _whole_characters(trace: Trace, number: int) -> tuple[int, int]:
    """The first and last of the steps that share a character with this one."""
    first = last = number
    while first and trace.steps[first - 1].partial:
        first -= 1
    while last + 1 < len(trace.steps) and trace.steps[last].partial:
        last += 1
    return first, last
