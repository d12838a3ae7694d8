"""What the grammars of tool calls allow."""

import json
from types import SimpleNamespace

import pytest

from cftokens.base.errors import Notice
from cftokens.options.settings import Settings
from cftokens.records.question import Question
from cftokens.server.openai_api import tool_grammar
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
        table = SimpleNamespace(controls=controls, markers=dict(enumerate(controls)))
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
    with pytest.warns(Notice, match="strict"):
        assert grammar("llama", STRICT) is None
