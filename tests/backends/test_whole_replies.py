"""Any OpenAI-compatible server as a model."""

import json
import os
import random
import time
from pathlib import Path

import pytest
import toys
from programs import CONVERSATION, program
from servers import serving
from stand_ins import StandIn, completion, failure

import cftokens

pytestmark = pytest.mark.filterwarnings("ignore")

TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
CALL = {"id": "theirs", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Oban"}'}}
SUMS = [{"question": f"What is {number} and 1?", "answer": number + 1, "odd": number % 2} for number in range(60)]
GATE = {"scorer": "number", "samples": 1, "max_drop": 0.2, "output": "e"}


def adder(body):
    return f"It is {int(body['messages'][-1]['content'].split()[2]) + 1}."


def dice(body):
    return f"I threw {random.Random(body['seed']).random():.4f}."


def test_every_sampling_setting_is_sent_and_the_trace_claims_no_noise(cli):
    with StandIn() as server:
        (data,) = cli(f"generate Hi --model {server.url} --system Brief --stop END --top-p 0.9 --json -o t.json").json
    (body,) = server.bodies
    sent = {"temperature": 0.7, "top_p": 0.9, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "seed": 42}
    assert body.items() >= (sent | {"stop": ["END"], "max_tokens": 8192}).items()
    assert [message["role"] for message in body["messages"]] == ["system", "user"]
    assert (data["text"], data["settings"]["coupling"], data["model"]["noise"]) == ("Hi.", "server", "own")
    assert cftokens.Trace.load("t.json").token_counts == (10, 3)
    for line in ("replay t.json", "explain t.json --scorer length", "export-noise t.json -o n.safetensors"):
        assert "noise" in cli(line, status=2).err
    assert "no tokens" in cli("counterfactual --trace t.json --replace Hi Ho --to a", status=2).err


def test_a_strict_server_gets_only_what_it_takes_unless_that_would_change_the_text():
    def reply(body):
        for name in ("top_k", "min_p", "logprobs", "seed"):
            if name in body:
                return failure(400, f"Unrecognized request argument supplied: {name}")
        if "max_tokens" in body:
            return failure(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
        return failure(400, "max_completion_tokens is too large") if body.get("max_completion_tokens", 0) > 99 else "Ok"

    with StandIn(reply) as server:
        assert cftokens.generate("Hi", server.url).text == "Ok"
        cftokens.generate("Hi", server.url, max_new_tokens=9)
        assert server.bodies[-1]["max_completion_tokens"] == 9
        with pytest.raises(cftokens.InputError, match="top_k"):
            cftokens.generate("Hi", server.url, top_k=5)


def test_a_chat_has_thinking_tool_calls_and_a_schema():
    def reply(body):
        if "response_format" in body:
            return '{"high": true}'
        if body["messages"][-1]["role"] == "tool":
            return "<think>Good.</think>At noon."
        return completion(None, "tool_calls", reasoning_content="Ask.", tool_calls=[CALL])

    with StandIn(reply) as server:
        chat, pieces = cftokens.Chat(server.url, tools=TOOLS), []
        first = chat.send("When is the tide?", pieces.append)
        second = chat.send({"role": "tool", "content": "12:00"})
        _, said, result = server.bodies[-1]["messages"]
        assert (
            cftokens.generate("High?", server.url, schema={"type": "object", "required": ["high"]}).reply
            == '{"high": true}'
        )
    assert (first.reasoning, first.content, first.tool_calls[0]["function"]) == ("Ask.", "", CALL["function"])
    assert "".join(pieces) == first.text
    assert said["tool_calls"] == first.tool_calls and result["tool_call_id"] == first.tool_calls[0]["id"]
    assert (second.reasoning, second.reply) == ("Good.", "At noon.")
    assert server.bodies[-1]["response_format"]["json_schema"]["schema"] == {"type": "object", "required": ["high"]}


def test_logprobs_are_kept_where_the_server_gives_them():
    answer = completion("é!")
    pieces = [([0xC3], -1.0), ([0xA9], -0.5), ([33], -2.0)]
    answer["choices"][0]["logprobs"] = {"content": [{"token": "", "bytes": b, "logprob": x} for b, x in pieces]}
    with StandIn(lambda _: answer) as server:
        steps = cftokens.generate("Hi", server.url).steps
    assert [(step.text, step.logprob) for step in steps] == [("", -1), ("é", -0.5), ("!", -2)]


@pytest.mark.parametrize(
    "options", ["--pattern a+", "--one-of yes", "--prefill So", "--coupling clock", "--decoder power", "--quantize 4"]
)
def test_what_it_cannot_do_is_refused_before_any_text_is_written(cli, options):
    Path("p.txt").write_text("One\n")
    with StandIn() as server:
        refusal = cli(f"eval p.txt --models a {server.url} --scorer length -o e {options}", status=2).err
    assert options.split()[0] in refusal
    assert not server.bodies and not list(Path().glob("e/runs/*.jsonl"))


def test_a_counterfactual_says_that_the_noise_was_not_shared(cli):
    with StandIn() as server:
        assert "edit" in cli(f"counterfactual Hi --from a --to {server.url} --replace a b", status=2).err
        shown = cli(f"counterfactual Hi --from a --to {server.url} --max-new-tokens 4 --html page.html").out
        cli("traces show last --html one.html")
    assert "Hi." in Path("one.html").read_text()
    for view in (shown, Path("page.html").read_text()):
        assert "The noise was not shared" in view and "Same noise" not in view and "highest total" not in view


def test_a_gate_passes_and_fails_on_servers_and_claims_nothing_of_noise(cli):
    Path("sums.json").write_text(json.dumps(SUMS))
    with StandIn(adder) as a, StandIn(adder) as b:
        line = f"eval sums.json --models {a.url} {b.url} --scorer number --samples 2 --max-drop 0.2 -o e"
        (result,) = cli(f"{line} --by odd --metric pass@2 --json").json
        (pair,) = result["pairs"]
        assert result["passed"] and result["coupling"] == "server" and len(result["groups"]) == 2
        assert [pair[name] for name in ("shared_noise", "kl", "cross", "samples_saved")] == [False, None, None, None]
        b.reply = lambda _: "It is 1000."
        assert "did not share their noise" in cli(f"{line} --sequential", status=3).out
    assert len(b.bodies) > 120 and len(list(Path("e/runs/set-aside").iterdir())) == 2


@pytest.mark.parametrize(
    "answer",
    [completion("It is", "length"), completion(None, "content_filter"), failure(400, "content_filter: no")],
)
def test_a_reply_that_the_server_cut_or_filtered_is_kept_and_unknown_even_under_a_limit(answer):
    with StandIn(lambda body: answer if body["seed"] % 2 else adder(body)) as a, StandIn(adder) as b:
        result = cftokens.evaluate(SUMS, [b.url, a.url], max_new_tokens=50, **GATE)
    assert result.models[1].unknown == pytest.approx(sum(body["seed"] % 2 for body in a.bodies) / 60)
    assert not result.passed and "cut short by the server" in result.gates[0].message


def test_a_gate_resumes_on_a_servers_rows_only_soon_after_an_interruption_and_for_the_same_model():
    def made_again(change):
        b.reply = lambda _: failure(400, "Not now.")
        with pytest.raises(cftokens.Error):
            cftokens.evaluate(SUMS, [a.url, b.url], **GATE)
        change()
        b.reply, before = adder, len(a.bodies)
        assert cftokens.evaluate(SUMS, [a.url, b.url], **GATE).passed
        return len(a.bodies) - before

    def wait_two_hours():
        for path in Path("e/runs").glob("*.jsonl"):
            os.utime(path, (time.time() - 7200,) * 2)

    with StandIn(adder) as a, StandIn(adder) as b:
        assert made_again(lambda: None) == 0
        assert made_again(wait_two_hours) == 60
        assert made_again(lambda: a.models[0].update(id="newer")) == 60
    assert cftokens.evaluate(SUMS, [a.url, b.url], **GATE | {"max_drop": None}).models[0].mean == 1
    with pytest.raises(cftokens.Error, match="cannot be reached"):
        cftokens.evaluate(SUMS, [a.url, b.url], **GATE)


def test_a_dry_run_counts_requests_and_tokens(cli):
    Path("sums.json").write_text(json.dumps(SUMS))
    with StandIn(adder) as server:
        shown = " ".join(cli(f"run sums.json --model {server.url} --samples 2 -o r.jsonl --dry-run").out.split())
    assert "about 120 requests, read about 1,200 tokens, and write about 360" in shown
    assert len(server.bodies) == 4


def test_a_server_can_judge():
    def judge(body):
        first, _ = body["messages"][0]["content"].split("[Answer B]")
        return "**A**" if "Oban" in first else "Answer: B."

    with StandIn(judge) as server:
        arms = [toys.scripted("Wick."), toys.scripted("Oban.")]
        result = cftokens.evaluate(["A port?"], arms, judge_model=server.url, samples=1, output="e")
    assert result.pairs[0].judge.win == 1 and server.bodies[0]["temperature"] == 0


def test_an_agent_is_recorded_on_a_server_and_forked_from_a_call():
    command = program(CONVERSATION)
    with StandIn(dice) as server, StandIn() as other:
        episode = cftokens.record("Throw.", server.url, program=command, output="e.json")
        assert cftokens.counterfactual("e.json", program=command).first_call is None
        assert len(server.bodies) == 3 and server.bodies[0]["max_tokens"] == 6
        forked = cftokens.counterfactual("e.json", other.url, program=command, from_call=1)
    assert [call.text for call in forked.counterfactual.calls] == [episode.calls[0].text, "Hi.", "Hi."]
    assert forked.unrepeatable is None
    with pytest.raises(cftokens.InputError, match="own noise"):
        cftokens.explain(episode, program=command, scorer="length")


def test_a_program_gets_the_servers_refusal_of_its_request():
    body = """
        print(post({"messages": [user("Long")]})["error"]["message"])
        ask("Short")
    """
    with StandIn(lambda body: failure(400, "Too long.") if "Long" in str(body) else "Hi.") as server:
        assert cftokens.record("", server.url, program=program(body)).text.strip() == "Too long"


def test_our_own_server_writes_the_local_models_text(folders):
    job = {"seed": 2**63 + 5, "max_new_tokens": 8, "temperature": 1.1, "top_k": 30}
    local = cftokens.generate("Hi", folders["a"], **job)
    with serving(folders["a"], top_p=0.5) as client:
        served = cftokens.generate("Hi", str(client.base_url), **job)
        (pair,) = cftokens.evaluate(
            ["Hi", "Ho"], [folders["a"], str(client.base_url)], scorer="length", output="e", **job
        ).pairs
    assert (served.text, served.settings.coupling) == (local.text, "step")
    assert pair.shared_noise and pair.identical > 0.9  # a reply spells out a control token, and a text does not
    with serving(folders["a"], coupling="clock") as client:
        assert cftokens.generate("Hi", str(client.base_url), **job).settings.coupling == "server"
