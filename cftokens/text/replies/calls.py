"""The tool calls in a reply.

| Family | Writes |
|---|---|
| Hermes, Qwen 2.5 and 3 | `<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>` |
| Qwen3-Coder, Qwen 3.5 | `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>` |
| GLM | `<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>` |
| Llama 3 | `{"name": "f", "parameters": {"a": 1}}` or `[f(a=1)]`, perhaps after `<|python_tag|>` |
| Mistral | `[TOOL_CALLS]f[ARGS]{"a": 1}`, or `[TOOL_CALLS]` and a JSON list of calls |
| Gemma 4 | `<|tool_call>call:f{a:1}<tool_call|>` |
| LFM2 | `<|tool_call_start|>[f(a=1)]<|tool_call_end|>` |
| gpt-oss | `<|channel|>commentary to=functions.f<|message|>{"a": 1}` |
| DeepSeek, Kimi K2, OLMo 3 | a list of calls between two markers, which `call_sections.py` reads |
"""

import hashlib
import json
import re
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from cftokens.text.replies import arguments, call_sections
from cftokens.text.replies.markers import CALL_OPENERS, CALL_SECTIONS, CHANNEL, MESSAGE, any_of

Tools = Sequence[Mapping[str, Any]] | None
#: The schema of each tool's parameters, by the tool's name.
Schemas = dict[str, Mapping[str, Any]]

_OPENER = any_of(CALL_OPENERS)
_CLOSERS = CALL_SECTIONS | {
    "<tool_call>": "</tool_call>",
    "<function=": "</function>",
    "<|tool_call>": "<tool_call|>",
    "<|tool_call_start|>": "<|tool_call_end|>",
}
# The tags of other families too.
_ANY_CALL_TAG = re.compile(r"<[^<>\n]{0,20}(?:tool.?call|function.?call|invoke)[^<>\n]{0,80}>", re.IGNORECASE)
# What a reader raises for a call that is malformed, or nested too deeply.
_UNREADABLE = (ValueError, TypeError, RecursionError)
_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9  # Mistral's templates refuse any other

