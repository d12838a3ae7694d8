"""`locate`, on causes that were planted."""

import copy
import json
from pathlib import Path

import families
import peft
import pytest
import torch
import toys
from steering_files import directions, save

import cftokens
from cftokens.attribution import layers
from cftokens.backends.transformers.loading import Checkpoint

PROMPTS = ["Tell me a story.", "Hi", "Name: Lyra."]
SHORT = {"max_new_tokens": 10}
DEEP = {"num_hidden_layers": 4}


def with_noise(pair, *paths):
    network = copy.deepcopy(pair[0])
    with torch.no_grad():
        for path in paths:
            weight = network.get_submodule(path).weight
            weight += 0.5 * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(1))
    return network, pair[1]


def changed(location):
    return [(part.layer, part.module) for part in location.parts if part.kl > 1e-9]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return toys.saved(toys.tiny(**DEEP), tmp_path_factory.mktemp("deep"))


@pytest.mark.parametrize(
    ("kind", "options", "path"),
    [
        ("llama", DEEP, "model.layers.2.mlp.down_proj"),
        ("gemma2", DEEP, "model.layers.2.self_attn.k_proj"),
        ("gpt2", {"n_layer": 4}, "transformer.h.2.attn.c_attn"),
        ("mamba", DEEP, "backbone.layers.2.mixer.in_proj"),
    ],
)
def test_one_changed_layer_is_found_and_holds_the_whole_difference(kind, options, path):
    first = toys.tiny(kind, **options)
    location = cftokens.locate(PROMPTS, first, with_noise(first, path), **SHORT)
    assert changed(location) == [(2, None)]
    assert (location.parts[0].kl, location.parts[0].flip_rate) == pytest.approx((location.kl, location.flip_rate))
    assert len(location.parts) == 6
    assert location.keep is None


def test_layers_that_share_their_keys_and_values_are_not_skipped():
    first = families.build("gemma4")
    second = with_noise(first, "model.language_model.layers.2.mlp.down_proj")
    location = cftokens.locate(PROMPTS[:1], first, second, **SHORT)
    assert changed(location) == [(2, None)]
    assert location.parts[0].kl == pytest.approx(location.kl)


@pytest.mark.parametrize("module", ["self_attn.k_proj", "mlp.up_proj", "input_layernorm"])
def test_one_changed_module_is_found_on_the_tuned_path(deep, module):
    network, tokenizer = toys.tiny(**DEEP)
    with torch.no_grad():
        network.get_submodule(f"model.layers.1.{module}").weight.mul_(1.5)
    location = cftokens.locate(PROMPTS, deep, toys.saved((network, tokenizer), "./changed"), by="module", **SHORT)
    assert changed(location) == [(1, module)]
    assert location.parts[0].kl == pytest.approx(location.kl, rel=1e-3)


def test_the_embeddings_and_the_head_are_parts_without_a_layer():
    first = toys.tiny()
    for path, name in (("model.embed_tokens", "embeddings"), ("lm_head", "head")):
        assert changed(cftokens.locate(PROMPTS, first, with_noise(first, path), **SHORT)) == [(None, name)]


@pytest.mark.parametrize("temperature", [0.7, 0])
def test_each_figure_is_that_of_a_model_built_by_hand(monkeypatch, temperature):
    """Long prompts are read in several passes, so the layers that are skipped must fill the cache."""
    monkeypatch.setattr(layers, "_REPLY_TOKENS", 15)
    first, second = toys.tiny(**DEEP), toys.perturbed(amount=0.2, **DEEP)
    prompts = [*PROMPTS, "Lyra met the captain. " * 60]
    options = {"temperature": temperature, **SHORT}
    location = cftokens.locate(prompts, first, second, **options)
    cftokens.run(prompts, first, output="r.jsonl", **options)
    rows = list(cftokens.read_run("r.jsonl"))
    assert location.tokens == sum(len(row.steps) for row in rows)

    @torch.no_grad()
    def logprobs(network, row):
        logits = network(torch.tensor([row.prompt_token_ids + row.token_ids[:-1]])).logits[0, -len(row.steps) :]
        return (logits.double() / (temperature or 1)).log_softmax(1)

    for part in location.parts:
        if part.layer is None:
            continue
        mixed = copy.deepcopy(first[0])
        mixed.model.layers[part.layer] = second[0].model.layers[part.layer]
        pairs = [(logprobs(first[0], row), logprobs(mixed, row)) for row in rows]
        kl = sum(float((p.exp() * (p - q)).sum()) for p, q in pairs) / location.tokens
        assert part.kl == pytest.approx(kl, rel=1e-3)
        assert part.flip_rate == pytest.approx(1 - cftokens.replay("r.jsonl", mixed, first[1]).agreement)


def test_the_layers_before_a_part_do_not_run_again():
    first, second = toys.tiny(**DEEP), toys.perturbed(**DEEP)
    counts = [0] * 4

    def counting(number):
        def hook(*_):
            counts[number] += 1

        return hook

    for number, layer in enumerate(first[0].model.layers):
        layer.mlp.register_forward_hook(counting(number))
    cftokens.locate(["Hi"], first, second, max_new_tokens=1)
    # Layer N runs for the parts before it. The last layer runs in one more probe too.
    assert counts[1] - counts[0] == counts[2] - counts[1] == 1


