"""Tool calls in traces and in conversations, and the prefills and stop strings that fall inside a thought."""

import json
import re
import warnings

import pytest
import toys
from openai.types.chat import ChatCompletionMessage

import cftokens
from cftokens.engine.text import Writer
from cftokens.records.trace import Step
from cftokens.text import replies
from cftokens.text.chat_template import call_format, encode_prompt
from cftokens.text.prompt import Prompt
from cftokens.text.table import TokenTable

TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": {"properties": {"days": {"type": "integer"}}}}}
]
TAGGED = "<function=tide><parameter=days>2</parameter></function>"
FUNCTION = {"name": "tide", "arguments": '{"days": 2}'}
CALL = {"id": "call_0123456789abcdef", "type": "function", "function": FUNCTION}
HARMONY = (
    "{% for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>"
    "{{ m.content }}<|end|>{% endfor %}<|start|>assistant"
)
# Like Mistral's, it wants ids of nine characters. Like Gemma 4's, it writes only a result that follows a call.
STRICT = (
    "{{ tools if tools }}{% for m in messages %}"
    "{% for id in (m.tool_calls or []) | map(attribute='id') | list + ([m.tool_call_id] if m.role == 'tool' else []) %}"
    "{{ raise_exception('a bad id') if id | length != 9 }}#{{ id }} {% endfor %}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ m.content if m.role != 'tool' or loop.previtem.role != 'user' }}{% endfor %}Q"
)


def table_of(template):
    return TokenTable(toys.byte_tokenizer(template))


def seen(template, messages, **chat):
    table = table_of(template)
    return table.shown(encode_prompt(table, Prompt.of(messages, **chat)))


def history(call=CALL):
    return [
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "noon"},
    ]


@pytest.fixture
def caller():
    """It thinks, and then calls the tool twice."""
    pieces = ("<|channel>", "thought\nHm.", "<channel|>", "Wait.", "<tool_call>", TAGGED, "</tool_call>", "\n" + TAGGED)
    return toys.scripted(*pieces, special=("<|channel>", "<channel|>", "<tool_call>", "</tool_call>"), template=STRICT)


def test_a_trace_has_its_calls_in_openais_form_with_ids_that_repeat(caller):
    trace, again, other = (cftokens.generate("When?", caller, tools=TOOLS, seed=seed) for seed in (1, 1, 2))
    assert (trace.reasoning, trace.content) == ("Hm.", "Wait.")
    assert [(call["type"], call["function"]) for call in trace.tool_calls] == [("function", FUNCTION)] * 2
    ids = [call["id"] for call in trace.tool_calls + other.tool_calls]
    assert again.tool_calls == trace.tool_calls and len(set(ids)) == 4
    assert all(re.fullmatch("[A-Za-z0-9]{9}", id) for id in ids)

    # Release 2 stored no calls, and took Gemma's thought for a part of the reply.
    stored = trace.to_dict() | {"reasoning": None, "reply": "<|channel>thought\nHm.<channel|>" + trace.reply}
    assert stored.pop("tool_calls") == trace.tool_calls
    with open("old.json", "w") as file:  # noqa: PTH123
        json.dump(stored, file)
    assert cftokens.Trace.load("old.json") == trace


def test_a_chats_history_holds_the_calls_and_their_results_name_them(caller):
    chat = cftokens.Chat(caller, tools=TOOLS)
    first, second = (call["id"] for call in chat.send("When?").tool_calls)
    results = [{"role": "tool", "content": "dusk"}, {"role": "tool", "tool_call_id": first, "content": "noon"}]
    trace = chat.send(results)
    _, turn, dusk, _ = trace.prompt.messages
    assert (turn.content, turn.tool_calls) == ("Wait.", chat.traces[0].tool_calls)
    assert dusk.extra == {"tool_call_id": second, "name": "tide"}
    assert f'#{first} #{second} tide{{"days": 2}}tide{{"days": 2}}Wait.#{second} dusk' in caller[1].decode(
        trace.prompt_token_ids
    )

    other = chat.counterfactual(seed=7)
    answered = [message.extra["tool_call_id"] for message in other.traces[1].prompt.messages[2:]]
    assert answered[::-1] == [call["id"] for call in other.traces[0].tool_calls] and first not in answered
    with pytest.warns(UserWarning, match="other tool calls"):
        chat.counterfactual(toys.scripted(TAGGED, TAGGED.replace("2", "3"), template=STRICT))


