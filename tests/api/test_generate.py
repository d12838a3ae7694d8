import dataclasses
import random
import warnings

import pytest
import real_tokenizers
import torch
import toys

import cftokens
from cftokens.options.names import parse_name, with_variant
from cftokens.text.chat_template import encode_prompt
from cftokens.text.prompt import Prompt
from cftokens.text.table import TokenTable


def encoded(tokenizer, *arguments, **options):
    return encode_prompt(TokenTable(tokenizer), Prompt.of(*arguments, **options))


def test_a_chat_is_the_templates_own_encoding_with_one_bos():
    tokenizer = toys.byte_tokenizer()
    turns = [{"role": role, "content": "Hi"} for role in ("system", "user", "assistant", "user")]
    ids = encoded(tokenizer, turns[1:], system="Hi")
    assert ids == tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    assert ids.count(0) == encoded(tokenizer, "<s>Hi", raw=True).count(0) == 1


@pytest.mark.parametrize(
    "make", [toys.byte_tokenizer, toys.piece_tokenizer, real_tokenizers.llama, real_tokenizers.mistral]
)
def test_a_typed_control_token_stays_text_unless_raw(make):
    tokenizer = make()
    text, eos, table = f"Say {tokenizer.eos_token}x now", tokenizer.eos_token_id, TokenTable(tokenizer)
    ids, plain = encoded(tokenizer, text), encoded(tokenizer, "Say x now")
    assert ids.count(eos) == plain.count(eos)
    assert table.join(ids) == table.join(plain).replace(b"Say x now", text.encode())
    assert eos in encoded(tokenizer, text, raw=True)


def test_a_template_that_refuses_or_drops_the_system_prompt_says_so():
    dropping = toys.byte_tokenizer("{{ messages[-1].content }}")
    for tokenizer in (real_tokenizers.mistral(), dropping):
        with pytest.raises(cftokens.InputError, match="no system prompt"):
            encoded(tokenizer, "Hi", system="Be brief.")


def test_both_worlds_see_the_factuals_date():
    pair = toys.tiny(tokenizer=toys.byte_tokenizer("{{ strftime_now('%d %b %Y') }}: {{ messages[-1].content }}"))
    old = cftokens.generate(dataclasses.replace(Prompt.of("Hi"), date="2020-02-03"), pair, max_new_tokens=5)
    new = cftokens.counterfactual(old, prompt="Ho").counterfactual
    assert pair[1].decode(new.prompt_token_ids) == "03 Feb 2020: Ho"
    assert cftokens.replay(old).agreement == 1


def test_characters_that_the_tokenizer_drops_get_a_warning():
    with pytest.warns(UserWarning, match="'{', '}'"):
        cftokens.generate("a{b}", toys.chain(), max_new_tokens=1)
    with warnings.catch_warnings(action="error"):
        assert encoded(toys.piece_tokenizer(), "{é🦜}\n")


def reciter(*tokens):
    """A model that says `tokens` after the prompt b, and then stops."""
    names = ["</s>", "b", *tokens]
    return toys.chain(tokens=names, logits=50 * torch.eye(len(names)).roll(1, 1))


def test_an_emoji_split_over_tokens_streams_whole():
    pieces = []
    trace = cftokens.generate("b", reciter("x", "<0xF0>", "<0x9F>", "<0xA6>", "<0x9C>", "y"), on_text=pieces.append)
    assert (pieces, trace.text, trace.finish_reason, trace.token_ids[-1]) == (["x", "🦜", "y"], "x🦜y", "stop", 0)