def test_both_models_are_left_as_they_were(deep):
    models = [cftokens.load(deep), cftokens.load(f"{deep}:8bit")]
    before = [cftokens.generate("Hi", model, **SHORT).steps for model in models]
    cftokens.locate(PROMPTS, *models, by="module", **SHORT)
    assert [cftokens.generate("Hi", model, **SHORT).steps for model in models] == before


def test_an_adapter_is_found_where_it_is(deep):
    network, _ = toys.tiny(**DEEP)
    network.name_or_path = deep
    config = peft.LoraConfig(target_modules=["v_proj"], layers_to_transform=[3], init_lora_weights=False)
    peft.get_peft_model(network, config).save_pretrained("adapter")
    assert changed(cftokens.locate(PROMPTS, deep, "./adapter", by="module", **SHORT)) == [(3, "self_attn.v_proj")]


def test_a_steering_vector_is_a_part_of_its_layer(deep):
    file = save("calm.gguf", directions(2))
    assert changed(cftokens.locate(PROMPTS, deep, to_steer=file, **SHORT)) == [(2, None)]
    assert changed(cftokens.locate(PROMPTS, deep, steer=file, to_steer="", by="module", **SHORT)) == [(2, "steering")]


def test_for_a_quantization_it_ends_with_the_variant_to_try(cli, deep):
    Path("p.json").write_text(json.dumps(PROMPTS))
    line = f"locate p.json --from {deep} --max-new-tokens 10 --to"
    (found,) = cli(f"{line} {deep}:4bit --json").json
    worst = found["parts"][0]["layer"]
    assert [part["kl"] for part in found["parts"]] == sorted((part["kl"] for part in found["parts"]), reverse=True)
    weights = sum(weight.numel() for weight in toys.tiny()[0].model.layers[0].parameters() if weight.dim() == 2)
    variant = f"{deep}:4bit:keep={worst}"
    assert found["keep"] == {"model": variant, "layers": [worst], "added_bytes": weights * (4 - 0.5625)}

    shown = cli(f"{line} {deep}:4bit --html page.html").out
    assert f"most in layer {worst}," in " ".join(shown.split("Each part")[0].split())
    assert "adds 126.7 kB" in " ".join(shown.split())
    assert "".join(shown.split()).endswith(variant)
    assert variant in Path("page.html").read_text()

    (again,) = cli(f"{line} {variant} --json").json
    assert again["kl"] < found["kl"]
    assert [part["kl"] for part in again["parts"] if part["layer"] == worst] == [pytest.approx(0, abs=1e-6)]
    assert again["keep"]["layers"] == [found["parts"][1]["layer"]]


def test_ctrl_c_keeps_the_texts_that_are_done(monkeypatch):
    first, second = toys.tiny(), toys.perturbed()
    expected = cftokens.locate(PROMPTS[:1], first, second, **SHORT)
    measure = layers.LayerAttribution.measure

    def interrupted(work, texts):
        for done in measure(work, texts):
            if done == len(work.parts) + 2:
                raise KeyboardInterrupt
            yield done

    monkeypatch.setattr(layers.LayerAttribution, "measure", interrupted)
    with pytest.raises(cftokens.Interrupted) as stopped:
        cftokens.locate(PROMPTS, first, second, batch_size=1, **SHORT)
    assert stopped.value.result == expected


def test_what_cannot_be_compared_is_refused_before_weights_are_read(folders, deep, monkeypatch):
    monkeypatch.setattr(Checkpoint, "load", lambda *_: pytest.fail("weights were read"))
    a = folders["a"]
    cases = {
        deep: r"the number of layers differs \(4 and 2\)",
        folders["c"]: r"the architecture differs \(mistral and llama\)",
        toys.saved(toys.tiny(hidden_size=32), "./narrow"): r"the width differs \(32 and 64\)",
        toys.saved(toys.tiny("t5"), "./t5"): "an encoder and a decoder",
        f"{a}:4bit:keep=7": "names layer 7",
        f"{a}:vllm": "vllm cannot do `locate`",
        "org/repo:Q4_K_M": "llama.cpp cannot do `locate`",
        None: "no second model",
    }
    for to, cause in cases.items():
        with pytest.raises(cftokens.InputError, match=cause):
            cftokens.locate(PROMPTS, a, to)
    with pytest.raises(cftokens.InputError, match="layer or module"):
        cftokens.locate(PROMPTS, a, a, by="head")


def test_a_fine_tune_may_have_other_stop_tokens_but_not_another_tokenizer():
    first, second = toys.tiny(), toys.perturbed()
    second[0].generation_config.eos_token_id = 2
    assert cftokens.locate(PROMPTS, first, second, **SHORT).kl > 0
    other = toys.tiny(tokenizer=toys.piece_tokenizer(), vocab_size=340)
    with pytest.raises(cftokens.InputError, match="one tokenizer"):
        cftokens.locate(PROMPTS, first, other)
