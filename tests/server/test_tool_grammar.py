"""What the grammars of tool calls allow."""

import json
from types import SimpleNamespace

import pytest

from cftokens.base.errors import InputError
from cftokens.options.settings import Settings
from cftokens.records.question import Question
from cftokens.server.api import tool_grammar
from cftokens.server.api.refusals import Refusal
from cftokens.text import replies
from cftokens.text.constraints import Constraint
from cftokens.text.prompt import Prompt

SIZE = {"type": "object", "properties": {"size": {"enum": ["big", "small"]}}, "required": ["size"]}
TOOLS = [{"function": {"name": "order", "parameters": SIZE}}, {"function": {"name": "wait"}}]
STRICT = [{"function": TOOLS[0]["function"] | {"strict": True}}]
CALL = '<tool_call>\n{"name": "order", "arguments": {"size": "big"}}\n</tool_call>'


@pytest.fixture
def grammar(monkeypatch):
    def make(format="hermes", tools=TOOLS, controls=(), schema=None, **asked):
        monkeypatch.setattr(tool_grammar, "call_format", lambda table: format)
        tokenizer = SimpleNamespace(chat_template="<tool_call>" if format in ("hermes", "qwen") else "")
        table = SimpleNamespace(controls=controls, markers=dict(enumerate(controls)), tokenizer=tokenizer)
        question = Question(Prompt.of("Hi", tools=tools), {}, **asked)
        rules = tool_grammar.tool_grammar(question, Settings(schema=schema), table)
        return rules and Constraint("grammar", rules)

    return make


@pytest.mark.parametrize(
    ("format", "controls", "written"),
    [
        ("hermes", [], CALL),
        ("qwen", [], CALL),
        ("llama", [], '{"name": "order", "parameters": {"size": "big"}}'),
        ("mistral", ["[ARGS]"], '[TOOL_CALLS]order[ARGS]{"size": "big"}'),
        ("mistral", [], '[TOOL_CALLS] [{"name": "order", "arguments": {"size": "big"}}]'),
        ("gpt-oss", [], '<|channel|>commentary to=functions.order <|constrain|>json<|message|>{"size": "big"}'),
    ],
)
def test_each_familys_grammar_allows_what_its_parser_reads(format, controls, written, grammar):
    required = grammar(format, controls=controls, must_call_tool=True)
    assert required.fits(written)
    assert not required.fits(written.replace("big", "huge"))
    assert not required.fits("Hello.")
    calls = replies.split_calls(replies.parse(written).reply, TOOLS).calls
    assert calls == [replies.ToolCall("order", '{"size": "big"}')]


def test_several_calls_need_leave(grammar):
    assert grammar(must_call_tool=True).fits(f"{CALL}\n{CALL}")
    assert not grammar(must_call_tool=True, may_call_several=False).fits(f"{CALL}\n{CALL}")


def test_a_response_format_leaves_room_for_a_call(grammar):
    either = grammar(schema=json.dumps({"type": "integer"}))
    assert (either.fits(CALL), either.fits("12"), either.fits("Twelve.")) == (True, True, False)


def test_a_strict_tool_binds_its_calls_and_no_words(grammar):
    assert grammar() is None
    strict = grammar(tools=STRICT)
    assert all(strict.fits(text) for text in ("", "No <tool needed.", CALL, f"At once.\n{CALL}\n{CALL}"))
    assert not strict.can_begin_with("At once." + CALL.replace("big", "huge"))


@pytest.mark.parametrize(
    ("format", "words", "call"),
    [
        ("llama", "At once.", '{"name": "order", "parameters": {"size": "big"}}'),
        ("qwen", "At once.", CALL),
        ("mistral", "At once.", '[TOOL_CALLS]order[ARGS]{"size": "big"}'),
        (
            "gpt-oss",
            "<|channel|>final<|message|>At once.",
            '<|channel|>commentary to=functions.order <|constrain|>json<|message|>{"size": "big"}',
        ),
    ],
)
def test_a_strict_tool_is_enforced_in_other_formats(format, words, call, grammar):
    strict = grammar(format, STRICT, controls=["[TOOL_CALLS]", "[ARGS]"])
    assert strict.fits(words) and strict.fits(call)
    if format != "mistral":  # its marker is a special token, which bytes cannot tell from words
        assert not strict.fits(call.replace("big", "huge"))


def test_a_strict_tool_that_cannot_be_enforced_is_refused(grammar):
    with pytest.raises(Refusal, match="strict"):
        grammar("gemma", STRICT)


def test_only_a_strict_tool_needs_every_keyword_enforced(grammar):
    files = {"type": "array", "uniqueItems": True, "items": {"type": "string", "format": "path"}}
    tool = {"name": "order", "parameters": {"properties": {"size": files}}}
    assert grammar(tools=[{"function": tool}], must_call_tool=True).fits(CALL.replace('"big"', '["a"]'))
    with pytest.raises(InputError, match="cannot be used"):
        grammar(tools=[{"function": tool | {"strict": True}}]).check()


def test_a_letter_may_be_escaped_or_no_escape_begun():
    text = Constraint("schema", '{"type": "string"}')
    assert text.fits('"José"') and text.fits('"Jos\\u00e9"') == text.can_begin_with('"Jos\\u00')


def test_one_of_is_taken_and_the_whole_reply_checked():
    either = Constraint("schema", json.dumps({"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 5}]}))
    assert [either.fits(reply) for reply in ("2", "5.5", "7", '"7"')] == [True, True, False, False]
