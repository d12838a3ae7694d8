"""The words for the calls of an episode, which every transcript uses."""

import shlex
from collections.abc import Sequence

from cftokens.records.changes import quoted
from cftokens.records.episode import Episode
from cftokens.report import phrases
from cftokens.report.transcript import Entry, Turn, TurnPair

_WORDS_LISTED = 5
CALLS = "A call is one request of the program to the model, and calls count from 0."
#: An output that is longer is not quoted in a sentence.
_QUOTED_LENGTH = 80


def program(episode: Episode) -> str:
    return shlex.join(episode.program.command)


def heading(turn: Turn) -> str:
    """Most calls go on from the one before, so only the others say where they belong."""
    if turn.follows is None and turn.number:
        return f"Call {turn.number}, a new conversation"
    if turn.follows is not None and turn.follows != turn.number - 1:
        return f"Call {turn.number}, which goes on from call {turn.follows}"
    return f"Call {turn.number}"


def facts(turn: Turn) -> str:
    trace = turn.trace
    parts = [trace.model.label, phrases.length(trace)]
    if trace.forced:
        parts.append("edited")
    if trace.finish_reason != "stop":
        parts.append(phrases.how_it_ended(trace))
    return " · ".join(parts)


def ending(episode: Episode) -> list[Entry]:
    """What the program printed, and whatever went wrong."""
    entries = [printed(episode.text)]
    if episode.failure:
        entries.append(Entry("Failure", f"The program {episode.failure}."))
    entries += [Entry("Refused request", message) for message in dict.fromkeys(episode.refusals)]
    if episode.stderr:
        entries.append(Entry("Standard error", episode.stderr.rstrip()))
    return entries


def pair_heading(pair: TurnPair) -> str:
    first, second = pair.factual, pair.counterfactual
    if first and second:
        number = "" if first.number == second.number else f" (call {second.number} of the counterfactual)"
        return heading(first) + number + ("" if pair.replies_differ else ": the same reply")
    if first:
        return f"Call {first.number}, which only the factual made"
    assert second
    return f"Call {second.number} of the counterfactual, which the factual did not make"


def alike(pairs: list[TurnPair]) -> str:
    """For the calls before the first difference."""
    if len(pairs) == 1:
        return "Call 0 is the same in both."
    return f"Calls 0 {'and' if len(pairs) == 2 else 'to'} {len(pairs) - 1} are the same in both."


def printed(text: str) -> Entry:
    return Entry("Output", text.rstrip("\n") or "(nothing)")


def output(text: str) -> str:
    text = text.strip()
    if not text:
        return "nothing"
    return quoted(text) if len(text) <= _QUOTED_LENGTH else phrases.count(len(text), "character")


def recorded_words(pairs: Sequence[tuple[str, str]]) -> str:
    if not pairs:
        return ""
    listed = ", ".join(f"{quoted(recorded)} for {quoted(live)}" for live, recorded in pairs[:_WORDS_LISTED])
    more = f", and {len(pairs) - _WORDS_LISTED:,} more" if pairs[_WORDS_LISTED:] else ""
    return f"Some words varied by themselves, so the model was shown those of the recording: {listed}{more}."
