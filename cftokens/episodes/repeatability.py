"""Whether a program did the same again, for as long as nothing had changed."""

import json

from cftokens.base.serialization import to_data
from cftokens.records.changes import change_in_words, quoted
from cftokens.records.episode import Episode
from cftokens.records.episode_comparison import said
from cftokens.records.question import Question
from cftokens.records.trace import Trace
from cftokens.text.numbered_words import without_numbers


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
    elif recorded.abandoned:
        cause = f"In the recording it did not wait for the reply to call {recorded.abandoned[0]}"
    else:
        cause = "Look for a random choice, or a tool whose result varies"
    return (
        f"The program is not repeatable: before anything had changed, {difference}. {cause}."
        " Later differences may have that cause too."
    )


def _first_difference(recorded: Episode, again: Episode) -> str | None:
    if again.changes and set(again.refusals) != set(recorded.refusals):
        return None  # the change may be why a request was refused, or no longer was
    was_stopped = recorded.finish_reason != "exit"
    unmatched = {request.key: number for number, request in enumerate(recorded.requests)}
    for request, trace in zip(again.requests, again.calls, strict=True):
        question = request.question
        if not unmatched:
            return (
                None if was_stopped else f"it made a further call, which asks {quoted(question.prompt.question[:80])}"
            )
        number = unmatched.pop(request.key) if request.key in unmatched else min(unmatched.values())
        if recorded.requests[number].question != question:
            return _request_difference(number, recorded.requests[number].question, question)
        if _seen_by_program(recorded.calls[number], question) != _seen_by_program(trace, question):
            return None  # from here on, the program has cause to differ
    has_less_time = again.finish_reason == "timeout" and again.program.timeout < recorded.program.timeout
    if was_stopped or has_less_time or again.finish_reason in ("max_calls", "interrupted"):
        return None
    if recorded.failure != again.failure:
        return f"it {again.failure or 'no longer failed'}"
    if unmatched:
        return f"it left out call {min(unmatched.values())}"
    is_log = "\n" in recorded.text.strip()  # in which a framework prints how long each step took
    if recorded.text != again.text and not (is_log and without_numbers(recorded.text) == without_numbers(again.text)):
        return f"its output differed: {change_in_words(recorded.text, again.text)}"
    return None


def _seen_by_program(trace: Trace, question: Question) -> tuple:
    """Beside the reply, a response has its counts of tokens, and log-probabilities if they were asked for."""
    counts = trace.token_counts
    logprobs = None if question.top_logprobs is None else [step.logprob for step in trace.steps]
    return said(trace), trace.tool_calls, counts, logprobs


def _request_difference(number: int, then: Question, now: Question) -> str:
    for place, (old, new) in enumerate(zip(then.prompt.messages, now.prompt.messages, strict=False)):
        if old.content != new.content:
            words = change_in_words(old.content or "", new.content or "")
            return f"call {number} differed in message {place} ({new.role}): {words}"
    old_json, new_json = (json.dumps(to_data(question), ensure_ascii=False) for question in (then, now))
    return f"the request of call {number} differed: {change_in_words(old_json, new_json)}"
