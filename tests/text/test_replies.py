"""The parser of thinking and tool calls, on whole outputs and on streams."""

import json
import random

import pytest

from cftokens.text import replies

PARAMETERS = {
    "port": {"type": "string"},
    "days": {"type": "integer"},
    "neap": {"type": "boolean"},
    "near": {"type": "array"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "berth": {"$ref": "#/$defs/Berth"},
}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"properties": PARAMETERS}}}]
VALUES = {"port": "Öban", "days": 2}
JSON = '{"port": "Öban", "days": 2}'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
TAGGED = "<function=tide>\n<parameter=port>\nÖban\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"
HERMES = '<tool_call>\n{"name": "tide", "arguments": ' + JSON + "}\n</tool_call>"
LLAMA = '{"name": "tide", "parameters": ' + JSON + "}"
GEMMA = '<|tool_call>call:tide{days:2,port:<|"|>Öban<|"|>}<tool_call|>'

# An opening, an output, its reasoning and its reply.
THOUGHTS = [
    ("", " Plain. ", None, " Plain. "),
    ("", "to=5 is a keyword", None, "to=5 is a keyword"),
    ("", "Use <think> tags.", None, "Use <think> tags."),
    ("", "Use <think> and </think>.", None, "Use <think> and </think>."),
    ("", "End with `</think>`.", None, "End with `</think>`."),
    ("", "<think>\nHm.\n</think>\n\nYes", "Hm.", "Yes"),
    ("", "<think>Hm.</think>End with </think>, yes.", "Hm.", "End with </think>, yes."),
    ("", "<think>Hm. </think>\n<think>So.</think>Yes", "Hm. \nSo.", "Yes"),
    ("", "</think>Yes", "", "Yes"),
    ("", "[THINK]Hm.[/THINK]Yes", "Hm.", "Yes"),
    ("", "<seed:think>Hm.</seed:think>Yes", "Hm.", "Yes"),
    ("", "<|channel>thought\nHm.\n<channel|>Yes", "Hm.", "Yes"),
    ("<|channel>thought", "Hm.<channel|>Yes", "Hm.", "Yes"),
    ("", "<think>Hm, it is", "Hm, it is", ""),
    ("", "<think>1 <", "1 <", ""),
    ("<think>", "Hm.</think>Yes", "Hm.", "Yes"),
    ("<think>", "Hm, it is", "Hm, it is", ""),
    ("<think>So", " far</think>Yes", " far", "Yes"),
    ("<think></think>It", " is", "", " is"),
    ("It ", "is", None, "is"),
    ("", ANALYSIS + "<|channel|>final<|message|>Yes", "Hm.", "Yes"),
    ("", ANALYSIS + "<|channel|>fin", "Hm.", ""),
    ("<|channel|>final<|message|>It", " is", None, " is"),
    (
        "",
        "<|channel|>commentary<|message|>Wait.<|end|>" + ANALYSIS + "<|channel|>final<|message|>Yes",
        "Hm.",
        "Wait.\n\nYes",
    ),
]
# An output, its content, and how many times it calls tide with VALUES.
CALLS = [
    (HERMES, "", 1),
    (f"<think>{HERMES}?</think>Let me look.\n{HERMES}\n{HERMES}", "Let me look.", 2),
    (f"Before. {HERMES} After.", "Before.  After.", 1),
    (HERMES.removesuffix("</tool_call>"), "", 1),
    ('<tool_call>{"name": "tide", "arguments": ' + json.dumps(JSON) + "}</tool_call>", "", 1),
    (f"Looking.\n\n<tool_call>\n{TAGGED}\n</tool_call>", "Looking.", 1),
    (f"{TAGGED}\n</tool_call>", "", 1),
    (
        "<tool_call>tide\n<arg_key>port</arg_key><arg_value>Öban</arg_value><arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
        "",
        1,
    ),
    (LLAMA, "", 1),
    (f"<|python_tag|>{LLAMA}; {LLAMA}", "", 2),
    (f"<function=tide>{JSON}</function>", "", 1),
    ("<|tool_call_start|>[tide(port='Öban', days=2)]<|tool_call_end|>Looking.", "Looking.", 1),
    ('<|python_tag|>tide.call(port="Öban", days=2)', "", 1),
    ("[tide(port='Öban', days=2), tide(days=2, port='Öban')]", "", 2),
    ('[TOOL_CALLS] [{"name": "tide", "arguments": ' + JSON + ', "id": "abcdefghi"}]', "", 1),
    (f"[THINK]Hm.[/THINK]So.[TOOL_CALLS]tide[ARGS]{JSON}[TOOL_CALLS]tide[CALL_ID]abcdefghi[ARGS]{JSON}", "So.", 2),
    (f"<|channel>thought\nHm.<channel|>{GEMMA}{GEMMA}<|tool_response>", "", 2),
    (f"{ANALYSIS}<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{JSON}", "", 1),
    (f"{ANALYSIS} to=functions.tide<|channel|>commentary json<|message|>{JSON}", "", 1),
    (f" to=functions.tide<|channel|>analysis<|message|>{JSON}", "", 1),
    (
        f"<|channel|>commentary<|message|>Wait.<|end|>"
        f"<|start|>assistant to=functions.tide<|channel|>commentary<|message|>{JSON}",
        "Wait.",
        1,
    ),
]
# A reply that calls nothing, and how many unreadable calls it holds.
NO_CALLS = [
    ("Write <tool_call> first.", 0),
    ('{"name": "Ada", "parameters": {}}', 0),
    ('{"name": "tide", "height": 4}', 0),
    (f"{LLAMA} is what I would send.", 0),
    ("[1, 2]", 0),
    (HERMES[:40], 0),
    (TAGGED[:50], 0),
    ("<tool_call>tide, please</tool_call>", 1),
    ('<tool_call>{"name": "tide", "arguments": [1]}</tool_call>', 1),
    ('<tool_call>{"name": "tide", "arguments": {"days": NaN}}</tool_call>', 1),
    ('<tool_call>{"name": "tide", "arguments": {"port": "\\ud800"}}</tool_call>', 1),
    ("<tool_call>" + "[" * 5000 + "</tool_call>", 1),
]


