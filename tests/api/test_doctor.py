"""`doctor` passes a sound machine, and names what is wrong with another."""

import os
from pathlib import Path
from types import SimpleNamespace

import pretend_cuda
import pytest
import torch

import cftokens
from cftokens.api import doctor
from cftokens.backends.transformers import tiny_model
from cftokens.backends.transformers.cuda import checks, operators

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")


@pytest.fixture
def pretend_gpu(monkeypatch):
    """A machine with one GPU, and nothing else to check."""
    gpu = SimpleNamespace(name="Pretend", major=9, minor=0, total_memory=80e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr("cftokens.backends.machine.device_names", lambda: ["cuda:0"])
    monkeypatch.setattr("cftokens.backends.transformers.devices.placement", lambda _: {"device_map": "cpu"})
    monkeypatch.setattr(doctor, "_TOKENS", 2)
    monkeypatch.setattr(checks, "_INPUTS", 32)
    with pretend_cuda.device():
        yield


def failed(diagnosis):
    return [check["name"] for check in diagnosis["checks"] if not check["passed"]]


def test_this_machine_passes_and_nothing_is_left_behind(cli):
    state = torch.get_rng_state()
    done = cli("doctor")
    assert done.out.startswith("All ") and "the CPU's tokens at batch 8" in done.out and done.err == ""
    assert f"torch {torch.__version__}" in done.out and "Backends: transformers" in done.out
    assert torch.equal(torch.get_rng_state(), state) and not Path(os.environ["CFTOKENS_HOME"]).exists()


def test_no_token_of_the_tiny_model_is_so_close_that_rounding_could_decide_it():
    model = cftokens.load(tiny_model.build(), tiny_model.tokenizer())
    options = {"raw": True, "max_new_tokens": doctor._TOKENS}
    traces = [cftokens.generate(prompt, model, seed=seed, **options) for seed, prompt in enumerate(doctor._PROMPTS)]
    assert min(step.margin for trace in traces for step in trace.steps) > 0.005


@without_a_gpu
def test_a_sound_gpu_passes(pretend_gpu):
    diagnosis = cftokens.doctor()
    assert diagnosis.passed and len(diagnosis.checks) == len(checks.ALL) + 2
    assert "Pretend, compute capability 9.0, 80 GB" in diagnosis.devices[0].description
    assert "fused arithmetic" in diagnosis.checks[-1].detail


@without_a_gpu
def test_a_faulty_kernel_is_named_though_the_fallback_writes_the_right_tokens(cli, pretend_gpu, monkeypatch):
    monkeypatch.setitem(pretend_cuda.stand_ins, "fused_linear.default", lambda *given: 1.01 * operators.fused(*given))
    (diagnosis,) = cli("doctor --json", status=1).json
    assert failed(diagnosis) == ["fused bf16 layer", "fused fp16 layer"] and not diagnosis["passed"]
    assert "split arithmetic" in diagnosis["checks"][-1]["detail"]


@without_a_gpu
def test_wrong_tokens_are_found_where_every_kernel_of_ours_is_right(cli, pretend_gpu, monkeypatch):
    monkeypatch.setitem(pretend_cuda.stand_ins, "silu.default", torch.sigmoid)
    done = cli("doctor", status=1)
    assert done.out.startswith("2 of 9 checks failed, on cuda:0.")
    assert all("tokens at batch" in line for line in done.out.splitlines() if "FAILED" in line)


@without_a_gpu
def test_a_gpu_that_cannot_start_is_reported_beside_the_cpu(cli, monkeypatch):
    def too_old(*_):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", too_old)
    monkeypatch.setattr(doctor, "_TOKENS", 1)
    (diagnosis,) = cli("doctor --json", status=1).json
    assert "too old" in diagnosis["devices"][-1]["description"]
    assert all(check["passed"] == (check["device"] != "cuda:0") for check in diagnosis["checks"])
