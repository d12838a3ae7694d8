"""Every message, tool and call reaches the model. The templates are small imitations of what real ones do."""

import pytest
import toys

import cftokens

TIDE = {"type": "function", "function": {"name": "tide", "description": "The next high tide.", "parameters": {}}}
END = "<s>assistant\n"
PLAIN = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}" + END
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
WITH_CALLS = "{{ tools }}" + PLAIN.replace("{{ m.content }}", "{{ m.content }}" + CALLS)
TEMPLATES = {
    "ignores tools": PLAIN,
    "reads the first system message alone": WITH_CALLS.replace(
        "in messages", "in messages if m.role != 'system' or m is sameas messages[0]"
    ),
    "wants tools in the system message": WITH_CALLS.replace("{{ tools }}", "{{ messages[0].tools }}"),
    "writes the first call alone": WITH_CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
    "refuses two calls": WITH_CALLS.replace(
        "{{ m.content }}", "{{ raise_exception('one') if m.tool_calls and m.tool_calls[1:] }}{{ m.content }}"
    ),
    "drops calls beside words": WITH_CALLS.replace(CALLS, "{% if not m.content %}" + CALLS + "{% endif %}"),
    "drops results": WITH_CALLS.replace("in messages", "in messages if m.role != 'tool'"),
    "has the system message only before a last question": WITH_CALLS.replace(
        "in messages", "in messages if m.role != 'system' or messages[-1].role == 'user'"
    ),
    "is missing": None,
}


def call(port):
    return {"id": f"call-{port}", "type": "function", "function": {"name": "tide", "arguments": {"port": port}}}


MESSAGES = [
    {"role": "system", "content": "You help sailors."},
    {"role": "system", "content": "Use the 24-hour form."},
    {"role": "user", "content": "When is high water?"},
    {"role": "system", "content": "Be brief now."},
    {"role": "assistant", "content": "Looking.", "tool_calls": [call("Oban"), call("Leith")]},
    {"role": "tool", "tool_call_id": "call-Oban", "content": "13:10"},
    {"role": "tool", "tool_call_id": "call-Leith", "content": "14:25"},
]


def seen(template, prompt, *pieces, **options):
    model, tokenizer = toys.scripted(*pieces or ["Soon."], template=template)
    trace = cftokens.generate(prompt, model, tokenizer, **options)
    return tokenizer.decode(trace.prompt_token_ids), trace


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_model_sees_every_part_whatever_its_template_does(name):
    text, _ = seen(TEMPLATES[name], MESSAGES, tools=[TIDE])
    said = [message["content"] for message in MESSAGES if "tool_calls" not in message]
    assert [part for part in (*said, "Oban", "Leith", "The next high tide.") if part not in text] == []


def test_a_template_that_shows_everything_gets_the_messages_as_they_are():
    _, tokenizer = toys.scripted("Soon.", template=WITH_CALLS)
    assert seen(WITH_CALLS, MESSAGES, tools=[TIDE])[0] == tokenizer.apply_chat_template(
        MESSAGES, [TIDE], tokenize=False
    )


def test_a_template_that_wants_tools_in_the_system_message_gets_them_there():
    text, _ = seen(TEMPLATES["wants tools in the system message"], "Hi", tools=[TIDE])
    assert text.startswith('[{"name": "tide"') and "You can call" not in text


def test_tools_reach_a_template_that_has_no_system_message():
    no_system = PLAIN.replace("in messages", "in messages if m.role != 'system'")
    assert "The next high tide." in seen(no_system, "Hi", tools=[TIDE])[0]


def test_results_follow_the_order_of_their_calls_where_no_id_is_shown():
    text, _ = seen(WITH_CALLS, [*MESSAGES[:-2], *reversed(MESSAGES[-2:])])
    assert text.index("13:10") < text.index("14:25")


def test_a_calls_words_do_not_come_after_its_result():
    words_last = "{% for m in messages if m.tool_calls %}{{ m.content }}{% endfor %}"
    template = WITH_CALLS.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}") + words_last
    text, _ = seen(template, MESSAGES)
    assert text.endswith(END) and text.index("Looking.") < text.index("Oban")


def test_what_no_form_can_show_is_refused():
    last_alone = "{{ messages[-1].content }}" + END
    with pytest.raises(cftokens.InputError, match="drops a message of the role 'user'"):
        seen(last_alone, [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")])
    with pytest.raises(cftokens.InputError, match="would not see the tools"):
        seen(PLAIN, "Hi", tools=[TIDE], raw=True)


@pytest.mark.parametrize(
    ("prefill", "ending", "parts"),
    [
        ("It is", "<think>\n</think>\n\nIt is", (None, " 42.")),
        ("</think>It is", "<think>\n</think>It is", (None, " 42.")),
        ("<think>It is", "assistant\n<think>\nIt is", (" 42.", "")),
    ],
)
def test_a_prefill_begins_the_reply_unless_it_opens_the_thought(prefill, ending, parts):
    text, trace = seen(PLAIN + "{{ '<think>\\n' }}", "How many?", " 42.", prefill=prefill)
    assert text.endswith(ending) and (trace.reasoning or None, trace.reply) == parts


@pytest.mark.parametrize(("stop", "reply"), [("Question:", "It is 42.\n"), ("\n", "It is 42."), ("</think>", "")])
def test_a_stop_string_belongs_to_the_reply(stop, reply):
    pieces = "<think>", "Question: how\nmany?", "</think>", "\n\n", "It is 42.", "\nQuestion:", " And then?"
    _, trace = seen(PLAIN, "How many?", *pieces, stop=stop)
    assert (trace.reasoning, trace.reply, trace.finish_reason) == ("Question: how\nmany?", reply, "stop_string")


def test_a_chats_counterfactual_gives_no_call_another_calls_result():
    def caller(port):
        return toys.scripted(f'<tool_call>{{"name": "tide", "arguments": {{"port": "{port}"}}}}</tool_call>')

    chat = cftokens.Chat(caller("Oban"), tools=[TIDE])
    chat.send("When is high tide?")
    chat.send({"role": "tool", "content": "13:10"})
    assert len(chat.counterfactual(caller("Oban")).traces) == 2
    with pytest.warns(UserWarning, match="ends after turn 0"):
        assert len(chat.counterfactual(caller("Leith")).traces) == 1
