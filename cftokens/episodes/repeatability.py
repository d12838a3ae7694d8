"""Whether a program did the same again, for as long as nothing had changed."""

import json

from cftokens.core.changes import change_in_words, quoted
from cftokens.core.episode import Episode
from cftokens.core.episode_results import said
from cftokens.core.question import Question
from cftokens.core.serialization import to_data


def unrepeatable(recorded: Episode, again: Episode) -> str | None:
    """A message that shows the first difference which no change accounts for, if there is one."""
    difference = _first_difference(recorded, again)
    if difference is None:
        return None
    changed = recorded.program.changed_files(again.program)
    if recorded.program.command != again.program.command:
        cause = "The command is not the recorded one"
    elif changed:
        cause = f"{changed[0]} has changed since the recording"
    else:
        cause = "Look for a clock, a random id, or a tool whose result varies"
    return (
        f"The program is not repeatable: before anything had changed, {difference}. {cause}."
        " Later differences may have that cause too."
    )


def _first_difference(recorded: Episode, again: Episode) -> str | None:
    numbers = {request.key: number for number, request in enumerate(recorded.requests)}
    unmatched = dict(numbers)
    for position, (request, trace) in enumerate(zip(again.requests, again.calls, strict=True)):
        number = unmatched.pop(request.key, None)
        if number is None and position >= len(recorded.requests):
            return f"it made a further call, which asks {quoted(request.question.prompt.question[:80])}"
        if number is None:
            return _request_difference(position, recorded.requests[position].question, request.question)
        if recorded.requests[number].question != request.question:
            return _request_difference(number, recorded.requests[number].question, request.question)
        then = recorded.calls[number]
        if said(then) != said(trace) or then.tool_calls != trace.tool_calls:
            return None  # from here on, the program has cause to differ
    if recorded.finish_reason != "exit" or again.finish_reason in ("max_calls", "interrupted"):
        return None
    if recorded.failure != again.failure:
        return f"it {again.failure or 'no longer failed'}"
    if unmatched:
        return f"it left out call {min(unmatched.values())}"
    if recorded.text != again.text:
        return f"its output differed: {change_in_words(recorded.text, again.text)}"
    return None


def _request_difference(number: int, then: Question, now: Question) -> str:
    for place, (old, new) in enumerate(zip(then.prompt.messages, now.prompt.messages, strict=False)):
        if old.content != new.content:
            words = change_in_words(old.content or "", new.content or "")
            return f"call {number} differed in message {place} ({new.role}): {words}"
    old_json, new_json = (json.dumps(to_data(question), ensure_ascii=False) for question in (then, now))
    return f"the request of call {number} differed: {change_in_words(old_json, new_json)}"
