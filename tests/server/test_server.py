"""The server, through the real openai client on loopback."""

import json
import runpy
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest
import torch
import toys
from servers import PATIENCE, STORY, ask, serving

import cftokens
from cftokens.base import home
from cftokens.base.errors import Notice
from cftokens.server import service
from cftokens.server.api.routes import MAX_BODY_BYTES

SIZE = {"type": "object", "properties": {"size": {"enum": ["big", "small"]}}, "required": ["size"]}
TOOLS = [
    {"type": "function", "function": {"name": "order", "description": "Order a ship.", "parameters": SIZE}},
    {"type": "function", "function": {"name": "wait"}},
]
ENDLESS = {"max_tokens": 2000, "temperature": 0}


@pytest.fixture(scope="module")
def client(model):
    with serving(model) as client:
        yield client


def streamed(client, **parameters):
    """The reply that the client puts together from a stream."""
    with client.chat.completions.stream(model="any", messages=STORY, **parameters) as stream:
        stream.until_done()
        return stream.current_completion_snapshot


def post(client, body, route="chat/completions", **more):
    content = body if isinstance(body, bytes) else json.dumps(body)
    with httpx.Client(verify=False) as http:  # loading the certificates takes longer than the test
        return http.post(f"{client.base_url}{route}", content=content, timeout=PATIENCE, **more)


def reciting(*pieces):
    """A model that always writes these tokens, and then stops."""
    tokens = ["</s>", "y", *pieces]
    logits = torch.full((len(tokens), len(tokens)), -50.0)
    for token in range(len(tokens)):
        logits[token, (token + 1) % len(tokens)] = 50
    return toys.chain(tokens=tokens, logits=logits)


def test_a_seed_gives_the_text_of_generate_and_choices_count_up(client, model):
    reply = ask(client, seed=7, n=3, temperature=1, top_p=0.9, max_completion_tokens=9, extra_body={"top_k": 50})
    options = {"temperature": 1, "top_p": 0.9, "top_k": 50, "max_new_tokens": 9}
    alone = [cftokens.generate(STORY, model, seed=seed, **options) for seed in (7, 8, 9)]
    assert [choice.message.content for choice in reply.choices] == [trace.reply for trace in alone]
    assert [choice.finish_reason for choice in reply.choices] == ["length"] * 3
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(alone[0].prompt_token_ids), 27)


def test_requests_without_a_seed_differ(client):
    assert ask(client).choices[0].message.content != ask(client).choices[0].message.content


def test_a_busy_server_shares_its_batch_and_gives_the_same_texts():
    pair = toys.tiny()
    asked = [(f"Tell me {number} stories.", number, 0.5 + number / 10) for number in range(8)]
    alone = [
        cftokens.generate(text, pair, seed=seed, temperature=t, max_new_tokens=60).reply for text, seed, t in asked
    ]
    shapes = toys.passes(pair[0])

    def one(question):
        text, seed, temperature = question
        reply = ask(client, [{"role": "user", "content": text}], seed=seed, temperature=temperature, max_tokens=60)
        return reply.choices[0].message.content

    with serving(pair) as client, ThreadPoolExecutor(8) as threads:
        assert list(threads.map(one, asked)) == alone
    assert max(rows for rows, _ in shapes) > 1


def test_the_next_turn_of_a_conversation_is_not_read_from_its_start():
    pair = toys.tiny()
    longer = [*STORY * 8, {"role": "assistant", "content": "No."}, {"role": "user", "content": "Why?"}]
    alone = cftokens.generate(longer, pair, seed=1, max_new_tokens=12)
    with serving(pair) as client:
        ask(client, STORY * 8)
        shapes = toys.passes(pair[0])
        assert ask(client, longer, seed=1).choices[0].message.content == alone.text
    assert shapes[0][1] < len(alone.prompt_token_ids) / 3