def test_a_stop_string_may_span_tokens_and_never_shows():
    pieces, model = [], reciter("one EN", "x E", "N", "D two", "three")
    trace = cftokens.generate("b", model, stop=["END", "never"], on_text=pieces.append)
    assert (trace.text, trace.finish_reason, len(trace.token_ids)) == ("one ENx ", "stop_string", 4)
    assert "".join(pieces) == trace.text
    assert cftokens.replay(trace).agreement == 1


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_streamed_text_is_the_final_text(kind):
    model, chance = cftokens.load(toys.tiny(kind, toys.piece_tokenizer())), random.Random(0)
    for seed in range(15):
        pieces, stop = [], chance.choice([" t", "e", "a ", "zzz"])
        trace = cftokens.generate("Hi", model, seed=seed, stop=stop, max_new_tokens=20, on_text=pieces.append)
        assert "".join(pieces) == trace.text and stop not in trace.text


def test_ctrl_c_keeps_a_trace_that_replays_and_goes_on(model):
    def impatient(_, pieces=[]):  # noqa: B006
        pieces.append(_)
        if len(pieces) == 4:
            raise KeyboardInterrupt

    with pytest.raises(cftokens.Interrupted) as caught:
        cftokens.generate("Hi", model, max_new_tokens=30, on_text=impatient)
    partial = caught.value.trace
    assert partial.finish_reason == "interrupted" and 4 <= len(partial.token_ids) < 30
    assert cftokens.replay(partial).agreement == 1
    whole = cftokens.generate("Hi", model, max_new_tokens=30)
    assert cftokens.counterfactual(partial).counterfactual.token_ids == whole.token_ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "`temperature`"),
        ({"temperature": float("nan")}, "`temperature`"),
        ({"top_p": 0}, "`top_p`"),
        ({"top_k": 1.5}, "`top_k`"),
        ({"seed": 2**64}, "`seed`"),
        ({"max_new_tokens": 0}, "`max_new_tokens`"),
        ({"stop": ""}, "`stop`"),
        ({"coupling": "clok"}, "step, clock, stream"),
        ({"temprature": 1}, "Use temperature"),
        ({"chat_template": "x"}, "The options are"),
        ({"system": "\ud800"}, "not valid Unicode"),
        ({"device": "tpu"}, "`device`"),
    ],
)
def test_a_bad_option_is_named(folders, options, message):
    with pytest.raises(cftokens.InputError, match=message):
        cftokens.generate("Hi", folders["a"], **options)


def test_model_names(tmp_path):
    name = parse_name("llama@v2:4bit:bf16")
    assert dataclasses.astuple(name)[1:5] == ("meta-llama/Llama-3.1-8B-Instruct", "v2", "bfloat16", "4bit")
    (tmp_path / "odd@name:1").mkdir()
    assert parse_name("odd@name:1:8bit").name == str(tmp_path / "odd@name:1")
    assert with_variant("smol:4bit", 4, "bf16") == "smol:4bit:bf16"
    for wrong in (
        lambda: parse_name("smol:3bit"),
        lambda: with_variant("smol:4bit", 8, None),
        lambda: parse_name("./x"),
    ):
        with pytest.raises(cftokens.InputError):
            wrong()


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize("coupling", ["step", "clock"])
@pytest.mark.parametrize("do_sample", [False, True])
def test_the_logits_processor_gives_our_tokens_inside_generate(kind, coupling, do_sample):
    network, tokenizer = toys.tiny(kind)
    prompts, options = ["Hi", "Tell me a story about the sea."], {"coupling": coupling, "top_p": 0.9}
    ours = [
        cftokens.generate(p, network, tokenizer, raw=True, seed=n, max_new_tokens=15, **options)
        for n, p in enumerate(prompts)
    ]
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="right" if kind == "t5" else "left")
    processor = cftokens.NoiseProcessor(network, tokenizer, seeds=[0, 1], **options)
    for _ in range(2):  # it starts afresh with each call
        output = network.generate(**inputs, logits_processor=[processor], do_sample=do_sample, max_new_tokens=15)
        rows = output[:, 1 if kind == "t5" else inputs.input_ids.shape[1] :].tolist()
        assert [row[: len(trace.token_ids)] for row, trace in zip(rows, ours, strict=True)] == [
            t.token_ids for t in ours
        ]
