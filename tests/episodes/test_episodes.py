"""Recording a program, replaying its calls, and running it again with a change."""

import json
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from programs import CONVERSATION, program

import cftokens
from cftokens import Episode, InputError
from cftokens.base.errors import Notice
from cftokens.records.episode import CallKey


def replies(episode):
    return [call.text for call in episode.calls]


def by_key(episode):
    return {request.key: call.token_ids for request, call in zip(episode.requests, episode.calls, strict=True)}


@pytest.fixture
def agent():
    return program(CONVERSATION)


@pytest.fixture
def episode(agent, model):
    return cftokens.record("Tell me a story.", model, program=agent)


def test_an_episode_holds_every_call_and_nothing_of_the_environment(agent, model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "a-real-secret")
    episode = cftokens.record("Tell me a story.", model, program=shlex.join(agent), output="episode.json")
    assert (episode.prompt, episode.exit_status, episode.failure) == ("Tell me a story.", 0, None)
    assert episode.text.splitlines() == [ascii(call.reply) for call in episode.calls]
    assert [len(call.prompt.messages) for call in episode.calls] == [2, 4, 6]
    assert len({call.seed for call in episode.calls} - {7}) == 3
    assert Episode.load("episode.json") == episode
    assert not any(word in Path("episode.json").read_text() for word in ("a-real-secret", "127.0.0.1"))

    Path("agent.py").unlink()
    replayed = cftokens.replay("episode.json")
    assert (replayed.traces, replayed.agreement) == (3, 1)
    assert (
        cftokens.generate(episode.calls[2].prompt, model, **episode.calls[2].settings.options()).text
        == replies(episode)[2]
    )


def test_the_noise_of_a_call_never_changes():
    assert CallKey("0" * 24, 2, 1).seed(42) == 8553275737519647


def test_options_override_the_programs_own(agent, model, episode):
    other = cftokens.record("Tell me a story.", model, program=agent, system="Be long.", max_new_tokens=3, seed=1)
    assert {(call.prompt.system, call.settings.max_new_tokens, call.settings.temperature) for call in other.calls} == {
        ("Be long.", 3, 1)
    }
    assert other.requests[0].question.prompt.system == "Be brief."
    assert [request.key for request in other.requests] == [request.key for request in episode.requests]
    assert not {call.seed for call in other.calls} & {call.seed for call in episode.calls}


def test_a_counterfactual_is_the_episode_that_the_other_model_records(agent, episode, folders):
    result = cftokens.counterfactual(episode, folders["b"], program=agent)
    recorded = cftokens.record("Tell me a story.", folders["b"], program=agent)
    assert replies(result.counterfactual) == replies(recorded) != replies(episode)
    assert [call.seed for call in recorded.calls] == [call.seed for call in episode.calls]
    same = [a == b for a, b in zip(replies(episode), replies(recorded), strict=True)]
    assert (result.first_call, result.unrepeatable) == (same.index(False), None)
    audit = cftokens.replay(episode, folders["b"])
    assert audit.mismatches[0].call == result.first_call


def test_a_change_applies_from_a_call_on_or_to_one_call(agent, episode, folders):
    later = cftokens.counterfactual(episode, folders["c"], program=agent, from_call=1)
    assert later.counterfactual.calls[0] is episode.calls[0]
    assert [Path(call.model.name).name for call in later.counterfactual.calls] == ["a", "c", "c"]
    assert later.first_call == 1
    assert later.counterfactual.changes[0].endswith("from call 1 on")

    one = cftokens.counterfactual(episode, program=agent, only_call=1, seed=5).counterfactual
    assert [a.seed == b.seed for a, b in zip(one.calls, episode.calls, strict=True)] == [True, False, True]
    # A counterfactual of that keeps what each call had.
    again = cftokens.counterfactual(one, program=agent, from_call=1, max_new_tokens=2).counterfactual
    assert [call.seed for call in again.calls] == [call.seed for call in one.calls]
    assert cftokens.replay(later.counterfactual).agreement == cftokens.replay(again).agreement == 1


@pytest.mark.parametrize("coupling", ["step", "clock"])
def test_an_edited_reply_goes_on_as_an_edited_text_does(agent, model, coupling):
    episode = cftokens.record("Tell me a story.", model, program=agent, coupling=coupling)
    old = next(step.text for step in episode.calls[1].steps[1:] if step.text)
    result = cftokens.counterfactual(episode, program=agent, from_call=1, replace=(old, " Maeve"))
    alone = cftokens.counterfactual(episode.calls[1], replace=(old, " Maeve")).counterfactual
    edited = result.counterfactual
    assert (result.first_call, edited.calls[1].token_ids) == (1, alone.token_ids)
    assert " Maeve" in edited.calls[2].prompt.messages[4].content
    edited.save("edited.json")
    assert cftokens.replay("edited.json").agreement == 1
    assert " Maeve" in cftokens.counterfactual("edited.json", program=agent, top_k=200).counterfactual.calls[1].text


def test_a_tools_result_can_be_edited(agent, episode):
    result = cftokens.counterfactual(episode, program=agent, replace_input=("Result 1", "The sea"))
    edited = result.counterfactual
    assert edited.calls[:2] == episode.calls[:2]
    assert edited.calls[2].prompt.messages[-1].content.startswith("The sea: ")
    assert edited.requests[2].question == episode.requests[2].question
    assert (edited.calls[2].seed, result.unrepeatable) == (episode.calls[2].seed, None)


