"""What makes a step on CUDA cheap, and what happens when a kernel fails its check. All on the pretend device."""

import dataclasses
import shutil

import families
import pretend_cuda
import pytest
import torch
import toys
from torch.nn.attention import SDPBackend, sdpa_kernel

import cftokens
from cftokens.backends.protocol import Text
from cftokens.backends.transformers import arithmetic, devices, tiny_model
from cftokens.backends.transformers.cuda import checks, fusions, operators

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")
FUSED = "fused_linear.default"


@pytest.fixture(autouse=True)
def short_checks(monkeypatch):
    monkeypatch.setattr(checks, "_INPUTS", 32)
    monkeypatch.setattr(checks, "_OUTPUTS", 16)


def saved(kind="llama", dtype=torch.bfloat16, **changes):
    """Biases and the norms' weights are random too, so that leaving one out shows."""
    network, tokenizer = toys.tiny(kind, **{"num_hidden_layers": 1} | changes)
    for weight in network.parameters():
        if weight.dim() == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    return toys.saved((network.to(dtype), tokenizer), "m")


def saved_family(family):
    network, tokenizer = families.build(family)
    return toys.saved((network.bfloat16(), tokenizer), "m")


@torch.inference_mode()
def logits(model):
    """Of a lone prompt and its step, and then of a padded batch: a pass of several tokens, and a step."""
    batch = model.batch()
    passes = [{0: Text([5, 9, 4, 7, 6, 8, 3], [])}, {0: Text([5, 9, 4, 7, 6, 8, 3], [11])}]
    passes.append({0: Text([5, 9, 4, 7, 6, 8, 3], [11, 12, 13], 2), 1: Text([8, 6], [14], 2)})
    passes.append({0: Text([5, 9, 4, 7, 6, 8, 3], [11, 12, 13, 15]), 1: Text([8, 6], [14, 16])})
    return torch.cat([batch.logits(texts).cpu() for texts in passes])


def on_the_cpu(name):
    return logits(cftokens.load(name, device="cpu"))


@pytest.mark.parametrize(
    ("kind", "dtype", "variant"),
    [
        ("qwen2", torch.bfloat16, ""),
        ("mistral", torch.float16, ""),
        ("gemma2", torch.bfloat16, ""),
        ("llama", torch.float32, ""),
        ("llama", torch.bfloat16, ":fp32"),
    ],
    ids=str,
)
def test_a_layer_has_four_products_and_fast_attention_and_gives_the_cpus_logits(kind, dtype, variant):
    name = saved(kind, dtype) + variant
    expected = on_the_cpu(name)
    with pretend_cuda.device() as counts:
        model = cftokens.load(name)
        counts.reset()
        assert torch.allclose(logits(model), expected, atol=1e-4)
    passes = counts.launches["embedding.default"]
    assert counts.operators[FUSED] + counts.launches["linear.default"] == (4 + 1) * passes
    assert counts.launches["rms_norm.default"] == (5 if kind == "gemma2" else 3) * passes
    assert set(counts.attention) <= {"memory-efficient"}
    assert counts.attention or kind == "gemma2"  # its cap on the scores needs transformers' own attention


def test_other_architectures_get_the_kernels_too():
    name = saved_family("gemma4")
    expected = on_the_cpu(name)
    with pretend_cuda.device() as counts:
        model = cftokens.load(name)
        counts.reset()
        assert torch.allclose(logits(model), expected, atol=1e-3)
    assert counts.launches[FUSED] and set(counts.attention) == {"memory-efficient"}


def test_heads_that_are_wider_than_256_are_not_repeated_twice():
    name = saved(head_dim=512)
    expected = on_the_cpu(name)
    with pretend_cuda.device() as counts:
        assert torch.allclose(logits(cftokens.load(name)), expected, atol=1e-3)
    assert counts.operators["step_attention.default"]


def test_a_gpu_without_bf16_gets_one_warning_that_names_the_faster_variant(monkeypatch):
    name = saved()
    with pretend_cuda.device(), monkeypatch.context() as patch, pytest.warns(UserWarning) as caught:
        patch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
        assert cftokens.load(name).info.arithmetic == "widened"
    assert ["m:fp16 is faster" in str(one.message) for one in caught] == [True]


def test_a_callers_own_model_keeps_its_attention():
    network, tokenizer = toys.tiny(num_hidden_layers=1)
    with pretend_cuda.device() as counts:
        cftokens.load(saved())
        pretend_cuda.move(network)
        counts.reset()
        cftokens.generate("Hi", network, tokenizer, max_new_tokens=1)
    assert set(counts.attention) == {"math"}


@pytest.mark.parametrize("variant", ["", ":8bit"])
def test_a_layer_costs_fewer_launches_than_in_transformers(variant):
    def launches(write):
        totals = []
        for tokens in (1, 2):
            counts.reset()
            write(tokens)
            totals.append(counts.launches.total())
        return totals[1] - totals[0]

    ours, theirs = [], []
    for layers in (1, 2):
        network, tokenizer = toys.tiny(num_hidden_layers=layers)
        name = toys.saved((network.bfloat16(), tokenizer), f"m{layers}") + variant
        with pretend_cuda.device() as counts, sdpa_kernel(SDPBackend.MATH):
            model = cftokens.load(name)
            pretend_cuda.move(network)
            ids = torch.tensor([[5, 6]], device="cuda:0")
            ours.append(launches(lambda n, model=model: cftokens.generate("Hi", model, max_new_tokens=n)))
            theirs.append(launches(lambda n, one=network, ids=ids: one.generate(ids, max_new_tokens=n)))
    assert 0 < ours[1] - ours[0] <= 0.8 * (theirs[1] - theirs[0])


