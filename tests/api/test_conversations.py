"""Tools, prefills, thinking, penalties and turns."""

import dataclasses
import json
import warnings
from pathlib import Path

import pytest
import torch
import toys

import cftokens
from cftokens.text import replies
from cftokens.text.prompt import Prompt

FILES = Path(__file__).parents[1] / "fixtures/prompt-files"
SHORT = {"max_new_tokens": 8}
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages if m.role != 'developer' %}<|turn|>{{ m.role }}\n{{ m.content or '' }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}</s>{% endfor %}<|turn|>assistant\n"
    "{{ '<think>\n' if enable_thinking }}{% set form = '%d %b' ~ ' %Y' %}{{ strftime_now(form) if dated }}"
)


@pytest.fixture(scope="module")
def pair():
    return toys.tiny(tokenizer=toys.byte_tokenizer(TEMPLATE))


def says(*pieces, special=()):
    """A model that answers "Q" with these pieces."""
    tokens = ["</s>", "Q", *pieces]
    network, tokenizer = toys.chain(tokens=tokens, logits=40 * torch.eye(len(tokens)).roll(1, 1))
    tokenizer.add_special_tokens({"additional_special_tokens": list(special)})
    return network, tokenizer


@pytest.mark.parametrize("content", ["", None])
def test_tools_calls_and_variables_reach_the_template(pair, content):
    record = json.loads((FILES / "tool-call.jsonl").read_bytes())
    record["messages"][1]["content"] = content
    expected = pair[1].apply_chat_template(
        record["messages"], tools=record["tools"], add_generation_prompt=True, enable_thinking=True
    )["input_ids"]
    options = SHORT | {"chat_options": {"enable_thinking": True}}
    cftokens.generate(record["messages"], pair, tools=record["tools"], **options).save("t.json")
    with pytest.warns(UserWarning, match="tools are passed"):
        made = [cftokens.run([record], pair, output="r.jsonl", **options).generated for _ in range(2)]
    for trace in (cftokens.Trace.load("t.json"), *cftokens.read_run("r.jsonl")):
        assert trace.prompt_token_ids == expected and cftokens.replay(trace, pair).agreement == 1
    assert made == [1, 0]


def test_each_has_a_to_form_and_stays_unless_changed(cli, pair):
    toys.saved(pair, "m")
    Path("tools.json").write_text('[{"name": "</s>"}]')
    first = "counterfactual Hi --from ./m --max-new-tokens 4 --json --prefill So --chat-option dated=true"
    (found,) = cli(f"{first} --tools tools.json --to-prefill No --to-chat-option enable_thinking=True").json
    before, after = (found[side]["prompt"] for side in ("factual", "counterfactual"))
    assert after == before | {"prefill": "No", "chat_options": {"dated": True, "enable_thinking": True}}
    assert found["factual"]["prompt_token_ids"].count(pair[1].eos_token_id) == 1  # the tool's name stays text
    assert "takes KEY=VALUE" in cli("generate Hi --chat-option x", status=2).err
    assert "not one" in cli("generate Hi --model a --chat-option chat_template=x", status=2).err
    assert "a backslash and an n" in cli(r"generate Hi --model a --max-new-tokens 1 --stop \n").err


def test_a_template_tells_the_prompts_own_date(pair):
    prompt = dataclasses.replace(Prompt.of("Hi", chat_options={"dated": True}), date="2020-02-03")
    assert pair[1].decode(cftokens.generate(prompt, pair, **SHORT).prompt_token_ids).endswith("\n03 Feb 2020")


def test_a_prefill_is_prompt_and_not_output(pair):
    plain = cftokens.generate("Hi", pair, temperature=0, **SHORT)
    trace = cftokens.generate("Hi", pair, prefill="Once upon", **SHORT)
    assert pair[1].decode(trace.prompt_token_ids) == pair[1].decode(plain.prompt_token_ids) + "Once upon"
    assert trace.reply == trace.text and trace.reasoning is None and not trace.forced
    with pytest.raises(cftokens.InputError, match="encoder-decoder"):
        cftokens.generate("Hi", toys.tiny("t5"), prefill="So")


