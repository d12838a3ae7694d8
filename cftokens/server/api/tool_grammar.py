"""The grammars that keep a model's tool calls valid."""

from typing import Any

from cftokens.options.settings import Settings
from cftokens.records.question import Question
from cftokens.server.api.refusals import Refusal
from cftokens.text.chat_template import call_format
from cftokens.text.constraints import json_rule, literal, marker
from cftokens.text.schemas import parse_schema
from cftokens.text.table import TokenTable


def tool_grammar(question: Question, settings: Settings, table: TokenTable) -> str | None:
    """Rules whose `call` is the whole reply, if the tools restrict it.

    A call is in the model's own format where that holds JSON, and otherwise in Hermes' format.
    """
    tools = question.prompt.tools
    if not tools:
        return None
    format = call_format(table) or "hermes"
    if format == "mistral" and "[ARGS]" not in table.controls:
        format = "mistral-list"

    if question.must_call_tool:
        reply = "call: calls"
    elif settings.schema:
        reply = _calls_or_json(format, settings.schema)
    elif settings.constraint or not any(tool["function"].get("strict") for tool in tools):
        return None
    else:
        reply = _words_or_calls(format, table)
    return "\n".join([reply, *_call_rules(format, tools, question.may_call_several)])


def _calls_or_json(format: str, schema: str) -> str:
    return f"call: calls | {_final_header(format)} {json_rule(parse_schema(schema))}"


def _final_header(format: str) -> str:
    return " ".join([marker("<|channel|>"), literal("final"), marker("<|message|>")]) if format == "gpt-oss" else ""


def _words_or_calls(format: str, table: TokenTable) -> str:
    """The model writes what it likes. Once it opens a call, that must be valid. Words hold no special token."""
    special = set(table.markers.values())
    if format == "llama":  # its calls have no marker, so words may not begin as one does
        return f"call: {marker('<|python_tag|>')}? calls | WORDS\nWORDS: /[^{{\\[\\s](?s:.*)/"
    if format == "gpt-oss":
        return f"call: calls | {_final_header(format)} WORDS\nWORDS: /(?s:.*)/"
    if ("[TOOL_CALLS]" if format.startswith("mistral") else "<tool_call>") in special:
        return "call: WORDS calls?\nWORDS: /(?s:.*)/"
    if "<tool_call>" not in str(table.tokenizer.chat_template) and call_format(table) is not None:
        message = "This model's own form of tool calls cannot be held to a schema. Set `strict` to false."
        raise Refusal(400, message, "tools", "unsupported_parameter")
    return "call: WORDS | opened any_tool more_calls\nopened[lazy]: /(?s:.*)<tool_call>/\nWORDS: /(?s:.*)/"


def _call_rules(format: str, tools: list[dict[str, Any]], may_call_several: bool) -> list[str]:
    """`calls` is one or more calls of these tools, each with arguments that fit its schema."""
    rules = []
    for number, tool in enumerate(tools):
        rules.append(f"tool_{number}: {_after_opener(format, tool['function']['name'], f'arguments_{number}')}")
        # A tool that is not strict may have keywords that llguidance cannot enforce, such as the format of a path.
        guidance = {} if tool["function"].get("strict") else {"lenient": True}
        rules.append(f"arguments_{number}: {json_rule(_arguments_schema(tool), **guidance)}")
    rules.append("any_tool: " + " | ".join(f"tool_{number}" for number in range(len(tools))))

    opener = _opener(format)
    rules.append(f"calls: {opener} any_tool more_calls")
    if not may_call_several or format in ("llama", "mistral-list", "gpt-oss"):
        rules.append('more_calls: ""')
    elif format == "mistral":
        rules.append(f"more_calls: ({opener} any_tool)*")
    else:
        rules.append(f'more_calls: ("\\n" {opener} any_tool)*')
    return rules


def _opener(format: str) -> str:
    if format == "llama":
        return ""
    if format in ("mistral", "mistral-list"):
        return marker("[TOOL_CALLS]")
    return marker("<|channel|>" if format == "gpt-oss" else "<tool_call>")


def _after_opener(format: str, name: str, arguments: str) -> str:
    """`arguments` is the name of a rule."""
    as_object = [literal(f'{{"name": "{name}", "arguments": '), arguments, literal("}")]
    if format == "llama":
        parts = [literal(f'{{"name": "{name}", "parameters": '), arguments, literal("}")]
    elif format == "mistral":
        parts = [literal(name), marker("[ARGS]"), arguments]
    elif format == "mistral-list":
        parts = ['" "?', literal("["), *as_object, literal("]")]
    elif format == "gpt-oss":
        header = [literal(f"commentary to=functions.{name} "), marker("<|constrain|>"), literal("json")]
        parts = [*header, marker("<|message|>"), arguments]
    else:
        parts = [literal("\n"), *as_object, literal("\n"), marker("</tool_call>")]
    return " ".join(parts)


def _arguments_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """A function that lists its parameters would fail on any other, so none is allowed unless the schema says so."""
    schema = tool["function"].get("parameters") or {"properties": {}}
    if "properties" in schema:
        schema = {"additionalProperties": False} | schema
    return schema | {"type": "object"}
