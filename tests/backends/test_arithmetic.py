"""The default arithmetic, 8-bit, and what a stored trace keeps of either."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
import toys
from backends.conformance import PROMPTS

import cftokens
from cftokens.backends.transformers import arithmetic
from cftokens.backends.transformers.cpu.linear import Linear
from cftokens.engine.rounding import rounding
from cftokens.engine.teacher_forcing import scan

SHORT = {"max_new_tokens": 12, "device": "cpu"}


@torch.inference_mode()
def logits_of(model):
    return torch.stack(list(scan(model, list(range(3, 20)), list(range(30, 50)))))


@pytest.fixture
def stock(monkeypatch):
    monkeypatch.setenv("CFTOKENS_STOCK", "1")


@pytest.mark.parametrize(
    ("kind", "width", "variant"),
    [(kind, torch.bfloat16, "") for kind in ("llama", "gpt2", "gemma2", "mamba", "t5")]
    + [("llama", torch.float16, ""), ("llama", torch.bfloat16, ":4bit")],
)
def test_the_default_is_float32_arithmetic_over_weights_in_their_stored_width(stock, kind, width, variant):
    network, tokenizer = toys.tiny(kind, **{"hidden_size": 48} if kind == "gemma2" else {})  # its root is no bf16
    name = toys.saved((network.to(width), tokenizer), "m") + variant
    default, wide = (cftokens.load(name + more, device="cpu") for more in ("", ":fp32"))
    assert (default.info.dtype, default.info.arithmetic, wide.info.arithmetic) == ("float32", "widened", "stock")
    assert torch.float32 not in {arithmetic.stored(w).dtype for w in default.network.core.parameters() if w.dim() == 2}
    if not (variant and torch.cpu._is_avx512_bf16_supported()):  # there, stock 4-bit layers compute in bf16
        assert torch.allclose(logits_of(default), logits_of(wide), atol=1e-4)


def test_no_weight_is_rounded_whatever_the_config_says():
    network, tokenizer = toys.tiny()
    head = network.lm_head.weight.data.clone()
    network.bfloat16().lm_head.weight.data = head
    model = cftokens.load(toys.saved((network, tokenizer), "m"), device="cpu")
    expected = toys.tiny()[0]
    expected.load_state_dict(network.state_dict())
    assert torch.allclose(logits_of(model), logits_of(cftokens.load(expected, tokenizer)), atol=1e-4)


@pytest.mark.parametrize("threshold", [0, 6])
@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
@torch.inference_mode()
def test_8_bit_is_bitsandbytes_in_a_pass_of_one_token(stock, kind, threshold):
    network, tokenizer = toys.tiny(kind)
    for name, bias in network.named_parameters():
        if name.endswith("bias"):
            bias.normal_()
    model = cftokens.load(toys.saved((network, tokenizer), "m") + ":8bit", device="cpu", int8_threshold=threshold)
    layers = [layer for layer in model.network.core.modules() if type(layer).__name__ == "Linear8bitLt"]
    for layer in layers[:4]:
        x = torch.randn(2, 4, layer.in_features) * torch.tensor([1e-4, 1, 3, 30])[:, None]
        ours = [layer(x), Linear(layer, threshold)(x)]
        expected = torch.cat([type(layer).forward(layer, token) for token in x.view(8, 1, -1)]).view(2, 4, -1)
        for one in ours:
            assert torch.allclose(one, expected, rtol=1e-5, atol=1e-4) if threshold else torch.equal(one, expected)
        assert torch.allclose(type(layer).forward(layer, x), expected, atol=1e-3) == (not threshold)
    assert layers and (model.info.int8_threshold, model.info.int8_outliers) == (threshold, "token")


def as_release_1(path, **model):
    """Rewrite rows or a trace as release 1 would have described their model."""
    rows = [json.loads(line) for line in Path(path).read_bytes().splitlines()]
    for row in rows:
        row["model"] = {k: v for k, v in row["model"].items() if k not in ("arithmetic", "int8_outliers")} | model
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_a_stored_run_keeps_its_coupling_threshold_and_outlier_rule(folders):
    name, job = folders["a"] + ":8bit", {"output": "r.jsonl", **SHORT}
    cftokens.run(PROMPTS[:2], name, coupling="clock", int8_threshold=0, **job)
    as_release_1("r.jsonl")
    assert cftokens.run(PROMPTS[:2], name, samples=2, **job).generated == 2
    rows = list(cftokens.read_run("r.jsonl"))
    assert len({(row.model, row.settings.coupling) for row in rows}) == 1 and rows[-1].model.int8_threshold == 0
    assert cftokens.replay("r.jsonl", name).agreement == 1
    assert cftokens.counterfactual(rows[0], name).counterfactual.model == rows[0].model
    assert cftokens.counterfactual(rows[0], int8_threshold=6).counterfactual.model.int8_threshold == 6
    with pytest.raises(cftokens.InputError, match="threshold differs"):
        cftokens.run(PROMPTS[:2], name, int8_threshold=6, **job)


def test_an_8_bit_trace_of_another_release_may_have_been_summed_in_another_order(folders):
    model = cftokens.load(folders["a"] + ":8bit", device="cpu")
    trace = cftokens.generate("Hi", model, **SHORT)
    older = dataclasses.replace(trace, versions=trace.versions | {"cftokens": "0.3.0"})
    assert rounding(model, trace) < 0.01 < 0.5 < rounding(model, older)


def test_a_stored_study_keeps_its_coupling(folders):
    study = {"models": [folders["a"], folders["b"]], "scorer": "length", "samples": 1, "output": "e", **SHORT}
    cftokens.evaluate(PROMPTS[:2], coupling="step", **study)
    assert cftokens.evaluate(PROMPTS[:3], **study).coupling == "step"


def test_what_release_1_wrote_on_a_gpu_stays_in_bf16_when_its_model_is_named_again(folders):
    cftokens.run(PROMPTS[:1], folders["a"] + ":bf16", output="r.jsonl", **SHORT)
    as_release_1("r.jsonl", device="cuda", label=folders["a"])
    cftokens.run(PROMPTS[:2], folders["a"], output="r.jsonl", **SHORT)
    old, new = cftokens.read_run("r.jsonl")
    assert new.model.dtype == cftokens.counterfactual(old, folders["a"]).counterfactual.model.dtype == "bfloat16"
    assert cftokens.counterfactual(old, folders["b"]).counterfactual.model.arithmetic == "widened"


def test_a_name_without_the_dtype_that_was_asked_for_is_a_change(folders):
    trace = cftokens.generate("Hi", folders["a"] + ":bf16", **SHORT)
    assert cftokens.counterfactual(trace, folders["a"]).counterfactual.model.dtype == "float32"


@pytest.mark.parametrize(
    ("variant", "options"), [(":bf16", {}), (":bf16", {"top_p": 0.8}), (":8bit", {}), ("", {"temperature": 1})]
)
def test_an_honest_clock_row_never_fails_and_a_wrong_seed_does(stock, variant, options):
    network, tokenizer = toys.tiny()
    model = cftokens.load(toys.saved((network.bfloat16(), tokenizer), "m") + variant, device="cpu")
    for trace in toys.batch(model, PROMPTS, range(4), coupling="clock", max_new_tokens=100, **options):
        assert cftokens.replay(trace, model).first_mismatch is None
    wrong = dataclasses.replace(trace, seed=99, settings=dataclasses.replace(trace.settings, seed=99))
    assert cftokens.replay(wrong, model).first_mismatch is not None
