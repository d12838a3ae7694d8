"""OpenAI's Responses API and Anthropic's Messages API, with their real clients."""

import contextlib
import json

import anthropic
import openai
import pydantic
import pytest
import toys
from programs import program
from servers import serving
from stand_ins import StandIn

import cftokens

pytestmark = pytest.mark.filterwarnings("ignore")

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
FUNCTION = {"name": "tide", "description": "High tide.", "parameters": SCHEMA}
FOR_RESPONSES = [{"type": "function", **FUNCTION}]
FOR_MESSAGES = [{"name": "tide", "description": "High tide.", "input_schema": SCHEMA}]
CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Oban"}}</tool_call>'
ASKED = [{"role": "user", "content": "When?"}]
SEED = {"extra_body": {"seed": 3}}


class Verdict(pydantic.BaseModel):
    high: bool


@contextlib.contextmanager
def clients(model, **options):
    with serving(model, **options) as client:
        root = str(client.base_url).removesuffix("/v1/")
        with anthropic.Anthropic(base_url=root, api_key=client.api_key, max_retries=0) as other:
            yield client, other


def test_a_conversation_gets_the_same_tokens_through_all_three(model):
    call = {"name": "tide", "arguments": '{"port": "Oban"}'}
    chat = [
        {"role": "system", "content": "Be brief."},
        *ASKED,
        {"role": "assistant", "content": "Wait.", "tool_calls": [{"id": "c1", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "c1", "content": "Noon"},
        {"role": "user", "content": "So?"},
    ]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "When?"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "c1", **call},
        {"type": "function_call_output", "call_id": "c1", "output": "Noon"},
        chat[-1],
    ]
    use = {"type": "tool_use", "id": "c1", "name": "tide", "input": {"port": "Oban"}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "Noon"}]}
    messages = [
        *ASKED,
        {"role": "assistant", "content": [{"type": "text", "text": "Wait."}, use]},
        {"role": "user", "content": [result, {"type": "text", "text": "So?", "cache_control": {"type": "ephemeral"}}]},
    ]
    with clients(model) as (client, other):
        tools = [{"type": "function", "function": FUNCTION}]
        first = client.chat.completions.create(model="m", messages=chat, tools=tools, max_tokens=8, **SEED)
        second = client.responses.create(
            model="m", instructions="Be brief.", input=items, tools=FOR_RESPONSES, max_output_tokens=8, **SEED
        )
        third = other.messages.create(
            model="m", system="Be brief.", messages=messages, tools=FOR_MESSAGES, max_tokens=8, **SEED
        )
    traces = [cftokens.Trace.load(one.id) for one in (first, second, third)]
    assert all((one.prompt, one.token_ids) == (traces[0].prompt, traces[0].token_ids) for one in traces)
    assert first.choices[0].message.content == second.output_text == third.content[0].text
    assert (second.status, third.stop_reason) == ("incomplete", "max_tokens")
    assert second.usage.input_tokens == third.usage.input_tokens == len(traces[0].prompt_token_ids)


def test_thinking_text_and_a_call_come_whole_and_as_a_stream():
    with clients(toys.scripted("<think>", "Hm.", "</think>", "Let me", " look.", CALL)) as (client, other):
        request = {"model": "m", "input": "When?", "tools": FOR_RESPONSES}
        with client.responses.stream(**request) as stream:
            text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
            responses = [stream.get_final_response(), client.responses.create(**request)]
        request = {"model": "m", "messages": ASKED, "tools": FOR_MESSAGES, "max_tokens": 9}
        plain = other.messages.create(**request)
        request["thinking"] = {"type": "enabled", "budget_tokens": 1024}
        with other.messages.stream(**request) as stream:
            messages = [stream.get_final_message(), other.messages.create(**request)]
    for response in responses:
        openai.types.responses.Response.model_validate(response.model_dump(exclude={"output"}) | {"output": []})
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text, call.name) == ("Hm.", text, "tide")
        assert text == "Let me look." and response.usage.output_tokens_details.reasoning_tokens == 3
    for message in messages:
        thought, words, use = message.content
        assert (thought.thinking, words.text, use.input) == ("Hm.", "Let me look.", {"port": "Oban"})
        assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", 7)
    assert [block.type for block in plain.content] == ["text", "tool_use"]