def calls_in(split):
    return [(call.name, json.loads(call.arguments)) for call in split.calls]


@pytest.mark.parametrize(("opening", "output", "reasoning", "reply"), THOUGHTS)
def test_thinking_is_split_off(opening, output, reasoning, reply):
    assert replies.parse(output, opening) == replies.Parsed(reasoning, reply)


@pytest.mark.parametrize(("output", "content", "count"), CALLS)
def test_each_familys_calls_are_read(output, content, count):
    split = replies.split_calls(replies.parse(output).reply, TOOLS)
    assert (split.content, calls_in(split), split.unreadable) == (content, [("tide", VALUES)] * count, 0)


@pytest.mark.parametrize(("reply", "unreadable"), NO_CALLS, ids=range(len(NO_CALLS)))
def test_what_is_no_call_stays_content(reply, unreadable):
    split = replies.split_calls(reply, TOOLS)
    assert (split.content, split.calls, split.unreadable) == (reply, [], unreadable)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("port", "42", "42"),
        ("port", "true", "true"),
        ("port", "  two\nlines\n", "  two\nlines\n"),
        ("days", "42", 42),
        ("days", "42.0", 42),
        ("days", "many", "many"),
        ("neap", "True", True),
        ("near", "['Mull', 2]", ["Mull", 2]),
        ("note", "null", None),
        ("note", "7", "7"),
        ("berth", '{"pier": 1}', {"pier": 1}),
        ("unlisted", "7", "7"),
    ],
)
def test_a_tagged_argument_takes_its_type_from_the_schema(name, text, value):
    split = replies.split_calls(f"<function=tide>\n<parameter={name}>\n{text}\n</parameter>\n</function>", TOOLS)
    assert split.calls[0].arguments == json.dumps({name: value})


def test_strings_may_hold_what_looks_like_syntax():
    port = 'a, b: {"c"} </tool_call> None'
    hermes = "<tool_call>" + json.dumps({"name": "tide", "arguments": {"near": [{"port": port}], "note": None}})
    gemma = '<|tool_call>call:tide{near:[{port:<|"|>' + port + '<|"|>}],note:None}<tool_call|>'
    for reply in (hermes, gemma):
        assert calls_in(replies.split_calls(reply)) == [("tide", {"near": [{"port": port}], "note": None})]


