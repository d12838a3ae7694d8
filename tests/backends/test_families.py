"""This year's models: one of each kind of cache and position, and what can be wrong with a checkpoint."""

import json
import logging
from pathlib import Path
from types import SimpleNamespace

import families
import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
import toys
import transformers
from tokenizers import processors

import cftokens
from cftokens.backends.protocol import Text
from cftokens.backends.transformers import cache

SHORT = {"max_new_tokens": 8, "device": "cpu"}


@pytest.mark.parametrize("family", ["qwen3_moe", "phi3+longrope", "llama4_text+floor", "gemma4", "mistral3", "qwen3_5"])
def test_the_promises_hold(family):
    held, model = families.promises(family, "m", tokens=20 if "+" in family else 8)
    assert all(held.values()), held
    assert model.rolls_back == (family != "qwen3_5")


@torch.inference_mode()
def test_a_sliding_window_keeps_the_window_and_rolls_back_any_distance():
    network, tokenizer = toys.tiny("mistral")
    batch, tokens = cftokens.load(network, tokenizer).batch(), [3 + n * 7 % 300 for n in range(400)]
    for end in (*range(1, 400, 7), 380, 360, 340, 100, 101):
        texts = {row: Text([5] * (1 + 30 * row), tokens[:end]) for row in range(1 + (end > 200) + (end > 250))}
        logits = batch.logits(texts)
        for text, own in zip(texts.values(), logits, strict=True) if end > 330 or end in (100, 101) else ():
            assert torch.allclose(own, network(torch.tensor([text.prompt + text.tokens])).logits[0, -1], atol=2e-3)
        if end == 393:
            assert batch._slots[0].lane.cache.layers[0]._stores[0].shape[2] < 5 + cache.ROLLBACK + 100


@pytest.mark.parametrize("kind", ["lfm2", "mamba"])
def test_a_hybrid_model_speculates_at_linear_cost_and_shares_its_prefill(kind):
    pair, prompt = toys.tiny(kind), "Tell me a story. " * 9
    shapes = toys.passes(pair[0])
    trace = cftokens.generate(prompt, pair, draft=toys.perturbed(kind), lookahead=2, max_new_tokens=40)
    assert sum(rows * tokens for rows, tokens in shapes) < 2 * len(trace.prompt_token_ids) + 5 * 40
    shapes.clear()
    toys.batch(pair, [prompt] * 4, range(4), max_new_tokens=2)
    assert sum(rows * tokens for rows, tokens in shapes) < len(trace.prompt_token_ids) + 4 * 3


