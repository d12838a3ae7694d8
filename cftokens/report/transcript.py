"""An episode as a transcript. A program sends its whole history with each call, and a reader wants only what is new."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cftokens.records.comparison import Comparison
from cftokens.records.episode import Episode
from cftokens.records.episode_comparison import CallPair, EpisodeComparison
from cftokens.records.trace import Trace
from cftokens.report import layout
from cftokens.text import replies
from cftokens.text.prompt import Message, Prompt

THINKING = "Thinking"
TOOL_CALL = "Tool call"
_ROLES = {"system": "System", "user": "User", "assistant": "Assistant"}


class Entry(NamedTuple):
    label: str
    text: str


#: An entry's label, and its text in pieces. Each piece says whether the other episode has it too.
Marked = tuple[str, list[tuple[str, bool]]]


@dataclass(frozen=True)
class Turn:
    """One call: what the model was newly told, and what it replied."""

    number: int
    trace: Trace
    #: The earlier call whose conversation this one continues.
    follows: int | None
    inputs: list[Entry]
    reply: list[Entry]


@dataclass(frozen=True)
class TurnPair:
    """One call in two episodes. It is None in an episode that did not make the call."""

    factual: Turn | None
    counterfactual: Turn | None
    replies_differ: bool

    @property
    def inputs_differ(self) -> bool:
        return not (self.factual and self.counterfactual and self.factual.inputs == self.counterfactual.inputs)

    @property
    def shared_inputs(self) -> list[Entry]:
        """Those with which both sides begin."""
        if not (self.factual and self.counterfactual):
            return []
        shared = []
        for first, second in zip(self.factual.inputs, self.counterfactual.inputs, strict=False):
            if first != second:
                break
            shared.append(first)
        return shared

    @property
    def comparison(self) -> Comparison | None:
        if not (self.factual and self.counterfactual):
            return None
        return Comparison(self.factual.trace, self.counterfactual.trace)

    def sides(self) -> tuple[list[Marked], list[Marked]]:
        """The rest of each side's inputs, and its reply."""
        start = len(self.shared_inputs)
        first, second = (
            turn.inputs[start:] + turn.reply if turn else [] for turn in (self.factual, self.counterfactual)
        )
        return compared(first, second)


def turns(episode: Episode) -> list[Turn]:
    """The messages are the program's, with the user's changes. A chat template's own additions are left out."""
    prompts = [request.overrides.applied_to(request.question.prompt) for request in episode.requests]
    numbers: dict[tuple[Message, ...], int] = {}
    first_with_system: dict[str, int] = {}
    made: list[Turn] = []
    for number, (prompt, trace) in enumerate(zip(prompts, episode.calls, strict=True)):
        follows = _continued_call(prompt.messages, numbers)
        if follows is None:
            inputs = _opening_inputs(prompt, number, first_with_system)
        else:
            inputs = _further_inputs(prompt, prompts[follows], made[follows])
        made.append(Turn(number, trace, follows, inputs, _reply(trace, prompt)))
        numbers[prompt.messages] = number
    return made


def turn_pairs(comparison: EpisodeComparison) -> tuple[list[TurnPair], list[TurnPair]]:
    """The calls that come before the first difference, in a reply or in what the model was told, and the rest."""
    factual, counterfactual = turns(comparison.factual), turns(comparison.counterfactual)

    def paired(pair: CallPair) -> TurnPair:
        first = None if pair.factual is None else factual[pair.factual]
        second = None if pair.counterfactual is None else counterfactual[pair.counterfactual]
        return TurnPair(first, second, comparison.differs(pair))

    pairs = list(map(paired, comparison.pairs))
    start = next((at for at, pair in enumerate(pairs) if pair.replies_differ or pair.inputs_differ), len(pairs))
    return pairs[:start], pairs[start:]