def test_a_stream_adds_up_to_the_whole_reply(client):
    parameters = {"seed": 3, "n": 2, "stop": ["a", "th"], "max_tokens": 40, "logprobs": True}
    whole, pieces = ask(client, **parameters), streamed(client, stream_options={"include_usage": True}, **parameters)
    for a, b in zip(whole.choices, pieces.choices, strict=True):
        assert (a.message.content, a.finish_reason) == (b.message.content, b.finish_reason)
        assert [one.token for one in a.logprobs.content] == [one.token for one in b.logprobs.content]
    assert whole.usage == pieces.usage
    assert len(list(ask(client, seed=3, stream=True))) > 5


@pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI has given up this route, and other programs have not
def test_completions_take_raw_prompts(client, model):
    parameters = {"model": "any", "prompt": ["Once upon", "Name:"], "seed": 5, "n": 2}
    reply = client.completions.create(logprobs=2, **parameters)
    alone = [
        cftokens.generate(prompt, model, raw=True, seed=seed, max_new_tokens=12).text
        for prompt in parameters["prompt"]
        for seed in (5, 6)
    ]
    assert [choice.text for choice in reply.choices] == alone
    assert len(reply.choices[0].logprobs.tokens) == len(reply.choices[0].logprobs.text_offset) == 12
    texts = [""] * 4
    for chunk in client.completions.create(stream=True, **parameters):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == alone


def test_logprobs_are_the_models_own_whatever_the_temperature(client):
    reply = ask(client, seed=1, temperature=2, logprobs=True, top_logprobs=3)
    trace = cftokens.Trace.load(reply.id)
    with torch.no_grad():
        logits = toys.tiny()[0](torch.tensor([trace.prompt_token_ids + trace.token_ids])).logits[0]
    expected = logits[len(trace.prompt_token_ids) - 1 : -1].log_softmax(1)
    for entry, token, row in zip(reply.choices[0].logprobs.content, trace.token_ids, expected, strict=True):
        assert entry.logprob == pytest.approx(float(row[token]), abs=1e-3)
        assert [one.logprob for one in entry.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)


def test_a_response_format_is_kept(client):
    schema = SIZE | {"additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "size", "schema": schema}}
    reply = ask(client, seed=1, max_tokens=400, response_format=wanted)
    assert json.loads(reply.choices[0].message.content)["size"] in ("big", "small")
    assert ask(client, response_format={"type": "json_object"}).choices[0].message.content.lstrip().startswith("{")


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"order", "wait"}),
        ({"type": "function", "function": {"name": "order"}}, {"order"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}, {"wait"}),
    ],
)
def test_a_required_call_always_parses_and_replays(client, choice, names):
    reply = ask(
        client, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, seed=0, n=3, max_tokens=400, stop="name"
    )
    for one in reply.choices:
        (call,) = one.message.tool_calls
        assert (one.finish_reason, one.message.content) == ("tool_calls", None)
        assert call.function.name in names
        assert json.loads(call.function.arguments) in ({}, {"size": "big"}, {"size": "small"})
    assert cftokens.replay(reply.id).agreement == 1


def test_a_template_that_ignores_tools_is_told_of_them_and_of_past_calls(client, model):
    first = ask(client, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "wait"}}, max_tokens=400)
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "It is late."}
    history = [{"role": "developer", "content": "Be brief."}, *STORY, message, result]
    seen = model.table.shown(cftokens.Trace.load(ask(client, history, tools=TOOLS).id).prompt_token_ids)
    parts = ("system\nBe brief.", "Order a ship.", '"name": "wait", "arg', "user\nThe tool wait returned:\nIt is late.")
    assert all(part in seen for part in parts)
    typed = cftokens.Trace.load(ask(client, history, tools=TOOLS, response_format={"type": "json_object"}).id)
    assert '{"type":"object"}' in typed.prompt.system
    assert typed.prompt.question.endswith("in JSON.")
    without = cftokens.Trace.load(ask(client, tools=TOOLS, tool_choice="none").id)
    assert "ship" not in model.table.shown(without.prompt_token_ids)