def test_a_runs_conversation_holds_the_calls(caller):
    cftokens.run([{"turns": ["When?", "And then?"]}], caller, tools=TOOLS, output="r.jsonl")
    (row,) = cftokens.read_run("r.jsonl")
    assert row.prompt.messages[1].tool_calls == row.earlier[0].tool_calls != []


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ("{{ call.function.arguments | tojson }}", '{"days": 2}'),
        ("{% for key, value in call.function.arguments | items %}{{ key }}={{ value }}{% endfor %}", "days=2"),
        ("{{ 'json ' + call.function.arguments }}", 'json {"days": 2}'),
        ("{% set a = call.function.arguments %}{{ '{' ~ (a if a is string else 'days:' ~ a.days) ~ '}' }}", "{days:2}"),
    ],
)
@pytest.mark.parametrize("content", ["{{ m.content }}", "{{ '' + m.content }}"])
def test_a_call_reaches_each_template_in_the_form_that_it_takes(calls, expected, content):
    calls = "{% for call in m.tool_calls %}{{ call.function.name }}" + calls + "{% endfor %}"
    template = "{% for m in messages %}" + content + calls + "{% endfor %}"
    as_object = CALL | {"function": {"name": "tide", "arguments": {"days": 2}}}
    from_client = [history()[0], ChatCompletionMessage(**history()[1]), history()[2]]
    for messages in (history(), history(as_object), from_client):
        assert seen(template, messages) == f"When?tide{expected}noon"


def test_a_call_that_cannot_be_read_gets_a_warning(caller):
    for written in ("<invoke>tide(days=2)</invoke>", "<tool_call>tide, please</tool_call>"):
        with pytest.warns(UserWarning, match="looks like a tool call"):
            trace = cftokens.generate("When?", toys.scripted(written, template=STRICT), tools=TOOLS)
        assert (trace.content, trace.tool_calls) == (written, [])
    with warnings.catch_warnings(action="error"):
        cftokens.generate("When?", caller, tools=TOOLS)


def test_long_ids_are_shortened_only_for_a_template_that_refuses_them():
    call_id, result_id = re.findall(r"#(\w+)", seen(STRICT, history()))
    assert call_id == result_id and len(call_id) == 9
    assert CALL["id"] in seen(STRICT.replace("!= 9", "== 0"), history())


def test_a_template_that_knows_no_calls_gets_them_as_content():
    template = "{% for m in messages %}{{ m.content + '|' }}{% endfor %}"
    assert (
        seen(template, history()) == 'When?|<tool_call>\n{"name": "tide", "arguments": {"days": 2}}\n</tool_call>|noon|'
    )
    assert call_format(table_of(template)) is None
    assert call_format(table_of("{{ tools }}<tool_call><function=f><parameter=a>")) == "qwen"


def test_calls_and_results_that_cannot_be_shown_are_refused():
    with pytest.raises(cftokens.InputError, match="arguments of a tool call are not JSON"):
        seen(STRICT, history(CALL | {"function": {"name": "tide", "arguments": "{days"}}))
    with pytest.raises(cftokens.InputError, match="`tool_calls` of message 1"):
        seen(STRICT, [{"role": "assistant", "tool_calls": "tide"}])
    lone_result = {"role": "tool", "tool_call_id": "123456789", "content": "noon"}
    assert "The tool returned:\nnoon" in seen(STRICT, [history()[0], lone_result])


@pytest.mark.parametrize(
    ("template", "remedy"),
    [
        ("{{ messages[0].content }}<think>\n", "</think>"),
        ("{{ messages[0].content }}<|channel>thought\n", "<channel|>"),
        (HARMONY, "<|channel|>final<|message|>"),
    ],
)
def test_a_prefill_begins_the_reply_wherever_the_template_ends(template, remedy):
    pair = toys.scripted(" 42.", template=template, special=replies.MARKERS.findall(template + remedy))
    plain, spelled_out = (cftokens.generate("6 times 7?", pair, prefill=start + "It is") for start in ("", remedy))
    assert plain.reply == spelled_out.reply == " 42."
    assert remedy in pair[1].decode(plain.prompt_token_ids)


def test_an_empty_thought_in_finished_turns_is_no_header():
    template = "{% for m in messages %}{{ '<think></think> ' if m.role == 'assistant' }}{{ m.content }}{% endfor %}"
    with warnings.catch_warnings(action="error"):
        assert seen(template, "Hi", prefill="So") == "HiSo"


def test_a_writer_streams_parts_without_markers_calls_or_the_stop_string(caller):
    table = TokenTable(caller[1])
    writer = Writer(table, ("STOP",), False, 0)
    steps = []
    parts = []
    for token in table.encode("<|channel>thought\nHm.<channel|>STAY<tool_call>" + TAGGED + "STOP", controls=True):
        parts += writer.unsent_parts()
        steps.append(Step(token, "", 0, None, None, None, None))
        writer.write(steps)
    writer.close("stop_string")
    assert writer.unsent_parts() == [] and parts == ["Hm.", "STA", "Y"]
    assert [isinstance(part, replies.Thought) for part in parts] == [True, False, False]