def configured(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def test_a_mixtures_experts_are_never_left_unquantized():
    with pytest.raises(cftokens.InputError, match="experts"):
        cftokens.load(toys.saved(families.build("qwen3_moe"), "m") + ":4bit")


def test_an_unknown_quantizer_is_refused_and_unused_weights_are_named():
    with pytest.raises(cftokens.InputError, match="modelopt"):
        cftokens.load(configured(toys.saved(toys.tiny(), "m"), quantization_config={"quant_method": "modelopt"}))
    for extra, told in (
        ("up_proj.weight_scale", pytest.raises(cftokens.InputError, match="weight_scale")),
        ("reward", pytest.warns(UserWarning, match="reward")),
    ):
        path = Path(toys.saved(toys.tiny(), extra), "model.safetensors")
        weights = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
        safetensors.torch.save_file(weights | {f"model.layers.0.mlp.{extra}": torch.ones(1)}, path)
        with told:
            cftokens.load(extra)


def test_what_a_quantizer_says_while_loading_is_passed_on(monkeypatch):
    load = transformers.AutoModelForCausalLM.from_pretrained

    def dequantizing(*arguments, **options):
        logging.getLogger("transformers.quantizers.quantizer_mxfp4").warning("We will dequantize it.")
        return load(*arguments, **options)

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", dequantizing)
    with pytest.warns(UserWarning, match="dequantize"):
        cftokens.load(toys.saved(toys.tiny(), "m"))


@pytest.mark.parametrize("variant", ["8bit", "4bit"])
@pytest.mark.parametrize("targets", [None, "all-linear"])
def test_an_adapter_applies_to_a_quantized_base(variant, targets):
    base = str(Path(toys.saved(toys.tiny(), "base")).resolve())
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=32, target_modules=targets)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).save_pretrained("adapter")

    def logprobs(name):
        trace = cftokens.observe("Hi", "Lyra met the captain, and the captain told her a story", name, temperature=1)
        return torch.tensor([step.logprob for step in trace.steps])

    adapted = logprobs(f"adapter:{variant}")
    assert (adapted - logprobs("adapter")).norm() < 0.6 * (adapted - logprobs(f"{base}:{variant}")).norm()


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_an_adapter_loads_by_name_on_its_base(options):
    network, tokenizer = toys.tiny()
    base = str(Path(toys.saved((network.bfloat16(), tokenizer), "base")).resolve())
    network = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    adapted = peft.get_peft_model(network, config).eval()
    adapted.save_pretrained("adapter")
    trace = cftokens.generate("Hi", cftokens.load("adapter"), **SHORT)
    assert trace.token_ids == cftokens.generate("Hi", adapted, tokenizer, **SHORT).token_ids
    assert cftokens.counterfactual(trace, base).first_divergence is not None and trace.model.base.startswith(base)
    assert cftokens.replay(trace).agreement == 1
    if not options:
        assert cftokens.generate("Hi", "adapter:8bit", **SHORT).model.quantization == "8bit"
        cftokens.run(["Hi"], "adapter", output="r.jsonl", **SHORT)
        toys.saved(toys.perturbed(), base)
        with pytest.raises(cftokens.InputError, match="weights, config or tokenizer have changed"):
            cftokens.run(["Hi"], "adapter", output="r.jsonl", **SHORT)


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_soft_prompt_is_refused(kind):
    network, tokenizer = toys.tiny()
    with pytest.raises(cftokens.InputError, match="prompt-tuned"):
        cftokens.load(peft.get_peft_model(network, kind(task_type="CAUSAL_LM", num_virtual_tokens=3)), tokenizer)


def test_a_repository_without_a_config_says_so(monkeypatch):
    def lacking(*_, **__):
        response = SimpleNamespace(status_code=404, headers={}, request=None)
        raise huggingface_hub.errors.RemoteEntryNotFoundError("No", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lacking)
    with pytest.raises(cftokens.InputError, match=r"no config\.json"):
        cftokens.load("org/only-gguf")


def test_settings_left_on_from_training_do_not_reach_generation():
    network, tokenizer = families.build("qwen3_moe")
    clean = toys.batch(toys.saved((network, tokenizer), "clean"), ["Hi", "Once upon"], range(2), max_new_tokens=6)
    raw = cftokens.generate("Hi", "clean", raw=True, **SHORT)
    backend = tokenizer.backend_tokenizer
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    backend.enable_truncation(2)
    left_on = {"output_router_logits": True, "output_hidden_states": True, "use_cache": False, "return_dict": False}
    folder = configured(toys.saved((network, tokenizer), "trained"), **left_on)
    trained = toys.batch(folder, ["Hi", "Once upon"], range(2), max_new_tokens=6)
    assert [trace.token_ids for trace in trained] == [trace.token_ids for trace in clean]
    assert cftokens.generate("Hi", folder, raw=True, **SHORT).prompt_token_ids == raw.prompt_token_ids


def test_yarn_stretches_the_context():
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
    folder = configured(toys.saved(toys.tiny("qwen2", max_position_embeddings=64), "m"), rope_parameters=rope)
    assert cftokens.load(folder).context == 256


def test_a_forced_first_token_is_applied():
    network, tokenizer = toys.tiny("bart")
    network.generation_config.forced_bos_token_id = 7
    traces = [cftokens.generate("Hi", network, tokenizer, seed=seed, max_new_tokens=3) for seed in range(3)]
    assert [trace.token_ids[0] for trace in traces] == [7] * 3 and len({trace.token_ids[1] for trace in traces}) > 1
    assert cftokens.replay(traces[0], network, tokenizer).agreement == 1