def test_structured_output_and_a_required_call(model):
    with clients(model, max_new_tokens=300) as (client, other):
        parsed = client.responses.parse(model="m", input="High?", text_format=Verdict, **SEED).output_parsed
        request = {"model": "m", "messages": ASKED, "max_tokens": 300, **SEED}
        assert isinstance(other.messages.parse(output_format=Verdict, **request).parsed_output, type(parsed))
        tools = [{"name": "judge", "input_schema": Verdict.model_json_schema()}]
        (use,) = other.messages.create(tools=tools, tool_choice={"type": "tool", "name": "judge"}, **request).content
    assert isinstance(parsed, Verdict) and Verdict(**use.input)


def test_a_previous_response_brings_its_conversation_without_its_instructions():
    with clients(toys.scripted("Noon.")) as (client, _):
        first = client.responses.create(model="m", input="When?", instructions="Be brief.")
        second = client.responses.create(model="m", input="Sure?", previous_response_id=first.id, store=False)
        with pytest.raises(openai.BadRequestError, match="previous_response_id"):
            client.responses.create(model="m", input="Really?", previous_response_id=second.id)
    assert [message.content for message in cftokens.Trace.load(second.id).prompt.messages] == [
        "When?",
        "Noon.",
        "Sure?",
    ]


def test_a_thread_keeps_its_messages_and_its_system_prompt():
    with clients(toys.scripted("Noon.")) as (_, other):
        request = {"model": "m", "messages": ASKED, "max_tokens": 9}
        first = other.messages.create(system="Be brief.", extra_body={"thread": {"type": "create"}}, **request)
        thread = {"type": "continue", "previous_message_id": first.id}
        second = other.messages.create(extra_body={"thread": thread}, **request)
    assert cftokens.Trace.load(second.id).prompt.text.split("\n\n") == ["Be brief.", "When?", "Noon.", "When?"]


def test_a_prefill_and_a_stop_sequence():
    with clients(toys.scripted("one", " two", " three")) as (_, other):
        messages = [*ASKED, {"role": "assistant", "content": "one"}]
        reply = other.messages.create(model="m", messages=messages, max_tokens=9, stop_sequences=["x", " three"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" two", "stop_sequence", " three")


def test_what_cannot_be_done_gets_a_400_that_names_it_in_each_protocols_form(model):
    image = {"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}
    with clients(model, key="secret") as (client, other):
        for request, name in [
            ({"tools": [{"type": "web_search"}]}, "web_search"),
            ({"input": [image]}, "input_image"),
            ({"background": True}, "background"),
            ({"conversation": "c1"}, "conversation"),
            ({"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ]:
            with pytest.raises(openai.BadRequestError, match=name):
                client.responses.create(**{"model": "m", "input": "Hi"} | request)
        for request, name in [
            ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
            ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "image"),
            ({"messages": "Hi"}, "messages"),
        ]:
            with pytest.raises(anthropic.BadRequestError, match=name) as refusal:
                other.messages.create(**{"model": "m", "messages": ASKED, "max_tokens": 3} | request)
            assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == (
                "error",
                "invalid_request_error",
            )
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            other.with_options(api_key="wrong").messages.create(model="m", messages=ASKED, max_tokens=3)
        with pytest.raises(openai.NotFoundError, match=r"/v1/embeddings.*--upstream"):
            client.embeddings.create(model="m", input="Hi")


class Embedder(StandIn):
    def answer(self, route, body):
        return {"data": [{"embedding": [0.5], "index": 0}], "route": route, "asked": body}


def test_upstream_gets_the_other_routes_with_its_own_key_and_not_the_clients(model, monkeypatch):
    monkeypatch.setenv("THEIRS", "their-key")
    with Embedder() as upstream:
        options = {"upstream": upstream.url, "api_key_env": {upstream.host: "THEIRS"}}
        with serving(model, key="ours", **options) as client:
            answer = client.embeddings.create(model="m", input="Hi")
            with pytest.raises(openai.NotFoundError):
                client.post("/%2e%2e/admin", cast_to=object, body={})
        body = """
            PATH += "/embeddings?"
            print(json.dumps(post({"input": "Ho"})))
            PATH = PATH.removesuffix("/embeddings?")
            ask("Hi")
        """
        episode = cftokens.record("", model, program=program(body), **options)
    assert (answer.route, answer.asked["input"], answer.data[0].embedding) == ("/v1/embeddings", "Hi", [0.5])
    assert json.loads(episode.text)["asked"]["input"] == "Ho"
    assert [headers["authorization"] for headers in upstream.headers] == ["Bearer their-key"] * 2


def test_a_program_whose_route_is_missing_is_told_which(model):
    with pytest.raises(cftokens.Error, match="no route POST /v1/embeddings"):
        cftokens.record("", model, program=program('PATH += "/embeddings?"\npost({})'))
