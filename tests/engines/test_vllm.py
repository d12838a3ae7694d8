"""vLLM's own scheduler and sampler, on a CPU."""

import vllm_on_cpu

import dataclasses
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import torch
import toys
import vllm
from backends.conformance import PROMPTS, Conformance
from recipes import RECIPES, follow
from servers import check_serving
from sequential_check import loads_in_three_rounds

import cftokens
from cftokens.backends.vllm.files import VllmCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore:Outputs were cut off")
SHAPE = {"head_dim": 32}
OPTIONS = vllm_on_cpu.OPTIONS | {
    "kv_cache_memory_bytes": 2**24,
    "max_num_batched_tokens": 16,
}  # prefills come in chunks
SHORT = {"max_new_tokens": 10}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return toys.saved(toys.tiny(**SHAPE), tmp_path_factory.mktemp("vllm"))


@pytest.fixture(scope="module")
def model(folder):
    return cftokens.load(f"{folder}:vllm", backend_options=OPTIONS)


def rows(path):
    return [row.token_ids for row in cftokens.read_run(path)]


class TestVllm(Conformance):
    turns = 6

    @pytest.fixture
    def reference(self):
        network = toys.tiny(**SHAPE)[0]
        return lambda prompt, tokens: network(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0},
        {"top_k": 9, "top_p": 0.8, "stop": "e"},
        {"repetition_penalty": 3, "presence_penalty": 1, "temperature": 0.2},
    ],
)
def test_it_writes_the_traces_of_transformers(model, folder, options):
    ours, theirs = (cftokens.generate("Hi", one, **SHORT, **options) for one in (model, folder))
    assert (ours.token_ids, ours.text, ours.finish_reason) == (theirs.token_ids, theirs.text, theirs.finish_reason)
    for x, y in zip(ours.steps, theirs.steps, strict=True):
        assert [rival.token_id for rival in x.rivals] == [rival.token_id for rival in y.rivals]
        assert (x.logprob, x.noise, x.margin) == pytest.approx((y.logprob, y.noise, y.margin), abs=2e-3)


def test_edits_replay_and_explain(model, folder):
    factual, load = cftokens.generate("Hi", model, top_p=0.9, **SHORT), {"backend_options": OPTIONS}
    for edit in ({"replace": (factual.steps[2].text, " the sea")}, {"replace_token": "random"}):
        ours = cftokens.counterfactual(factual, **edit, **load).counterfactual
        theirs = cftokens.counterfactual(cftokens.generate("Hi", folder, top_p=0.9, **SHORT), **edit).counterfactual
        assert (ours.token_ids, ours.forced, ours.model.backend) == (theirs.token_ids, theirs.forced, "vllm")
        assert cftokens.replay(ours, **load).agreement == cftokens.replay(ours, folder).agreement == 1
    forged = dataclasses.replace(factual, seed=1, settings=dataclasses.replace(factual.settings, seed=1))
    assert cftokens.replay(forged, model).first_mismatch == cftokens.replay(forged, folder).first_mismatch is not None
    found = [cftokens.explain(factual, one, scorer="length", samples=1).steps[0] for one in (model, folder)]
    assert (found[0].step, found[0].rival_text) == (found[1].step, found[1].rival_text)


def test_a_run_resumes_and_a_study_is_cross_scored(model, folder):
    job = {"output": "r.jsonl", "backend_options": OPTIONS, **SHORT}
    assert [cftokens.run(PROMPTS, f"{folder}:vllm", samples=n, **job).generated for n in (1, 2)] == [4, 4]
    cftokens.run(PROMPTS, folder, output="t.jsonl", samples=2, **SHORT)
    assert rows("r.jsonl") == rows("t.jsonl")
    job = {"scorer": "length", "samples": 2, "to_temperature": 0.8, "max_new_tokens": 6}
    with pytest.warns(UserWarning, match="every arm uses step"):
        (ours,) = cftokens.evaluate(PROMPTS, [model], output="v", **job).pairs
    (theirs,) = cftokens.evaluate(PROMPTS, [folder], output="t", coupling="step", **job).pairs
    assert (ours.cross.difference, ours.kl, ours.flip_rate) == pytest.approx(
        (theirs.cross.difference, theirs.kl, theirs.flip_rate), abs=1e-3
    )


def test_two_engines_that_leave_each_other_room_stay_loaded_between_rounds(folder):
    models = [f"{folder}:vllm", toys.saved(toys.perturbed(**SHAPE), "near") + ":vllm"]
    options = OPTIONS | {"gpu_memory_utilization": 0.4}
    assert loads_in_three_rounds(models, VllmCheckpoint, backend_options=options, coupling="step") == 3