def test_joined_weights_are_held_once():
    with pretend_cuda.device():
        mlp = cftokens.load(saved()).network.core.model.layers[0].mlp
    gate, up = (arithmetic.stored(layer.weight).held for layer in (mlp.gate_proj, mlp.up_proj))
    assert gate.untyped_storage() is up.untyped_storage() and gate.dtype == torch.bfloat16


@pytest.mark.parametrize("variant", ["", ":8bit"])
def test_without_the_memory_to_join_them_the_layers_give_the_same_bits(monkeypatch, variant):
    name = saved("qwen2") + variant
    join = fusions._join_weights

    def cramped(layers):
        if len(layers) > 1:
            raise torch.OutOfMemoryError
        return join(layers)

    with pretend_cuda.device():
        expected = logits(cftokens.load(name))
        monkeypatch.setattr(fusions, "_join_weights", cramped)
        apart = cftokens.load(shutil.copytree("m", "copy") + variant)
        assert torch.equal(logits(apart), expected)


def no_triton(*_):
    raise ModuleNotFoundError("No module named 'triton'")


FAULTS = {
    "is off by": lambda x, *rest: operators.fused(x.bfloat16().float(), *rest),
    "other results in another batch": lambda x, *rest: operators.fused(x, *rest) * (1 + 2e-7 * (len(x) == 1)),
    "is off by nan": lambda x, *rest: operators.fused(x, *rest) * torch.nan,
    "fails .No module named 'triton'": no_triton,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernel_that_fails_its_check_gives_way_to_the_split_product(monkeypatch, fault):
    name = saved()
    expected = on_the_cpu(name)
    monkeypatch.setitem(pretend_cuda.stand_ins, FUSED, FAULTS[fault])
    with pretend_cuda.device() as counts:
        with pytest.warns(UserWarning, match=f"On cuda:0, the fused bf16 layer.*{fault}"):
            model = cftokens.load(name)
        counts.reset()
        assert torch.allclose(logits(model), expected, atol=1e-3)
    assert model.info.arithmetic == "split" and FUSED not in counts.operators
    assert set(counts.attention) == {"memory-efficient"}


def test_if_the_split_product_fails_too_the_weights_are_widened(monkeypatch):
    name = saved()
    expected = on_the_cpu(name)
    monkeypatch.setitem(pretend_cuda.stand_ins, FUSED, no_triton)
    with pretend_cuda.device() as counts:
        counts.product_error = 0.1
        with pytest.warns(UserWarning, match="triton"), pytest.warns(UserWarning, match="split 16-bit product is off"):
            model = cftokens.load(name)
        assert torch.allclose(logits(model), expected, atol=1e-4)
    assert model.info.arithmetic == "widened"


def test_a_norm_that_fails_its_check_is_not_used(monkeypatch):
    name = saved()
    expected = on_the_cpu(name)
    monkeypatch.setattr(torch.nn.functional, "rms_norm", lambda x, *_: x)
    with pretend_cuda.device():
        with pytest.warns(UserWarning, match="one-operator norm is off"):
            model = cftokens.load(name)
        assert torch.allclose(logits(model), expected, atol=1e-4)


@pytest.mark.parametrize("variant", ["", ":8bit"])
def test_a_trace_of_the_split_product_keeps_it(monkeypatch, variant):
    """With CFTOKENS_STOCK, a GPU computes as it did in release 2."""
    name = saved() + variant
    with pretend_cuda.device() as counts:
        with monkeypatch.context() as patch:
            patch.setenv("CFTOKENS_STOCK", "1")
            trace = cftokens.generate("Hi", cftokens.load(name), max_new_tokens=4)
        counts.reset()
        again = cftokens.counterfactual(trace, name).counterfactual
        assert cftokens.replay(trace).agreement == 1
    assert again.model == trace.model and trace.model.arithmetic == "split"
    assert again.token_ids == trace.token_ids and not any(name.startswith("fused") for name in counts.operators)
    if variant:
        assert again.steps == trace.steps and "rms_norm.default" not in counts.operators


def test_a_gpus_trace_replays_on_a_cpu():
    name = saved()
    trace = cftokens.generate("Hi", name, max_new_tokens=4, device="cpu")
    for arithmetic_then in ("fused", "split", "widened"):
        moved = dataclasses.replace(trace.model, device="cuda", arithmetic=arithmetic_then)
        again = cftokens.counterfactual(dataclasses.replace(trace, model=moved), device="cpu").counterfactual
        assert (again.model.arithmetic, again.token_ids) == ("widened", trace.token_ids)


def test_slow_experts_get_a_warning_that_names_the_faster_way():
    name = saved_family("qwen3_moe")
    with pretend_cuda.device(), pytest.warns(UserWarning, match="experts one by one.*m:bf16 is faster"):
        cftokens.load(name)


def test_a_tiny_model_tells_a_sound_device_from_a_faulty_one(monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "to", lambda model, _: pretend_cuda.move(model) or model)
    with pretend_cuda.device():
        assert tiny_model.FORWARD_PASS.fault(pretend_cuda.GPU) is None
        monkeypatch.setitem(
            pretend_cuda.stand_ins, "silu.default", lambda x: torch.nn.functional.silu(x.half()).float()
        )
        assert "is off by" in tiny_model.FORWARD_PASS.fault(pretend_cuda.GPU)


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="this MPS works")
def test_mps_is_not_chosen_if_it_fails_its_check(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with pytest.warns(UserWarning, match="On mps.*fails.*The CPU is used"):
        assert devices.placement("auto") == {"device_map": "cpu"}
    with pytest.warns(UserWarning, match="On mps.*`device` cpu"):
        assert devices.placement("mps") == {"device_map": "mps"}
    monkeypatch.setattr(devices, "_mps_fault", lambda: None)
    assert devices.placement("auto") == {"device_map": "mps"}