_NAME = r"([\w.:/-]+)"
_FUNCTION_NAME = re.compile(rf"{_NAME}>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_GLM_NAME = re.compile(rf"{_NAME}(?=\s*<arg_key>|\s*</tool_call>)")
_GLM_PARAMETER = re.compile(r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_MISTRAL_NAME = re.compile(rf"\s*{_NAME}(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?")
_GEMMA_CALL = re.compile(rf"\s*call:{_NAME}(\{{.*?\}})\s*(?:<tool_call\|>(?:<\|tool_response>)?|\Z)", re.DOTALL)
_GPT_OSS_HEADER = re.compile(rf"[^\n]{{0,80}}?to=(?:functions\.)?{_NAME}[^\n]{{0,80}}?{re.escape(MESSAGE)}")

# How each format begins a call, and what comes between the tool's name and its arguments.
_CALL_OPENINGS = {
    "hermes": ('<tool_call>\n{"name": "', '", "arguments":'),
    "qwen": ("<tool_call>\n<function=", ">\n"),
    "llama": ('{"name": "', '", "parameters":'),
    "mistral": ("[TOOL_CALLS]", ""),
    "gemma": ("<|tool_call>call:", "{"),
    "gpt-oss": (f"{CHANNEL}commentary to=functions.", f" <|constrain|>json{MESSAGE}"),
}


@dataclass(frozen=True)
class ToolCall:
    name: str
    #: A JSON object, as text.
    arguments: str

    def for_openai(self, id: str) -> dict[str, Any]:
        return {"id": id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class SplitReply:
    #: The reply without its calls. One that cannot be read stays here, as the model wrote it.
    content: str
    calls: list[ToolCall]
    #: How many calls could not be read.
    unreadable: int = 0


def split_calls(reply: str, tools: Tools = None, prefill: str = "") -> SplitReply:
    """`prefill` is how the prompt began the reply. A call may begin there, but it is no part of the content."""
    text = prefill + reply
    schemas = _schemas(tools)
    calls = _unmarked_calls(text, schemas)
    if calls:
        return SplitReply("", calls)

    content = []
    unreadable = 0
    content_start = len(prefill)
    position = 0
    while opener := _OPENER.search(text, position):
        try:
            found, position = _READERS[opener[0]](text, opener.end(), schemas)
        except _UNREADABLE:
            position = opener.end()
            closer = _CLOSERS.get(opener[0], "")
            closed_at = text.find(closer, position)
            if closed_at >= 0:  # otherwise the reply was cut off, or only speaks of the marker
                unreadable += 1
                position = closed_at + len(closer)
            continue
        calls += found
        content.append(text[content_start : opener.start()])
        content_start = max(position, len(prefill))
    if not calls:
        return SplitReply(reply, [], unreadable)
    joined = "".join([*content, text[content_start:]])
    return SplitReply(joined.rstrip() if content[0].strip() else joined.strip(), calls, unreadable)


def looks_like_call(content: str) -> bool:
    return bool(_OPENER.search(content) or _ANY_CALL_TAG.search(content))


def call_id(*facts: object) -> str:
    """Nine letters and digits, which the same facts always give."""
    digest = hashlib.blake2b("/call/".join(map(str, facts)).encode(), digest_size=_ID_LENGTH).digest()
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest)


def call_opening(format: str | None, name: str | None = None) -> str:
    """A prefill that makes a model call a tool: the named one, or any. An unknown format is taken for Hermes'."""
    before_name, after_name = _CALL_OPENINGS.get(format or "hermes", _CALL_OPENINGS["hermes"])
    return before_name if name is None else before_name + name + after_name


def _schemas(tools: Tools) -> Schemas:
    schemas = {}
    for tool in tools or ():
        function = tool.get("function", tool)
        if not isinstance(function, Mapping):
            continue
        parameters = function.get("parameters")
        schemas[str(function.get("name"))] = parameters if isinstance(parameters, Mapping) else {}
    return schemas


def _call(name: Any, values: Any) -> ToolCall:
    if isinstance(values, str):  # some models write the object as a string
        values = json.loads(values)
    if not (name and isinstance(name, str) and isinstance(values, dict)):
        raise ValueError("a call needs a name, and an object of arguments")
    text = json.dumps(values, ensure_ascii=False, allow_nan=False)
    (name + text).encode()  # half of a surrogate pair could not be stored
    return ToolCall(name, text)


def _unmarked_calls(text: str, schemas: Schemas) -> list[ToolCall]:
    """Llama 3 marks a call with nothing. So it counts only as the whole reply, and only for a tool that was offered."""
    if not (schemas and text.lstrip().startswith(("{", "["))):
        return []
    try:
        calls, end = _read_llama(text, 0, schemas)
    except _UNREADABLE:
        return []
    is_whole_reply = not text[end:].strip()
    return calls if is_whole_reply and all(call.name in schemas for call in calls) else []


# Each reader starts just after its marker. It returns the calls that stand there, and where they end.


def _read_json(text: str, start: int) -> tuple[list[ToolCall], int]:
    data, end = arguments.json_at(text, start)
    calls = []
    for one in data if isinstance(data, list) and data else [data]:
        if not isinstance(one, dict):
            raise ValueError("a call is an object")
        values = one.get("arguments", one.get("parameters"))
        if values is None and one.keys() - {"name", "arguments", "parameters", "id", "type"}:
            raise ValueError("its arguments are under some other key")
        calls.append(_call(one.get("name"), {} if values is None else values))
    return calls, end


def _read_tool_call(text: str, start: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    start = arguments.after_space(text, start)
    glm_name = _GLM_NAME.match(text, start)
    if text.startswith("<function=", start):
        calls, end = _read_function(text, start + len("<function="), schemas)
    elif glm_name:
        call, end = _read_tagged(glm_name[1], _GLM_PARAMETER, text, glm_name.end(), schemas)
        calls = [call]
        end = _after("</tool_call>", text, end)
    else:
        calls, end = _read_json(text, start)
    if text.startswith("</tool_call>", arguments.after_space(text, end)):  # a stop string may have taken it
        end = _after("</tool_call>", text, end)
    return calls, end


def _read_function(text: str, start: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    name = _matched(_FUNCTION_NAME, text, start)
    if text.startswith("{", arguments.after_space(text, name.end())):  # as Llama 3.1 can be asked to write it
        values, end = arguments.json_at(text, name.end())
        call = _call(name[1], values)
    else:
        call, end = _read_tagged(name[1], _PARAMETER, text, name.end(), schemas)
    end = _after("</function>", text, end)
    if text.startswith("</tool_call>", arguments.after_space(text, end)):  # Qwen3-Coder may leave out only the opener
        end = _after("</tool_call>", text, end)
    return [call], end


def _read_tagged(name: str, tags: re.Pattern[str], text: str, start: int, schemas: Schemas) -> tuple[ToolCall, int]:
    values = {}
    end = start
    while parameter := tags.match(text, end):
        key = parameter[1].strip()
        values[key] = arguments.typed(parameter[2], key, schemas.get(name, {}))
        end = parameter.end()
    return _call(name, values), end


def _read_llama(text: str, start: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    try:
        calls, end = _read_json(text, start)
    except ValueError:
        return [_call(name, values) for name, values in arguments.from_python(text[start:])], len(text)
    while more := re.compile(r"\s*;?\s*(?=\{)").match(text, end):
        further, end = _read_json(text, more.end())
        calls += further
    return calls, end


def _read_mistral(text: str, start: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    name = _MISTRAL_NAME.match(text, start)
    if name is None:
        return _read_json(text, start)
    values, end = arguments.json_at(text, name.end())
    return [_call(name[1], values)], end


def _read_gemma(text: str, start: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    call = _matched(_GEMMA_CALL, text, start)
    return [_call(call[1], arguments.from_gemma(call[2]))], call.end()


def _read_lfm(text: str, start: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    closer = _CLOSERS["<|tool_call_start|>"]
    end = text.index(closer, start)
    calls, _ = _read_llama(text[start:end], 0, schemas)
    return calls, end + len(closer)


def _read_gpt_oss(text: str, start: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    header = _matched(_GPT_OSS_HEADER, text, start)
    values, end = arguments.json_at(text, header.end())
    return [_call(header[1], values)], end


def _read_section(opener: str, text: str, start: int, schemas: Schemas) -> tuple[list[ToolCall], int]:
    closer = CALL_SECTIONS[opener]
    end = text.index(closer, start)
    return [_call(name, values) for name, values in call_sections.read(opener, text[start:end])], end + len(closer)


_READERS: dict[str, Callable[[str, int, Schemas], tuple[list[ToolCall], int]]] = {
    **{opener: partial(_read_section, opener) for opener in CALL_SECTIONS},
    "<tool_call>": _read_tool_call,
    "<function=": _read_function,
    "<|python_tag|>": _read_llama,
    "[TOOL_CALLS]": _read_mistral,
    "<|tool_call>": _read_gemma,
    "<|tool_call_start|>": _read_lfm,
    CHANNEL: _read_gpt_oss,
}


def _matched(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str]:
    found = pattern.match(text, start)
    if found is None:
        raise ValueError("the call is not in its family's form")
    return found


def _after(closer: str, text: str, start: int) -> int:
    start = arguments.after_space(text, start)
    if not text.startswith(closer, start):
        raise ValueError(f"{closer} is missing")
    return start + len(closer)