def test_what_a_template_drops_is_reported(pair, model):
    with pytest.raises(cftokens.InputError, match="role 'developer'"):
        cftokens.generate([{"role": "developer", "content": "Hi"}, {"role": "user", "content": "Hi"}], pair)
    with pytest.warns(UserWarning, match="use `prefill`"):
        cftokens.generate([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So"}], model, **SHORT)


HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"


@pytest.mark.parametrize(
    ("opening", "output", "parts"),
    [
        ("", " Plain. ", (None, " Plain. ")),
        ("", "Use <think> tags.", (None, "Use <think> tags.")),
        ("", "<think>\nHm.\n</think>\n\nYes", ("Hm.", "Yes")),
        ("", "[THINK]Hm.[/THINK]Yes", ("Hm.", "Yes")),
        ("", "<think>Hm, it is", ("Hm, it is", "")),
        ("<think>", "Hm.</think>Yes", ("Hm.", "Yes")),
        ("<think>", "Hm, it is", ("Hm, it is", "")),
        ("<think>So", " far</think>Yes", (" far", "Yes")),
        ("<think></think>It", " is", ("", " is")),
        ("", HARMONY + "final<|message|>Yes", ("Hm.", "Yes")),
        ("", HARMONY + "fin", ("Hm.", "")),
        ("", HARMONY + "commentary to=f<|message|>{}", ("Hm.", "<|channel|>commentary to=f<|message|>{}")),
    ],
)
def test_thinking_is_split_off(opening, output, parts):
    assert replies.parse(output, opening) == replies.Parsed(*parts)


@pytest.mark.parametrize("special", [(), ("<think>", "</think>", "<tool_call>")])
def test_markers_are_found_whether_or_not_they_are_special(special):
    pair = says("<think>", "4", "</think>", "<tool_call>", "5", special=special)
    pieces = []
    trace = cftokens.generate("Q", pair, on_text=pieces.append)
    assert (trace.reasoning, trace.reply) == ("4", "<tool_call>5") and ("<think>" in trace.text) != bool(special)
    assert trace.text[replies.reply_start(trace.text, trace.reasoning, trace.reply) :].endswith("5")
    assert [isinstance(piece, replies.Thought) for piece in pieces if piece.isdigit()] == [True, False]
    cut = cftokens.generate("Q", pair, max_new_tokens=2)
    assert (cut.reasoning, cut.reply) == ("4", "")

    job = {"arms": {"whole": {"model": pair}, "cut": {"model": pair, "max_new_tokens": 2}}, "output": "e", "samples": 1}
    with warnings.catch_warnings(record=True, action="always") as said:
        whole, cut = cftokens.evaluate([{"prompt": "Q", "answer": 5}], scorer="number", **job).models
        assert (whole.mean, whole.unanswered, cut.mean, cut.unanswered) == (1, 0, 0, 1)
        mine = cftokens.evaluate([{"prompt": "Q", "answer": 5}], scorer=cftokens.scorer("number"), **job).models
        found = cftokens.evaluate([{"prompt": "Q", "answer": 5}], scorer="regex:<tool_call>", **job).models[0].mean
        cftokens.generate("Q", pair, stop="<tool_call>")
    assert [model.mean for model in mine] == [1, 0] and found == 1
    assert sum("<tool_call>" in str(one.message) for one in said) == bool(special)


def test_a_template_may_open_the_thought(pair):
    trace = cftokens.generate("Hi", pair, chat_options={"enable_thinking": True}, **SHORT)
    trace.save("t.json")
    assert (trace.reasoning, trace.reply) == (trace.text.strip(), "") and cftokens.Trace.load("t.json") == trace


PENALTIES = {"repetition_penalty": 5, "presence_penalty": 0.7}


@pytest.mark.parametrize(
    "more", [{}, {"coupling": "clock"}, {"draft": "lookup", "accept": "rejection", "lookahead": 2}]
)
def test_penalties_give_the_enumerated_law(more):
    pair, options = toys.chain(), {"max_new_tokens": 4, "temperature": 1}
    texts = toys.sampled(pair, 2000, **options, **PENALTIES, **more)

    def fit(**penalties):
        law = toys.exact_distribution(pair, "b", **options, **penalties)
        return toys.fit(texts, {tokens: mass for (tokens, _), mass in law.items()})

    assert fit(**PENALTIES) > 0.001 and max(fit(repetition_penalty=5), fit(presence_penalty=0.7)) < 1e-6


@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_the_repetition_penalty_is_that_of_transformers(kind):
    network, tokenizer = toys.tiny(kind, forced_eos_token_id=None)
    trace = cftokens.generate("Hi", network, tokenizer, temperature=0, repetition_penalty=3, max_new_tokens=30)
    theirs = network.generate(torch.tensor([trace.prompt_token_ids]), repetition_penalty=3.0, max_new_tokens=30)
    assert theirs[0, -len(trace.token_ids) :].tolist() == trace.token_ids


@pytest.mark.parametrize("coupling", ["step", "clock"])
def test_penalties_keep_the_promises(folders, coupling):
    options = {"coupling": coupling, "max_new_tokens": 30, "temperature": 0.3, **PENALTIES}
    trace = cftokens.generate("Hi", folders["a"], **options)
    assert (
        cftokens.generate("Hi", folders["a"], draft=folders["b"], lookahead=3, **options).token_ids == trace.token_ids
    )
    assert cftokens.replay(trace).agreement == 1
    assert cftokens.counterfactual(trace, replace_token=(9, trace.token_ids[9])).first_divergence is None
    assert cftokens.counterfactual(trace, repetition_penalty=1, presence_penalty=0).first_divergence is not None
    observed = cftokens.observe("Hi", "the sea the sea the sea", folders["a"], **options | {"temperature": 1})
    assert cftokens.counterfactual(observed).counterfactual.text.startswith(observed.text)


def test_hindsight_under_penalties_has_the_joint_law_of_forward_coupling():
    pair, options = toys.chain(tokens=["</s>", "a", "b"]), {"max_new_tokens": 3, "temperature": 1}
    factuals, others = (toys.sampled(pair, 4000, **options, **more) for more in (PENALTIES, {}))
    forward = [other == factual for factual, other in zip(factuals, others, strict=True) if factual == (1, 0)]
    options |= {"complete": True, **PENALTIES}
    observed = [cftokens.observe("b", "a", pair, seed=seed, **options) for seed in range(200)]
    again = [cftokens.counterfactual(one, repetition_penalty=1, presence_penalty=0) for one in observed]
    kept = sum(one.first_divergence is None for one in again) / 200
    assert kept == pytest.approx(sum(forward) / len(forward), abs=0.1) and kept < 0.7  # 1, if hindsight ignored them


def test_a_chat_keeps_its_cache_and_each_turn_has_its_own_noise():
    network, tokenizer = toys.tiny()
    chat, shapes = cftokens.Chat(network, tokenizer, system="Be brief. " * 9, **SHORT), toys.passes(network)
    first = chat.send("Hi")
    shapes.clear()
    second = chat.send("Hi")
    assert max(length for _, length in shapes) <= len(second.prompt_token_ids) - len(first.prompt_token_ids)
    assert [message.content for message in second.prompt.messages[1:]] == ["Hi", first.reply, "Hi"]
    assert chat.traces == [first, second] and first.seed == 42 != second.seed
    assert cftokens.generate(second.prompt, network, tokenizer, seed=second.seed, **SHORT).token_ids == second.token_ids


def test_a_chats_counterfactual_plays_the_later_turns_again(folders):
    def played(model, *messages, **options):
        chat = cftokens.Chat(model, coupling="clock", **SHORT, **options)
        for message in messages:
            chat.send(message)
        return chat

    def texts(chat):
        return [trace.token_ids for trace in chat.traces]

    chat = played(folders["a"], "Hi", "More", "Bye")
    assert texts(chat.counterfactual()) == texts(chat)
    assert texts(chat.counterfactual(turn=1, message="Less")) == texts(played(folders["a"], "Hi", "Less", "Bye"))
    other = chat.counterfactual(model=folders["c"], system="S")
    assert texts(other) == texts(played(folders["c"], "Hi", "More", "Bye", system="S"))
    with pytest.raises(cftokens.InputError, match="no turn 3"):
        chat.counterfactual(turn=3, message="Less")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"template": "{turns}"}])