@pytest.mark.parametrize(
    ("more", "metric"),
    [
        ({"num_gpu_blocks_override": 5, "block_size": 32, "max_model_len": 128}, "vllm:num_preemptions"),
        (
            {
                "speculative_config": {
                    "method": "ngram_gpu",
                    "num_speculative_tokens": 3,
                    "prompt_lookup_max": 2,
                    "prompt_lookup_min": 1,
                }
            },
            "vllm:spec_decode_num_accepted_tokens",
        ),
    ],
)
def test_preempted_and_speculated_rows_keep_their_tokens(folder, more, metric):
    cramped = cftokens.load(f"{folder}:vllm", backend_options=OPTIONS | more | {"disable_log_stats": False})
    for name, one in (("v.jsonl", cramped), ("t.jsonl", folder)):
        cftokens.run(PROMPTS, one, output=name, max_new_tokens=24, top_k=2, temperature=0.3)
    assert rows("v.jsonl") == rows("t.jsonl")
    assert sum(one.value for one in cramped._engine._engine.get_metrics() if one.name == metric) > 0


def test_an_old_gpu_gets_fp16_and_the_trace_has_the_options_that_change_the_logits(monkeypatch):
    network, tokenizer = toys.tiny(**SHAPE)
    name = toys.saved((network.bfloat16(), tokenizer), "m") + ":vllm"
    platform = type(vllm.platforms.current_platform)
    monkeypatch.setattr(platform, "supported_dtypes", [torch.float16, torch.float32])
    monkeypatch.setattr(platform, "get_device_name", lambda *_: "T4")
    started, start = [], vllm.LLM
    monkeypatch.setattr(vllm, "LLM", lambda **arguments: started.append(arguments) or start(**arguments))
    with pytest.warns(UserWarning, match="no bfloat16.*float16"):
        model = cftokens.load(name, backend_options=OPTIONS | {"disable_sliding_window": True})
    assert (model.info.dtype, model.info.backend_options) == ("float16", {"disable_sliding_window": True})
    assert 0 <= started[0]["max_logprobs"] <= 20


def test_kv8_is_the_fp8_cache_and_its_texts_replay(folder, model, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_supported", lambda: True)  # only the kernels that we replace need it
    small = cftokens.load(f"{folder}:vllm:kv8", backend_options=OPTIONS)
    assert small._engine.config.cache_config.cache_dtype == "fp8"
    cftokens.run(PROMPTS, small, output="r.jsonl", **SHORT)
    assert {row.model.kv_cache for row in cftokens.read_run("r.jsonl")} == {"kv8"}
    assert cftokens.replay("r.jsonl", backend_options=OPTIONS).agreement == 1
    rounded, exact = (cftokens.generate("Hi", one, max_new_tokens=1).steps[0] for one in (small, model))
    assert abs(rounded.logprob - exact.logprob) > 1e-3
    with pytest.raises(cftokens.InputError, match="kv cache"):
        cftokens.run(PROMPTS, model, output="r.jsonl", **SHORT)
    with pytest.raises(cftokens.InputError, match="cannot set kv_cache_dtype"):
        cftokens.load(f"{folder}:vllm:kv8", backend_options=OPTIONS | {"kv_cache_dtype": "auto"})


def test_a_prompt_is_explained_as_on_transformers(folder, model):
    trace = cftokens.generate("Hi. Tell me a story.", model, top_k=5, max_new_tokens=5)
    ours, theirs = (cftokens.explain(trace, one, of="prompt").parts for one in (model, folder))
    for x, y in zip(ours, theirs, strict=True):
        assert (x.text, x.counterfactual_text) == (y.text, y.counterfactual_text)
        assert x.logprob_drop == pytest.approx(y.logprob_drop, abs=1e-2)


def test_triton_computes_float32_in_full(model):
    assert model.info.dtype == "float32" and os.environ["TRITON_F32_DEFAULT"] == "ieee"


def test_the_server_takes_the_processor(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [
        f"--{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in OPTIONS.items()
        if value is not True
    ]
    program = "import vllm_on_cpu; from vllm.entrypoints.cli.main import main; main()"
    command = [sys.executable, "-c", program, "serve", folder, "--host=127.0.0.1", f"--port={port}", "--enforce-eager"]
    command += ["--dtype=float32", "--logits-processors", "cftokens.integrations.vllm:Processor", *flags]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    with (
        subprocess.Popen(command, env=environment) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.5)
            request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "return_token_ids": True}
            good = client.post("/v1/chat/completions", json=request | {"vllm_xargs": {"cf_seed": 7, "cf_top_k": 20}})
            bad = client.post("/v1/chat/completions", json=request | {"vllm_xargs": {"cf_sead": 7}})
            job = {"seed": 2**63 + 7, "top_k": 20, "max_new_tokens": 8}
            by_url = cftokens.generate("Hi", f"http://127.0.0.1:{port}/v1", **job)
        finally:
            server.terminate()
    assert (
        good.json()["choices"][0]["token_ids"]
        == cftokens.generate("Hi", folder, seed=7, top_k=20, max_new_tokens=8).token_ids
    )
    assert bad.status_code == 400 and "Use cf_seed" in bad.text
    assert (by_url.model.noise, by_url.text) == ("seed", cftokens.generate("Hi", folder, **job).text)


def test_our_own_server(model):
    check_serving(model)


def test_the_recipe_runs(folder):
    follow(RECIPES["A large run on vLLM"], folder, *vllm_on_cpu.FLAGS)