@pytest.mark.parametrize(
    ("format", "rest"),
    [
        ("hermes", " {}}\n</tool_call>"),
        ("qwen", "</function>\n</tool_call>"),
        ("llama", " {}}"),
        ("mistral", "[ARGS]{}"),
        ("gemma", "}<tool_call|>"),
        ("gpt-oss", "{}"),
    ],
)
def test_a_prefill_may_begin_the_call(format, rest):
    prefill = replies.call_opening(format, "tide")
    parsed = replies.parse(rest, prefill)
    split = replies.split_calls(parsed.reply, TOOLS, replies.prefilled_reply(prefill, parsed.reasoning))
    assert (split.content, calls_in(split)) == ("", [("tide", {})])
    stream = replies.Stream(prefill, TOOLS)
    assert stream.feed(rest) + stream.close() == []


def test_a_stream_adds_up_to_the_whole_wherever_it_is_divided_or_cut_off():
    chance = random.Random(0)
    outputs = [case[:2] for case in THOUGHTS] + [("", case[0][:300]) for case in CALLS + NO_CALLS]
    for opening, whole in outputs:
        for length in range(len(whole) + 1):
            output = whole[:length]
            stream = replies.Stream(opening, TOOLS)
            pieces = []
            at = 0
            while at < length:
                size = chance.choice([1, 1, 2, 5, 30])
                pieces += stream.feed(output[at : at + size])
                at += size
            pieces += stream.close()
            parsed = replies.parse(output, opening)
            thought = "".join(piece for piece in pieces if isinstance(piece, replies.Thought))
            content = "".join(piece for piece in pieces if not isinstance(piece, replies.Thought))
            assert thought == (parsed.reasoning or ""), output
            assert content == replies.split_calls(parsed.reply, TOOLS).content, output


@pytest.mark.parametrize(
    "thought", ["<think>Hm.</think>", "<|channel>thought\nHm.<channel|>", ANALYSIS + replies.FINAL_HEADER]
)
def test_a_stream_holds_back_only_what_may_become_a_marker(thought):
    stream = replies.Stream(tools=TOOLS)
    assert stream.feed(thought) == ["Hm."]
    assert [stream.feed(piece) for piece in ("Is 1", " <", " 2?", " <tool", "_call>")] == [
        ["Is 1"],
        [],
        [" < 2?"],
        [],
        [],
    ]


@pytest.mark.parametrize(
    "written",
    [
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>moor"
        '\n```json\n{"berth": "2", "free": true}\n```'
        "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>wait\n```json\n{}\n```<｜tool▁call▁end｜>"
        "<｜tool▁calls▁end｜>",
        '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>moor<｜tool▁sep｜>{"berth": "2", "free": true}<｜tool▁call▁end｜>'
        "<｜tool▁call▁begin｜>wait<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="moor">\n'
        '<｜DSML｜parameter name="berth" string="true">2</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="free" string="false">true</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="wait">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.moor:0<|tool_call_argument_begin|>"
        '{"berth": "2", "free": true}<|tool_call_end|><|tool_call_begin|>functions.wait:1'
        "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
        '<function_calls>moor(berth="2", free=true)\nwait()</function_calls>',
    ],
    ids=["DeepSeek V3", "DeepSeek V3.1", "DeepSeek V3.2", "Kimi K2", "OLMo 3"],
)
def test_a_list_of_calls_between_markers_is_read(written):
    calls = [replies.ToolCall("moor", '{"berth": "2", "free": true}'), replies.ToolCall("wait", "{}")]
    assert replies.split_calls("One moment. " + written) == replies.SplitReply("One moment.", calls)
    assert replies.split_calls(written[:-30]) == replies.SplitReply(written[:-30], [])


@pytest.mark.parametrize("output", ['{"note": "Cut at </think> here."}', "<tool_call><function=f></think></function>"])
def test_a_closer_inside_data_is_no_end_of_a_thought(output):
    assert replies.parse(output) == replies.Parsed(None, output)


@pytest.mark.parametrize("berth", [{"$ref": "#/$defs/Berth"}, {"const": "2"}, {"anyOf": [{"$ref": "#/$defs/Berth"}]}])
def test_an_arguments_type_is_found_behind_a_reference(berth):
    parameters = {"properties": {"berth": berth}, "$defs": {"Berth": {"type": "string"}}}
    written = "<function=moor><parameter=berth>2</parameter></function>"
    (call,) = replies.split_calls(written, [{"name": "moor", "parameters": parameters}]).calls
    assert call.arguments == '{"berth": "2"}'
