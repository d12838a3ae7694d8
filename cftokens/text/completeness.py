"""The one check that a chat template shows the model every message, tool and call of a prompt."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from itertools import combinations
from typing import Any

from cftokens.base.errors import InputError, brief
from cftokens.text import other_forms
from cftokens.text.prompt import Message, Prompt

#: Gives the template's text for a prompt, or the error with which it refused.
Render = Callable[[Prompt], str | Exception]

#: It marks the words that came with a call, which a template may leave out.
_WORDS = "qzcfwordsqz"
#: In the order in which they are applied. Those that keep more of the template's own form come first.
_FORMS = (
    other_forms.with_one_system_message,
    other_forms.with_one_call_a_message,
    other_forms.with_words_before_calls,
    other_forms.with_tools_in_the_system_message,
    other_forms.with_results_from_the_user,
    other_forms.with_calls_in_words,
    other_forms.with_tools_in_words,
    other_forms.with_system_from_the_user,
)


def shown_whole(prompt: Prompt, render: Render) -> Prompt:
    """The prompt, with the fewest changes of form after which the template shows all of it."""
    if len(prompt.messages) == 1 and prompt.messages[0].role == "user" and not prompt.tools:
        return prompt
    fault = _fault(prompt, render)
    if fault is None:
        return prompt
    if prompt.system and not _takes_system(prompt, render):
        raise InputError("This model's chat template takes no system prompt. Put that text in the user's message.")
    forms = [form for form in _FORMS if form(prompt) != prompt or (prompt.tools and form is _FORMS[-1])]
    for count in range(1, len(forms) + 1):
        for chosen in combinations(forms, count):
            changed = reduce(lambda so_far, form: form(so_far), chosen, prompt)
            if _fault(changed, render) is None:
                return changed
    raise InputError(fault)


def refusal(error: Exception) -> str:
    return f"The model's chat template refused the messages ({brief(error)}). Change them, or use --raw."


def _takes_system(prompt: Prompt, render: Render) -> bool:
    """It gets the benefit of the doubt if it refuses even a lone question."""
    question = replace(prompt, messages=(Message("user", "Hi"),), tools=None)
    return _fault(question.changed(system="Be brief."), render) is None or _fault(question, render) is not None


def _fault(prompt: Prompt, render: Render) -> str | None:
    """Templates trim and escape what they show. So each part gets a mark of plain letters, which is looked for."""
    parts: dict[str, str] = {}

    def marked(text: object, part: str) -> str:
        mark = f"qzcfpart{len(parts)}qz"
        parts[mark] = part
        return f"{text}{mark}"

    def with_marked_name(function: dict[str, Any], kind: str) -> dict[str, Any]:
        if isinstance(function.get("function"), dict):
            return function | {"function": with_marked_name(function["function"], kind)}
        if "name" not in function:  # such as a tool that is built into the model
            return function
        return function | {"name": marked(function["name"], f"{kind} {function['name']!r}")}

    messages = []
    for message in prompt.messages:
        if message.tool_calls:
            message = replace(message, content=message.content and message.content + _WORDS)
            calls = [with_marked_name(call, "the call of") for call in message.tool_calls]
            message = replace(message, extra=(message.extra or {}) | {"tool_calls": calls})
        elif message.content:
            message = replace(message, content=marked(message.content, f"a message of the role {message.role!r}"))
        if message.role == "system" and message.extra and "tools" in message.extra:
            listed = marked(message.extra["tools"], "the tools")
            message = replace(message, extra=message.extra | {"tools": listed, "functions": listed})
        messages.append(message)
    last_mark = next(reversed(parts), None)
    tools = prompt.tools and [with_marked_name(tool, "the tool") for tool in prompt.tools]

    text = render(replace(prompt, messages=tuple(messages), tools=tools))
    if isinstance(text, Exception):
        return refusal(text)
    for mark, part in parts.items():
        if mark not in text:
            return f"This model's chat template drops {part}. Put it in a user's message, or use another template."
    if prompt.messages[-1].role == "tool" and last_mark and _WORDS in text.rpartition(last_mark)[2]:
        return "This model's chat template puts a call's words after its result. Leave those words out."
    return None
