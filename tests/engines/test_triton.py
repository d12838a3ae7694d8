"""Our CUDA kernels without a GPU: their numbers under Triton's interpreter, and what they compile to."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pretend_cuda
import pytest
import torch
import toys
import triton.language as tl
from triton.runtime import interpreter

import cftokens
from cftokens.backends.transformers.cuda import attention_kernels, checks, kernels, operators


@pytest.fixture(autouse=True)
def bf16_products(monkeypatch):
    """The interpreter keeps bf16 in 16-bit integers, and multiplies those. So it is handed their values."""
    dot = interpreter.InterpreterBuilder.create_dot

    def values(operand):
        assert operand.dtype.scalar == tl.bfloat16
        return interpreter.TensorHandle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def exact_dot(self, a, b, total, *rest):  # in float64, since numpy's order of summation depends on the shapes
        wide = interpreter.TensorHandle(total.data.astype(np.float64), tl.float64)
        return interpreter.TensorHandle(
            dot(self, values(a), values(b), wide, *rest).data.astype(np.float32), tl.float32
        )

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", exact_dot)


@pytest.fixture
def interpreted(monkeypatch):
    """The pretend device runs the kernels themselves, and not their references."""
    monkeypatch.setitem(pretend_cuda.stand_ins, "fused_linear.default", kernels.linear)
    monkeypatch.setitem(pretend_cuda.stand_ins, "fused_int8_linear.default", kernels.int8_linear)
    monkeypatch.setitem(pretend_cuda.stand_ins, "step_attention.default", attention_kernels.step_attention)


def error(found, expected):
    """That of the worst row."""
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())


def random_layer(seed):
    """Inputs whose rows differ in size by powers of ten, weights and perhaps a bias, in any shape and layout."""
    pick = random.Random(seed)
    torch.manual_seed(seed)
    rows, inputs, outputs = pick.choice([1, 7, 17, 70]), pick.randint(1, 300), pick.randint(20, 140)
    x = torch.randn(rows, 2 * inputs) * 10.0 ** torch.randint(-3, 2, (rows, 1))
    x = x[:, ::2] if pick.random() < 0.5 else x[:, :inputs]
    weight = torch.randn(outputs, inputs) if pick.random() < 0.5 else torch.randn(inputs, outputs).T
    return x, weight, torch.randn(outputs) if pick.random() < 0.5 else None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(8))
def test_a_layer_is_as_exact_as_float32(seed, dtype):
    x, weight, bias = random_layer(seed)
    weight = weight.to(dtype)
    assert error(kernels.linear(x, weight, bias), operators.fused(x, weight, bias)) < 2e-7


def test_two_terms_would_not_be():
    x, weight = torch.randn(5, 300), torch.randn(40, 300).bfloat16()
    high = x.bfloat16().float()
    assert error(kernels.linear(high + (x - high).bfloat16(), weight, None), operators.fused(x, weight)) > 1e-6


def test_inputs_past_the_range_of_fp16_do_not_overflow():
    x, weight = 1e9 * torch.randn(3, 100), torch.randn(40, 100).half()
    assert error(kernels.linear(x, weight, None), operators.fused(x, weight)) < 2e-7


@pytest.mark.parametrize("threshold", [0.0, 6.0])
@pytest.mark.parametrize("seed", range(8))
def test_an_8_bit_layer_rounds_as_the_reference_does(seed, threshold):
    x, weight, bias = random_layer(seed)
    layer = (40 * weight).clamp(-127, 127).char(), torch.rand(len(weight)) + 0.1, bias, threshold
    found, expected = kernels.int8_linear(x, *layer), operators.fused_int8(x, *layer)
    assert error(found, expected) < 2e-7
    assert threshold or torch.equal(found, expected)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_8_bit_ties_zeros_and_the_threshold_itself():
    x = torch.zeros(4, 16)
    x[1, :6] = torch.tensor([127, 0.5, 1.5, 2.5, -0.5, -3.5]) / 32
    x[2, :3] = torch.tensor([6, 5.999, 1])  # in fp16, the second is 6 too
    x[3] = 1e6
    layer = torch.eye(16).char(), torch.ones(16), None, 6.0
    assert torch.equal(kernels.int8_linear(x, *layer), operators.fused_int8(x, *layer))


def test_an_expert_that_no_token_chose_gets_no_rows():
    assert kernels.linear(torch.ones(0, 16), torch.ones(8, 16).bfloat16(), None).shape == (0, 8)


@pytest.mark.parametrize("dtype", checks.FUSED)
def test_the_kernels_pass_the_check_at_load(interpreted, monkeypatch, dtype):
    """That includes the same bits for a row in any batch and in either tile."""
    monkeypatch.setattr(checks, "_INPUTS", 144)
    monkeypatch.setattr(checks, "_OUTPUTS", 48)
    with pretend_cuda.device():
        assert checks.FUSED[dtype].fault(pretend_cuda.GPU) is None


@pytest.mark.parametrize(("size", "length"), [(16, 1), (80, 129), (512, 40)])
def test_a_steps_attention_is_the_references(size, length):
    torch.manual_seed(size)
    query, (key, value) = torch.randn(2, 4, size), torch.randn(2, 2, 2, length + 9, size)[:, :, :, :length]
    inputs = query, key, value, torch.randn(2, length), size**-0.5
    assert torch.allclose(attention_kernels.step_attention(*inputs), operators.step_attention(*inputs), atol=1e-5)


def test_a_steps_attention_keeps_a_rows_bits_under_padding(interpreted):
    with pretend_cuda.device():
        assert checks.STEP_ATTENTION.fault(pretend_cuda.GPU) is None


@pytest.mark.parametrize(("kind", "variant"), [("qwen2", ""), ("gpt2", ""), ("llama", ":8bit")])
def test_a_model_writes_the_cpus_tokens(interpreted, monkeypatch, kind, variant):
    monkeypatch.setattr(checks, "_INPUTS", 16)
    monkeypatch.setattr(checks, "_OUTPUTS", 16)
    network, tokenizer = toys.tiny(kind)
    name = toys.saved((network.bfloat16(), tokenizer), "m") + variant

    def written(**options):
        model = cftokens.load(name, **options)
        traces = toys.batch(model, ["Hi", "Once upon a time"], range(2), max_new_tokens=4)
        return model.info.arithmetic, [trace.token_ids for trace in traces]

    _, expected = written(device="cpu")
    with pretend_cuda.device():
        assert written() == ("fused", expected)


def test_every_variant_compiles_with_one_kind_of_product_and_is_launched_again_as_it_was(tmp_path):
    command = [sys.executable, str(Path(__file__).with_name("compile_kernels.py")), "80", "90"]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(compiled) == 2 * (7 + 4 + 4)  # for each GPU: the layers, their splits, and attention's kernels
    for kernel in compiled:
        ptx, name = kernel["ptx"], kernel["name"]
        assert f".target sm_{kernel['capability']}" in ptx and ptx.count(".entry") == 1, name
        # With one instruction, both tiles sum alike. An atomic addition would make the order a matter of timing.
        products = set(re.findall(r"\b(?:wg)?mma\.\S+", ptx))
        if kernel["kernel"].endswith("linear"):
            assert products == {"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"}, name
            assert not re.search(r"\bfma\.", ptx), name
        assert not re.search(r"\b(?:atom|red)\.", ptx), name
        assert kernel["launches_alike"], name
        assert kernel["shared"] <= 99 * 1024, name  # what the smaller GPUs of these generations have
