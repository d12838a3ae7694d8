"""Lists of tool calls that stand between two markers. What cannot be read raises a `ValueError`."""

import re
from typing import Any

from cftokens.text.replies import arguments

_DEEPSEEK = re.compile(
    r"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>(?P<older>[^\n<{]+)\n```json|(?P<name>[^<]+)<｜tool▁sep｜>)"
    r"(?P<values>.*?)(?:```)?\s*<｜tool▁call▁end｜>",
    re.DOTALL,
)
_KIMI = re.compile(
    r"<\|tool_call_begin\|>\s*(?:functions\.)?(?P<name>[^<\s]+):\d+\s*<\|tool_call_argument_begin\|>"
    r"(?P<values>.*?)<\|tool_call_end\|>",
    re.DOTALL,
)
_INVOKE = re.compile(r'<｜DSML｜ ?invoke name="([^"]+)">(.*?)</｜DSML｜ ?invoke>', re.DOTALL)
_PARAMETER = re.compile(
    r'<｜DSML｜ ?parameter name="([^"]+)" string="(true|false)">(.*?)</｜DSML｜ ?parameter>', re.DOTALL
)


def read(opener: str, section: str) -> list[tuple[str, Any]]:
    """The name and the arguments of each call."""
    if opener == "<function_calls>":
        calls = arguments.from_python(section)
    elif "DSML" in opener:
        calls = [(found[1], _parameters(found[2])) for found in _all(_INVOKE, section)]
    else:
        found = _all(_KIMI if "section" in opener else _DEEPSEEK, section)
        calls = [((call["name"] or call["older"]).strip(), arguments.json_of(call["values"])) for call in found]
    if not calls:
        raise ValueError("the list is empty")
    return calls


def _parameters(text: str) -> dict[str, Any]:
    parameters = (found.groups() for found in _all(_PARAMETER, text))
    return {name: value if is_text == "true" else arguments.json_of(value) for name, is_text, value in parameters}


def _all(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """The text must hold nothing else."""
    matches = []
    position = arguments.after_space(text, 0)
    while position < len(text):
        found = pattern.match(text, position)
        if found is None:
            raise ValueError("a call is not in its family's form")
        matches.append(found)
        position = arguments.after_space(text, found.end())
    return matches
