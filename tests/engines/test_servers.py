"""The real llama-server and Ollama, on GGUF files that are made here from tiny models."""

import json
import subprocess

import pytest
import toys
from gguf_files import write_gguf
from programs import CONVERSATION, program
from real_servers import llama_server, ollama

import cftokens

pytestmark = pytest.mark.filterwarnings("ignore")
SHAPE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.06}
SMALL = ("--threads", "1", "--ctx-size", "1024")
EXACT = ("--parallel", "1", "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
SHORT = {"max_new_tokens": 12}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
PROMPTS = [f"Tell me story {number}." for number in range(8)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, pair = tmp_path_factory.mktemp("gguf"), toys.tiny(**SHAPE)
    write_gguf(*pair, str(root / "F32.gguf"))
    subprocess.run(["llama-quantize", root / "F32.gguf", root / "Q4.gguf", "Q4_K_M"], check=True, capture_output=True)
    return {"original": toys.saved(pair, root / "original"), "F32": root / "F32.gguf", "Q4": root / "Q4.gguf"}


@pytest.fixture(scope="module")
def exact(files):
    with llama_server(files["F32"], *SMALL, *EXACT) as url:
        yield url


@pytest.fixture(scope="module")
def quantized(files):
    with llama_server(files["Q4"], *SMALL) as url:
        yield url


@pytest.mark.parametrize("options", [{}, {"temperature": 1.2, "top_p": 0.9}, {"temperature": 0}, {"schema": SCHEMA}])
def test_one_slot_writes_the_tokens_of_the_local_model(files, exact, options):
    for seed in range(3):
        local, served = (
            cftokens.generate("Say </s> é.", model, seed=seed, **SHORT, **options)
            for model in (files["original"], exact)
        )
        assert (served.prompt_token_ids, served.token_ids) == (local.prompt_token_ids, local.token_ids)
        assert served.model.vocabulary == local.model.vocabulary
        assert cftokens.replay(served).agreement == cftokens.replay(local, exact).agreement == 1


def test_an_edit_and_an_explanation_are_those_of_the_local_model(files, exact):
    found = []
    for model in (files["original"], exact):
        trace = cftokens.generate("Hi", model, **SHORT)
        edited = cftokens.counterfactual(trace, replace_token="random").counterfactual
        effects = [step.effect for step in cftokens.explain(trace, scorer="length", samples=2).steps]
        found.append((edited.token_ids, effects))
    assert found[0][0] == found[1][0] and found[0][1] == pytest.approx(found[1][1], abs=0.05)


def test_two_deployments_are_cross_scored(files, exact, quantized):
    job = {"scorer": "length", "samples": 2, "output": "e"} | SHORT
    same, other, _ = cftokens.evaluate(PROMPTS, [files["original"], exact, quantized], **job).pairs
    assert same.shared_noise and same.identical == 1 and abs(same.kl) < 1e-4
    assert other.kl > 1e-3 and other.flip_rate > 0 and other.cross


def test_an_agent_repeats_and_is_explained(exact):
    command = program(CONVERSATION)
    episode = cftokens.record("Hi", exact, program=command)
    assert cftokens.counterfactual(episode, exact, program=command).first_call is None
    assert len(cftokens.explain(episode, program=command, scorer="length", samples=1).calls) == 3


def test_llama_server_can_sample_by_itself(exact):
    trace = cftokens.generate("Hi", exact, coupling="server", schema=SCHEMA, max_new_tokens=300)
    assert trace.settings.coupling == "server" and json.loads(trace.reply).keys() == {"ok"}


def test_ollama_gives_whole_replies(files, tmp_path):
    with ollama(files["F32"], tmp_path) as url:
        trace = cftokens.generate("Hi", f"{url}#tiny", **SHORT)
        assert trace.model.noise == "own" and 0 < trace.token_counts[1] <= 12
        assert trace.finish_reason == ("length" if trace.token_counts[1] == 12 else "stop")
        (pair,) = cftokens.evaluate(
            PROMPTS, [files["original"], url], scorer="length", samples=1, output="e", **SHORT
        ).pairs
        assert not pair.shared_noise
        with pytest.raises(cftokens.InputError, match="Ollama would ignore"):
            cftokens.generate("Hi", url, top_k=3)
