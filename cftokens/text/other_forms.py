"""Other forms of a prompt, for a chat template that would refuse it or leave a part out. Each says the same."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from cftokens.text import tool_turns
from cftokens.text.prompt import Message, Prompt, messages_of

_DESCRIPTION = """You can call these tools:
<tools>
{tools}
</tools>

To call one, reply in this form, and wait for its result:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""
#: Without this, a small model tends to repeat its call for ever.
_AFTER_RESULTS = "If that is enough, answer my question in {form}."


def with_one_system_message(prompt: Prompt) -> Prompt:
    """Those at the start are joined. A later one keeps its place, as the user's."""
    messages = list(prompt.messages)
    while len(messages) > 1 and messages[0].role == messages[1].role == "system":
        messages[:2] = [_joined(messages[:2])]
    if any(message.role == "system" for message in messages[1:]):
        later = (replace(one, role="user") if one.role == "system" else one for one in messages[1:])
        messages = list(_with_user_messages_joined([messages[0], *later]))
    return replace(prompt, messages=tuple(messages))


def with_system_from_the_user(prompt: Prompt) -> Prompt:
    if prompt.system is None or prompt.messages[0].extra:  # its other keys would be lost
        return prompt
    first, *others = prompt.messages
    return replace(prompt, messages=tuple(_with_user_messages_joined([replace(first, role="user"), *others])))


def with_one_call_a_message(prompt: Prompt) -> Prompt:
    """Each call is followed by its own result."""
    messages = []
    waiting = list(prompt.messages)
    while waiting:
        message = waiting.pop(0)
        if len(message.tool_calls) < 2:
            messages.append(message)
            continue
        results = []
        while waiting and waiting[0].role == "tool":
            results.append(waiting.pop(0))
        for number, call in enumerate(message.tool_calls):
            extra = {} if number else message.extra or {}
            messages.append(Message(message.role, "" if number else message.content, extra | {"tool_calls": [call]}))
            own = [result for result in results if _call_id(result) in (None, call.get("id"))]
            if own:
                messages.append(own[0])
                results.remove(own[0])
        messages += results
    return replace(prompt, messages=tuple(messages))


def with_words_before_calls(prompt: Prompt) -> Prompt:
    """The words that came with a call become a message of their own."""
    messages = []
    for message in prompt.messages:
        if message.tool_calls and message.content:
            messages += [Message(message.role, message.content), replace(message, content="")]
        else:
            messages.append(message)
    return replace(prompt, messages=tuple(messages))


def with_tools_in_the_system_message(prompt: Prompt) -> Prompt:
    """Under the keys in which the templates of Phi-4-mini and OLMo 3 look for them."""
    if not prompt.tools:
        return prompt
    listed = json.dumps([tool.get("function", tool) for tool in prompt.tools], ensure_ascii=False)
    system = Message("system", prompt.system or "", {"tools": listed, "functions": listed})
    return replace(prompt, messages=(system, *prompt.messages[prompt.system is not None :]), tools=None)


def with_calls_in_words(prompt: Prompt) -> Prompt:
    """The template can then no longer match results to calls, so they come from the user."""
    if not any(message.tool_calls for message in prompt.messages):
        return prompt
    reported = with_results_from_the_user(prompt)
    written = (tool_turns.with_calls_as_content(message.for_template()) for message in reported.messages)
    without_calls = [{key: value for key, value in one.items() if key != "tool_calls"} for one in written]
    return replace(prompt, messages=messages_of(without_calls))


def with_results_from_the_user(prompt: Prompt, form: str = "plain words") -> Prompt:
    """`form` is that of the reply which is then asked for."""
    return replace(prompt, messages=tuple(_reported(prompt.messages, _AFTER_RESULTS.format(form=form))))


def with_tools_in_words(prompt: Prompt) -> Prompt:
    if not prompt.tools:
        return prompt
    lines = [json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in prompt.tools]
    return replace(with_more_system(prompt, _DESCRIPTION.format(tools="\n".join(lines))), tools=None)


def with_more_system(prompt: Prompt, text: str) -> Prompt:
    return prompt.changed(system=f"{prompt.system}\n\n{text}" if prompt.system else text)


def _reported(messages: Sequence[Message], after_results: str) -> Iterator[Message]:
    """Results that follow each other become one message."""
    calls = [call for message in messages for call in message.tool_calls]
    names = {str(call.get("id")): call.get("function", call).get("name") for call in calls}
    places = {id: number for number, id in enumerate(names)}
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        if not are_results:
            yield from group
            continue
        reports = []
        for result in sorted(group, key=lambda result: places.get(str(_call_id(result)), len(places))):
            name = names.get(str(_call_id(result)))
            tool = f"The tool {name}" if name else "The tool"
            reports.append(f"{tool} returned:\n{result.content}")
        yield Message("user", "\n\n".join([*reports, after_results]))


def _call_id(result: Message) -> object:
    return (result.extra or {}).get("tool_call_id")


def _with_user_messages_joined(messages: Sequence[Message]) -> Iterator[Message]:
    """Many templates insist that the roles take turns."""
    for role, group in groupby(messages, lambda message: message.role):
        in_a_row = list(group)
        yield from [_joined(in_a_row)] if role == "user" else in_a_row


def _joined(messages: Sequence[Message]) -> Message:
    return replace(messages[0], content="\n\n".join(message.content or "" for message in messages))