@pytest.mark.filterwarnings("ignore:The model will not see")
def test_thinking_content_and_calls_come_apart_in_a_stream_too():
    call = '{"name": "order", "arguments": {"size": "big"}}'
    with serving(
        reciting("<think>", "Hm.", "</think>", "At once.", "<tool_call>", call, "</tool_call>", " Done.")
    ) as client:
        for reply in (ask(client, tools=TOOLS, seed=1), streamed(client, tools=TOOLS, seed=1)):
            message = reply.choices[0].message
            assert (message.reasoning_content, message.content) == ("Hm.", "At once. Done.")
            assert [(one.function.name, one.function.arguments) for one in message.tool_calls] == [
                ("order", '{"size": "big"}')
            ]
            assert reply.choices[0].finish_reason == "tool_calls"
        for reply in (ask(client), streamed(client)):
            assert reply.choices[0].message.content == f"At once.<tool_call>{call}</tool_call> Done."
            assert not reply.choices[0].message.tool_calls


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logit_bias": {"5": 100}}, "logit_bias"),
        ({"draft": "gpt2"}, "`draft`"),
        ({"temperature": -1}, "`temperature`"),
        ({"temperature": "hot"}, "`temperature`"),
        ({"max_tokens": 0}, "`max_tokens`"),
        ({"top_n_sigma": 1}, "`top_n_sigma`"),
        ({"enable_thinking": False}, "`enable_thinking`"),
        ({"response_format": {"type": "json_object", "regex": "a"}}, "regex"),
        ({"n": 129}, "`n`"),
        ({"stop": ["a"] * 17}, "`stop`"),
        ({"top_logprobs": 2}, "`logprobs`"),
        ({"messages": []}, "`messages`"),
        ({"messages": [{"role": "king", "content": "Hi"}]}, "role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "images"),
        ({"messages": [{"role": "user", "content": "q" * 3000}], "stream": True}, "Shorten the prompt"),
        ({"messages": [{"role": "user", "content": "q" * 10**6}]}, "characters"),
        ({"tools": "tools.json"}, "`tools`"),
        ({"tools": [{"type": "function", "function": {}}]}, "name"),
        ({"tool_choice": "required"}, "no tool"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "sink"}}}, "sink"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": "schema.json"}}}, "schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}}, "llguidance"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_its_fault(client, change, named):
    response = post(client, {"messages": STORY} | change)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert named in error["message"]


@pytest.mark.parametrize(
    "form", [{"type": "json_object", "schema": SIZE}, {"type": "json_schema", "json_schema": SIZE}]
)
def test_a_schema_in_another_place_is_enforced(client, form):
    closed = SIZE | {"additionalProperties": False}
    form = {key: closed if value is SIZE else value for key, value in form.items()}
    reply = ask(client, response_format=form, max_tokens=400, seed=0).choices[0].message.content
    assert json.loads(reply)["size"] in ("big", "small")


def test_a_seed_of_minus_one_is_a_random_one(client):
    assert len({ask(client, seed=-1, max_tokens=12).choices[0].message.content for _ in range(4)}) > 1


def test_hints_that_the_template_cannot_use_change_nothing(client):
    plain, hinted = (ask(client, seed=1, **more) for more in ({}, {"verbosity": "low", "reasoning_effort": "high"}))
    assert plain.choices[0].message == hinted.choices[0].message


def test_a_client_that_sends_only_its_last_exchange_gets_new_call_ids():
    ids, last = [], []
    with serving(cftokens.load(*toys.scripted('<tool_call>{"name": "wait"}</tool_call>'))) as client:
        for _ in range(4):
            message = ask(client, [*STORY, *last], tools=TOOLS, seed=7).choices[0].message
            ids.append(message.tool_calls[0].id)
            last = [message, {"role": "tool", "tool_call_id": ids[-1], "content": "Done."}]
    assert len(set(ids)) == 4


def test_a_prompt_that_is_too_long_gets_the_code_that_frameworks_know(client):
    with pytest.raises(openai.BadRequestError) as refused:
        ask(client, [{"role": "user", "content": "q" * 3000}])
    assert refused.value.code == "context_length_exceeded"