def test_a_files_turns_run_as_a_chat_does(model, options):
    job = {"output": "r.jsonl", **SHORT, **options}
    assert [cftokens.run(FILES / "turns.jsonl", model, samples=n, **job).generated for n in (1, 2)] == [1, 1]
    row = next(cftokens.read_run("r.jsonl"))
    chat = cftokens.Chat(model, seed=row.earlier[0].seed, **SHORT)
    turns = [chat.send(message).token_ids for message in ("Describe a harbour.", "Now make it rhyme.")]
    assert turns == [row.earlier[0].token_ids, row.token_ids] and row.id == 1
    assert (cftokens.replay("r.jsonl").traces, cftokens.replay("r.jsonl").agreement) == (4, 1)
    with pytest.raises(cftokens.InputError, match="has changed"):
        cftokens.run([{"id": 1, "turns": ["Describe a harbour.", "Stop."]}], model, **job)


def test_an_edit_of_the_replys_first_word_keeps_the_end_of_the_thought():
    pair = says("[THINK]", "hm", "[/THINK]", "Yes", "!", special=("[THINK]", "[/THINK]"))
    edited = cftokens.counterfactual(cftokens.generate("Q", pair), pair, replace=("Yes", "!")).counterfactual
    assert (edited.reasoning, edited.reply) == ("hm", "!")


def test_a_chat_owns_what_it_was_sent(folders):
    chat, message = cftokens.Chat(folders["a"], **SHORT), {"role": "user", "content": "one"}
    chat.send([{"role": "system", "content": "Old"}, message])
    message["content"] = "two"
    for change, texts in (
        ({"system": "New"}, ["New", "one"]),
        ({"turn": 0, "message": "Yo"}, ["Old", "Yo"]),
        ({"dtype": "bf16"}, ["Old", "one"]),
    ):
        (trace,) = chat.counterfactual(**change).traces
        assert [message.content for message in trace.prompt.messages] == texts
    assert trace.model.dtype == "bfloat16"


def test_the_counterfactual_of_a_run_of_conversations(folders):
    cftokens.run([{"turns": ["Hi", "Go on."]}], folders["a"], output="a.jsonl", **SHORT)
    cftokens.counterfactual("a.jsonl", seed=42, output="same.jsonl")
    assert cftokens.compare("a.jsonl", "same.jsonl").identical == 1
    cftokens.counterfactual("a.jsonl", system="Be brief.", output="other.jsonl")
    with pytest.warns(UserWarning, match="different prompts"):
        cftokens.compare("a.jsonl", "other.jsonl")
    with pytest.raises(cftokens.InputError, match=r"nope\.jsonl"):
        cftokens.compare("a.jsonl", "nope.jsonl")