def test_parallel_calls_keep_their_noise_in_any_order(model):
    agent = program("""
        from concurrent.futures import ThreadPoolExecutor
        order = -1 if os.path.exists("reversed") else 1
        roles = [[{"role": "system", "content": role}, user("Alike")] for role in ("Writer", "Critic")]
        with ThreadPoolExecutor() as pool:
            print(ascii(list(pool.map(ask, ["Lyra", "Maeve", "the sea"][::order]))[::order]))
        if PROMPT:
            print(ascii([ask(messages) for messages in roles[::order]][::order]))
    """)
    first, with_alike = (cftokens.record(prompt, model, program=agent) for prompt in ("", "roles"))
    Path("reversed").touch()
    second = cftokens.record("", model, program=agent)
    assert (second.text, by_key(second)) == (first.text, by_key(first))
    for change in ({}, {"model": model}):
        result = cftokens.counterfactual(with_alike if not change else first, program=agent, **change)
        assert (result.first_call, result.unrepeatable) == (None, None)
        assert result.counterfactual.text == result.factual.text


def test_a_retry_is_the_same_call_and_a_repeat_is_another(model):
    agent = program("""
        body = {"messages": [user("Hi")]}
        first = post(body)
        retried = post(body, headers={"x-stainless-retry-count": "1"})
        repeated = post(body | {"n": 2}, headers={"x-stainless-retry-count": "0"})
        print(first["choices"] == retried["choices"], first["id"] == retried["id"] != repeated["id"])
    """)
    episode = cftokens.record("", model, program=agent)
    assert episode.text == "True True\n"
    assert [request.key.repeat for request in episode.requests] == [0, 1, 2]
    assert len(set(replies(episode))) == 3


def test_the_openai_client_streams_calls_tools_and_repeats(model):
    Path("agent.py").write_text("""
import openai
client = openai.OpenAI()
tool = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}
messages = [{"role": "user", "content": "Hi"}]
reply = client.chat.completions.create(
    model="any", messages=messages, tools=[tool], tool_choice="required", parallel_tool_calls=False, max_tokens=150
)
(call,) = reply.choices[0].message.tool_calls
messages += [reply.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "the sea"}]
stream = client.chat.completions.create(model="any", messages=messages, max_tokens=5, stream=True)
print(call.id, ascii("".join(chunk.choices[0].delta.content or "" for chunk in stream)))
""")
    agent = [sys.executable, "agent.py"]
    episode = cftokens.record("", model, program=agent, output="episode.json")
    assert episode.text == f"{episode.calls[0].tool_calls[0]['id']} {episode.calls[1].reply!a}\n", episode.stderr
    result = cftokens.counterfactual("episode.json", model, program=agent)
    assert (result.counterfactual.text, result.first_call, result.unrepeatable) == (episode.text, None, None)


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ('ask([user("Hi"), user(f"It is {chr(88 + n)} now")])', r"differed in message 1 \(user\): “X” → “Y”"),
        ('ask(f"Job {chr(88 + n)}")', "call 0 differed in message 0"),
        ('ask("Hi", top_p=0.5 + n / 4)', "the request of call 0 differed"),
        ('ask("Hi"); print(n)', "its output differed"),
        ('ask("Hi"); n and ask("More")', "it made a further call"),
    ],
)
def test_a_program_that_is_not_repeatable_is_named(model, body, said):
    """A digit in a request would count as a clock."""
    agent = program(f'n = int(os.path.exists("later"))\n{body}')
    episode = cftokens.record("", model, program=agent)
    Path("later").touch()
    with pytest.warns(Notice, match=f"not repeatable.*{said}"):
        assert cftokens.counterfactual(episode, program=agent).unrepeatable


def test_bad_changes_are_refused_before_the_program_runs(agent, episode):
    program(f"open({str(Path('ran').absolute())!r}, 'w')")
    for change, said in [
        ({"program": None}, "never taken from a file"),
        ({"program": "no-such-command x"}, "no command 'no-such-command'"),
        ({"program": "python agent.py | tee log"}, "No shell runs"),
        ({"program": "KEY=1 python agent.py"}, "No shell runs"),
        ({"program": "agent.py"}, "not executable"),
        ({"program": "python 'agent.py"}, "quotes"),
        ({"from_call": 3}, "has 3 calls"),
        ({"from_call": 1, "only_call": 1}, "Use one of them"),
        ({"replace": ("nowhere", "x")}, "in no reply"),
        ({"replace_input": ("Result 1", "x"), "only_call": 0}, "in no message of call 0"),
        ({"replace_token": "random"}, "use `replace`"),
        ({"prefill": "x"}, "cannot go with `program`"),
        ({"jobs": 2}, "only one"),
        ({"temprature": 1}, "Use temperature"),
    ]:
        with pytest.raises(InputError, match=said):
            cftokens.counterfactual(episode, **{"program": agent} | change)
    with pytest.raises(InputError, match="none here"):
        cftokens.counterfactual(episode.calls[0], from_call=1)
    assert not Path("ran").exists()


def test_a_damaged_episode_is_named_and_a_call_can_be_named(episode):
    episode.save("episode.json")
    assert cftokens.compare("episode.json#2", episode.calls[2]).first_divergence is None
    assert (
        cftokens.compare(
            "episode.json", replace(episode, calls=episode.calls[:2], requests=episode.requests[:2])
        ).first_call
        == 2
    )
    with pytest.raises(InputError, match="no call 3"):
        cftokens.replay("episode.json#3")
    with pytest.raises(InputError, match="Name one of its calls"):
        cftokens.export_noise("episode.json", "noise.safetensors")
    data = episode.to_dict()
    for damage, said in [({"requests": []}, "damaged"), ({"calls": 3}, "damaged"), ({"format": 99}, "newer")]:
        Path("bad.json").write_text(json.dumps(data | damage))
        with pytest.raises(InputError, match=said):
            cftokens.replay("bad.json")
