"""Tools for a model whose chat template ignores them, as SmolLM2's does. They are put to it in words."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from cftokens.core.prompt import Message, Prompt
from cftokens.vocabulary.chat_template import call_format
from cftokens.vocabulary.table import TokenTable

_DESCRIPTION = """You can call these tools:
<tools>
{tools}
</tools>

To call one, reply in this form, and wait for its result:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""
#: Without this, a small model tends to repeat its call for ever.
_AFTER_RESULTS = "If that is enough, answer my question in plain words."


def with_tools_in_words(prompt: Prompt, table: TokenTable) -> Prompt:
    """The system message lists the tools and asks for Hermes-style calls, and the user reports their results."""
    if prompt.raw or call_format(table) is not None:
        return prompt
    prompt = replace(prompt, messages=tuple(_with_results_from_the_user(prompt.messages)))
    if not prompt.tools:
        return prompt
    lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in prompt.tools]
    description = _DESCRIPTION.format(tools="\n".join(lines))
    system = f"{prompt.system}\n\n{description}" if prompt.system else description
    return replace(prompt.changed(system=system), tools=None)


def _with_results_from_the_user(messages: Sequence[Message]) -> Iterator[Message]:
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
        yield Message("user", "\n\n".join([*reports, _AFTER_RESULTS]))