def compared(first: Sequence[Entry], second: Sequence[Entry]) -> tuple[list[Marked], list[Marked]]:
    """Each entry is compared with the other side's next entry of the same label."""
    left = [(label, [(text, False)]) for label, text in first]
    right = [(label, [(text, False)]) for label, text in second]
    unmatched = list(range(len(second)))
    for at, (label, text) in enumerate(first):
        other = next((place for place in unmatched if second[place].label == label), None)
        if other is not None:
            unmatched.remove(other)
            own, theirs = layout.stretches(text, second[other].text)
            left[at] = (label, own)
            right[other] = (label, theirs)
    return left, right


def unmarked(entries: Sequence[Entry]) -> list[Marked]:
    return [(label, [(text, True)]) for label, text in entries]


def written_reply(reply: str) -> list[Entry]:
    """For a reply that has no trace."""
    split = replies.split_calls(reply)
    return _said(split.content, [call.for_openai("") for call in split.calls])


def _continued_call(messages: tuple[Message, ...], numbers: dict[tuple[Message, ...], int]) -> int | None:
    """The call that held the most of these messages, and was then answered."""
    for length in range(len(messages) - 1, 0, -1):
        if messages[length].role == "assistant" and messages[:length] in numbers:
            return numbers[messages[:length]]
    return None


def _opening_inputs(prompt: Prompt, number: int, first_with_system: dict[str, int]) -> list[Entry]:
    if prompt.raw:
        return [Entry("Prompt", prompt.text)]
    entries = _messages(prompt.messages, prompt)
    if prompt.system:
        first = first_with_system.setdefault(prompt.system, number)
        if first != number:
            entries[0] = Entry("System", f"(as in call {first})")
    if prompt.tools:
        entries.insert(1 if prompt.system else 0, _tools(prompt))
    return entries


def _further_inputs(prompt: Prompt, before: Prompt, answered: Turn) -> list[Entry]:
    echo, *new = prompt.messages[len(before.messages) :]
    entries = [_tools(prompt)] if prompt.tools != before.tools else []
    said = [entry for entry in answered.reply if entry.label != THINKING]
    if _without_spaces(_said(echo.content or "", echo.tool_calls)) != _without_spaces(said):
        entries += _messages([echo], prompt)  # the program has rewritten the reply
    return entries + _messages(new, prompt)


def _without_spaces(entries: list[Entry]) -> str:
    """Frameworks strip a reply, and write its JSON again."""
    return "".join(word for entry in entries for word in entry.text.split())


def _messages(messages: Sequence[Message], prompt: Prompt) -> list[Entry]:
    calls = [call for message in prompt.messages for call in message.tool_calls]
    names = {str(call.get("id")): call.get("function", call).get("name") for call in calls}
    entries = []
    for message in messages:
        label = _ROLES.get(message.role, message.role)
        if message.role == "tool":
            name = names.get(str((message.extra or {}).get("tool_call_id")))
            label = f"Result of {name or 'a tool'}"
        lines = [message.content, *map(layout.tool_call, message.tool_calls)]
        entries.append(Entry(label, "\n".join(filter(None, lines))))
    return entries


def _tools(prompt: Prompt) -> Entry:
    names = [str(tool.get("function", tool).get("name")) for tool in prompt.tools or ()]
    return Entry("Tools", ", ".join(names) or "(none)")


def _reply(trace: Trace, prompt: Prompt) -> list[Entry]:
    """A program that offered no tool gets whatever looks like a call as text."""
    if prompt.raw:
        return _said(trace.text, [])
    thinking = [Entry(THINKING, trace.reasoning)] if trace.reasoning else []
    if prompt.tools and trace.tool_calls:
        return thinking + _said(trace.content, trace.tool_calls)
    return thinking + _said(trace.reply, [])


def _said(content: str, calls: list[dict]) -> list[Entry]:
    words = [Entry("Reply", content)] if content or not calls else []
    return words + [Entry(TOOL_CALL, layout.tool_call(call)) for call in calls]