@pytest.mark.filterwarnings("ignore:The model will not see")
def test_the_example_agent_calls_its_tool_and_sends_back_the_result(monkeypatch):
    call = '<tool_call>\n{"name": "calculate", "arguments": {"a": 7, "operation": "multiply", "b": 14}}\n</tool_call>'
    agent = runpy.run_path(Path(__file__).parents[2] / "examples/agent.py")
    with serving(reciting(call)) as client:
        monkeypatch.setenv("OPENAI_BASE_URL", str(client.base_url))
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        agent["answer"]("What is 7 times 14? Say")
    assert "calculate returned:\n98" in cftokens.Trace.load(home.stored()[0]).prompt.question
    assert "failed" in agent["calculate"]('{"a": 1, "operation": "divide", "b": 0}')


def test_what_cannot_change_the_text_is_ignored(client):
    more = {"user": "me", "store": True, "frequency_penalty": 0, "extra_body": {"cache_prompt": True, "draft": None}}
    assert ask(client, seed=-2, **more).choices == ask(client, seed=-2).choices


def test_bodies_and_routes_that_are_unusable_get_openais_form_too(client):
    for body, status in ((b"{", 400), (b"[]", 400), (b"[" * 5000, 400), (b" " * (MAX_BODY_BYTES + 1), 413)):
        response = post(client, body)
        assert (response.status_code, bool(response.json()["error"]["message"])) == (status, True)
    with pytest.raises(openai.NotFoundError, match="--upstream"):
        client.post("/embeddings", cast_to=object, body={})


@pytest.mark.parametrize("headers", [{"Host": "example.test"}, {"Origin": "http://example.test"}])
def test_other_sites_are_refused(client, headers):
    assert post(client, {"messages": STORY}, headers=headers).status_code == 403


def test_a_key_is_checked_and_only_the_listed_models_answer(folders):
    with serving(folders["a"], folders["b"], key="sesame", stores=False, seed=4) as client:
        assert [one.id for one in client.models.list()] == [folders["a"], folders["b"]]
        reply = ask(client, model=folders["b"])
        with pytest.raises(openai.NotFoundError, match="cannot load"):
            ask(client, model=folders["c"])
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="barley").models.list()
    assert reply.choices[0].message.content == cftokens.generate(STORY, folders["b"], seed=4, max_new_tokens=12).text
    assert not home.stored()


def test_another_address_needs_a_key(cli):
    assert "--api-key" in cli("serve --model a --host 0.0.0.0", status=2).err


def test_a_client_that_hangs_up_frees_its_row_and_a_full_queue_answers_429(monkeypatch):
    pair = toys.tiny()
    shapes = toys.passes(pair[0])
    pair[0].register_forward_pre_hook(lambda *_: time.sleep(0.002))
    monkeypatch.setattr(service, "MAX_QUEUE", 2)
    with serving(pair, batch_size=1) as client:
        with ask(client, stream=True, **ENDLESS) as stream:
            next(stream)
            with pytest.raises(openai.RateLimitError):
                ask(client, n=2)
        with pytest.raises(openai.APITimeoutError):
            ask(client, timeout=0.2, **ENDLESS)
        assert ask(client).choices[0].finish_reason
    assert len(shapes) < 1500


def test_a_reply_is_a_stored_trace_but_never_the_last(client, cli):
    own = cli("generate Hi --model a --max-new-tokens 3").out
    reply = ask(client, seed=2, n=11)
    assert cftokens.Trace.load(reply.id).text == reply.choices[0].message.content
    assert cftokens.Trace.load(reply.id.removesuffix("0") + "1").text == reply.choices[1].message.content
    assert cli(f"replay {reply.id} --json").json[0]["agreement"] == 1
    assert reply.id in cli("traces").out
    assert cftokens.counterfactual(reply.id).first_divergence is None
    assert cftokens.Trace.load("last").text + "\n" == own


def test_a_disk_that_takes_no_trace_does_not_stop_the_serving(client):
    Path("home").write_text("This file stands where the folder should be.")
    with pytest.warns(Notice, match="The server goes on") as warned:
        assert all(ask(client).choices[0].message.content for _ in range(2))
    assert sum("goes on" in str(one.message) for one in warned) == 1
