"""What a model must be told about tools, where its chat template does not tell it. SmolLM2's ignores them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from cftokens.text.chat_template import call_format
from cftokens.text.prompt import Message, Prompt
from cftokens.text.table import TokenTable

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
#: A model that does not know the format wants to answer in words. The grammar forbids that, so it calls a tool again.
_FORMAT = "When you need no tool, answer in JSON that fits this schema:\n{schema}"


def with_tools_in_words(prompt: Prompt, table: TokenTable, schema: str | None) -> Prompt:
    """`schema` is that of the reply, if it must be JSON.

    If the template ignores tools, the system message lists them, and the user reports their results.
    """
    if prompt.tools and schema:
        prompt = _with_more_system(prompt, _FORMAT.format(schema=schema))
    if prompt.raw or call_format(table) is not None:
        return prompt
    after_results = _AFTER_RESULTS.format(form="JSON" if schema else "plain words")
    prompt = replace(prompt, messages=tuple(_with_results_from_the_user(prompt.messages, after_results)))
    if not prompt.tools:
        return prompt
    lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in prompt.tools]
    return replace(_with_more_system(prompt, _DESCRIPTION.format(tools="\n".join(lines))), tools=None)


def _with_more_system(prompt: Prompt, text: str) -> Prompt:
    return prompt.changed(system=f"{prompt.system}\n\n{text}" if prompt.system else text)


def _with_results_from_the_user(messages: Sequence[Message], after_results: str) -> Iterator[Message]:
    """Such a model has never seen the role `tool`. Results that follow each other become one message."""
    calls = [call for message in messages for call in message.tool_calls]
    names = {str(call.get("id")): call.get("function", call).get("name") for call in calls}
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        if not are_results:
            yield from group
            continue
        reports = []
        for result in group:
            name = names.get(str((result.extra or {}).get("tool_call_id")))
            tool = f"The tool {name}" if name else "The tool"
            reports.append(f"{tool} returned:\n{result.content}")
        yield Message("user", "\n\n".join([*reports, after_results]))
