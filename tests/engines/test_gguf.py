"""llama.cpp itself, on GGUF files that are made here from a tiny model."""

import ctypes
import dataclasses
import json
import random
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import llama_cpp
import pytest
import torch
import toys
from backends.conformance import PROMPTS, Conformance
from gguf_files import write_gguf
from sequential_check import loads_in_three_rounds
from servers import check_serving
from steering_files import directions, save

import cftokens
from cftokens.backends.llama_cpp import library
from cftokens.backends.llama_cpp.files import GgufFile
from cftokens.backends.llama_cpp.library import Context
from cftokens.backends.protocol import Text
from cftokens.engine.teacher_forcing import teacher_force

pytestmark = pytest.mark.filterwarnings("ignore:Outputs were cut off")
SHAPE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.06}
TYPES = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_K_M": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, pair = tmp_path_factory.mktemp("gguf"), toys.tiny(**SHAPE)
    made = {"original": toys.saved(pair, root / "original")} | {
        kind: str(root / f"tiny-{kind}.gguf") for kind in ("F32", *TYPES)
    }
    write_gguf(*pair, made["F32"])
    for kind, number in TYPES.items():
        parameters = llama_cpp.llama_model_quantize_default_params()
        parameters.ftype = number
        assert not llama_cpp.llama_model_quantize(made["F32"].encode(), made[kind].encode(), ctypes.byref(parameters))
    return made


class TestLlamaCpp(Conformance):
    @pytest.fixture(params=["F32", *TYPES])
    def model(self, request, files):
        return cftokens.load(files[request.param])

    @pytest.fixture
    def reference(self, model, files):
        """transformers for F32. For the others, a new context that reads the head at once and then a token a pass."""
        if not model.info.quantization:
            network = toys.tiny(**SHAPE)[0]
            return lambda prompt, tokens: network(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :]

        def logits(prompt, tokens):
            context, places = model._new_context(1, 256), [(0, *place) for place in enumerate(prompt + tokens)]
            context.decode(places[: len(prompt) - 1], False)
            return torch.stack([torch.tensor(context.decode([place], True)[0]) for place in places[len(prompt) - 1 :]])

        return logits


@pytest.mark.parametrize(
    "options", [{}, {"raw": True, "top_p": 0.9}, {"coupling": "clock", "system": "é </s>", "max_new_tokens": 12}]
)
def test_an_f32_file_writes_the_tokens_of_its_original(files, options):
    ours, theirs = (
        cftokens.generate("Hi", files[kind], **{"max_new_tokens": 40} | options) for kind in ("F32", "original")
    )
    assert (ours.prompt_token_ids, ours.token_ids) == (theirs.prompt_token_ids, theirs.token_ids)
    assert ours.model.vocabulary == theirs.model.vocabulary and ours.model.backend == "llama.cpp"


@pytest.mark.parametrize("coupling", ["step", "clock"])
def test_a_constraint_holds_as_it_does_on_transformers(files, coupling):
    options = {"schema": {"type": "array", "items": {"enum": ["sea", "é"]}, "minItems": 2, "maxItems": 3}}
    options |= {"coupling": coupling, "max_new_tokens": 300}
    ours, theirs = (cftokens.generate("Hi", files[kind], **options) for kind in ("F32", "original"))
    assert ours.token_ids == theirs.token_ids
    assert [step.allowed for step in ours.steps] == pytest.approx([step.allowed for step in theirs.steps], rel=0.05)

    quantized = cftokens.counterfactual(ours, files["Q4_K_M"]).counterfactual
    assert set(json.loads(quantized.reply)) <= {"sea", "é"}
    assert cftokens.replay(quantized).agreement == 1
    assert cftokens.counterfactual(quantized).first_divergence is None
    study = cftokens.evaluate(["Hi"], [files["F32"], files["Q8_0"]], scorer="length", samples=2, output="e", **options)
    assert study.pairs[0].cross


@pytest.mark.parametrize("kind", TYPES)
@torch.inference_mode()
def test_long_rows_keep_their_bits_as_caches_grow_and_are_shared(files, kind):
    model, chance = cftokens.load(files[kind]), random.Random(0)
    start = chance.choices(range(3, 300), k=300)
    texts = [
        ([*start[:length], 5 + length % 7], chance.choices(range(3, 300), k=30))
        for length in (0, 9, 240, 300, 300, 130)
    ]
    blocks = list(teacher_force(model, texts * 2))
    for number, text in enumerate(texts * 2):
        alone = torch.cat([block for _, block in teacher_force(model, [text])])
        assert torch.equal(alone, torch.cat([block for row, block in blocks if row == number]))
    assert model.together() > 1 or kind != "Q8_0"


@torch.inference_mode()
def test_a_sliding_window_is_not_rolled_back_past_what_it_has_discarded():
    """Copying a sequence, to a larger cache or to another row, leaves out the positions behind the window."""
    write_gguf(*toys.tiny("gemma2", sliding_window=16), "window.gguf")
    model = cftokens.load("./window.gguf")
    tokens = random.Random(0).choices(range(3, 300), k=270)
    prompt = tokens[:200]
    batch = model.batch()
    for texts in (
        {0: Text(prompt, tokens[200:250])},
        {0: Text(prompt, tokens[200:270])},  # the cache grows
        {0: Text(prompt, tokens[200:210])},
        {1: Text(prompt, tokens[200:240]), 2: Text([5, 6], [])},
        {1: Text(prompt, tokens[200:241]), 2: Text([5, 6], [7]), 3: Text(prompt, [])},
    ):
        for text, logits in zip(texts.values(), batch.logits(texts), strict=True):
            assert torch.allclose(logits, model.batch().logits({0: text})[0], atol=1e-3)


def test_contexts_and_then_weights_are_freed_at_exit(files):
    program = f"""
import runpy, threading
import llama_cpp as c
for name in ("llama_free", "llama_model_free"):
    setattr(c, name, lambda pointer, name=name, free=getattr(c, name): (print(name), free(pointer)))
library = runpy.run_path({library.__file__!r})
context = library["Context"](library["Weights"]({files["Q8_0"]!r}, {{}}), 1, 256, {{}})
def write():
    while True:
        context.decode([(0, 0, 5)], True)
        context.cut(0, 0)
threading.Thread(target=write, daemon=True).start()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.split()) == (0, ["llama_free", "llama_model_free"]), done.stderr


@pytest.mark.parametrize("coupling", ["step", "clock"])
@pytest.mark.parametrize("kind", TYPES)
def test_an_honest_trace_replays_and_nothing_else_does(files, kind, coupling):
    job = {
        "coupling": coupling,
        "max_new_tokens": 260 if kind == "Q4_K_M" else 20,
        "temperature": 0.3,
        "presence_penalty": 0.5,
    }
    cftokens.run(PROMPTS, files[kind], output="r.jsonl", samples=3, batch_size=10, **job)
    row, replayed = max(cftokens.read_run("r.jsonl"), key=lambda row: len(row.steps)), cftokens.replay("r.jsonl")
    assert (replayed.agreement, row.model.quantization) == (1, kind)
    assert cftokens.generate(row.prompt, files[kind], seed=row.seed, **job).token_ids == row.token_ids
    assert cftokens.counterfactual(row, replace_token=(7, row.token_ids[7])).first_divergence is None
    forged = dataclasses.replace(row, seed=1, settings=dataclasses.replace(row.settings, seed=1))
    assert cftokens.replay(forged).first_mismatch is not None


@pytest.mark.parametrize("cache", ["kv8", "kv4"])
@torch.inference_mode()
def test_a_quantized_cache_keeps_a_rows_bits_in_any_batch(files, cache):
    model, chance = cftokens.load(f"{files['Q8_0']}:{cache}"), random.Random(0)
    start = chance.choices(range(3, 300), k=600)
    texts = [([*start[:length], 5], chance.choices(range(3, 300), k=20)) for length in (0, 9, 245, 600, 130, 500)]
    blocks = list(teacher_force(model, texts))
    for number, text in enumerate(texts):
        alone = torch.cat([block for _, block in teacher_force(model, [text])])
        assert torch.equal(alone, torch.cat([block for row, block in blocks if row == number]))


def test_quantized_caches_are_arms_whose_texts_replay(files):
    names = [files["F32"] + cache for cache in ("", ":kv8", ":kv4")]
    near, far, _ = cftokens.evaluate(PROMPTS, names, scorer="length", output="e", samples=3, max_new_tokens=20).pairs
    assert 0 < 10 * near.kl < far.kl
    (path,) = Path("e/runs").glob("*kv4.jsonl")
    assert {row.model.kv_cache for row in cftokens.read_run(path)} == {"kv4"}
    assert cftokens.replay(path).agreement == 1
    assert cftokens.replay(path, files["F32"]).agreement < 1
    cftokens.run(["Hi"], names[1], output="r.jsonl", max_new_tokens=2)
    with pytest.raises(cftokens.InputError, match="kv cache differs"):
        cftokens.run(["Hi"], names[0], output="r.jsonl", max_new_tokens=2)


def test_steering_does_what_it_does_on_transformers(files):
    steer = save("calm.gguf", directions(1, width=256)) + ":0.3"
    ours, theirs = (
        cftokens.generate("Hi", files[kind], steer=steer, max_new_tokens=30) for kind in ("F32", "original")
    )
    assert ours.token_ids == theirs.token_ids != cftokens.generate("Hi", files["F32"], max_new_tokens=30).token_ids
    assert cftokens.replay(ours).agreement == 1


def test_a_prompt_is_explained_as_on_transformers(files):
    trace = cftokens.generate("Hi. Tell me a story. Be brief.", files["F32"], max_new_tokens=9)
    ours, theirs = (cftokens.explain(trace, files[kind], of="prompt").parts for kind in ("F32", "original"))
    for x, y in zip(ours, theirs, strict=True):
        assert (x.text, x.counterfactual_text) == (y.text, y.counterfactual_text)
        assert x.logprob_drop == pytest.approx(y.logprob_drop, abs=1e-2)


def test_edits_that_it_cannot_do_are_refused(cli, files):
    line = f"generate Hi --max-new-tokens 2 --model {files['Q8_0']}"
    assert "cannot do keep=" in cli(f"{line}:keep=0", status=2).err
    assert "which :kv8 sets" in cli(f"{line}:kv8 --backend-option type_k=1", status=2).err
    cases = {(0, 256): "cannot steer layer 0", (2, 256): "names layer 2", (1, 64): "has the width 64"}
    for (layer, width), cause in cases.items():
        assert cause in cli(f"{line} --steer {save('v.gguf', directions(layer, width=width))}", status=2).err
    write_gguf(*toys.tiny(), "narrow.gguf")
    assert "heads are 16 wide" in cli("generate Hi --model narrow.gguf:kv8", status=2).err


def test_files_stay_loaded_between_the_rounds_of_a_study(files):
    assert loads_in_three_rounds([files["Q8_0"], files["Q4_K_M"]], GgufFile, device="cpu") <= 3


def test_every_command_takes_a_file(cli, files):
    Path("p.json").write_text(json.dumps(PROMPTS))
    line = f"Hi --from {files['original']} --to {files['Q4_K_M']} --max-new-tokens 12 --json"
    assert cli(f"counterfactual {line} --backend-option n_threads=1").json[0]["counterfactual"]["model"]["quantization"]
    assert cli("explain last --scorer length --json").json[0]["steps"][0]["effect"]
    (observed,) = cli(f"counterfactual Hi --from {files['Q8_0']} --observed Lyra --json").json
    assert observed["counterfactual"]["text"].startswith("Lyra")
    study = f"eval p.json --models {files['original']} {files['Q8_0']} {files['Q4_K_M']} --scorer length"
    near, far, _ = cli(f"{study} --max-new-tokens 12 -o e --json").json[0]["pairs"]
    assert near["cross"] and far["cross"] and near["kl"] < far["kl"] and near["flip_rate"] < far["flip_rate"]
    chat = cftokens.Chat(files["Q4_K_M"], system="Be brief. " * 30, max_new_tokens=9)
    assert all(cftokens.replay(chat.send(message)).agreement == 1 for message in ("Hi", "More"))


def test_what_it_cannot_do_is_refused_by_name(cli, files):
    line = f"generate Hi --max-new-tokens 2 --model {files['Q8_0']}"
    assert "cannot do --draft" in cli(f"{line} --draft lookup", status=2).err
    assert "own quantization" in cli(f"{line}:4bit", status=2).err
    assert "no option n_gpus" in cli(f"{line} --backend-option n_gpus=2", status=2).err
    assert "replay depends" in cli(f"{line} --backend-option n_ubatch=2", status=2).err
    cftokens.run(["Hi"], files["Q8_0"], output="r.jsonl", max_new_tokens=2, backend_options={"type_k": 0})
    with pytest.raises(cftokens.InputError, match="backend options"):
        cftokens.run(["Hi", "Ho"], files["Q8_0"], output="r.jsonl", max_new_tokens=2)


def test_a_damaged_file_gets_an_error(cli, files):
    data = Path(files["Q8_0"]).read_bytes()
    heads = data.index(b"llama.attention.head_count_kv") + len("llama.attention.head_count_kv") + 4
    layers = data.index(b"llama.block_count") + len("llama.block_count") + 4
    damaged = [
        b"",
        data[:1000],
        data[:-1000],
        data[:heads] + b"\x03" + data[heads + 1 :],
        data[:layers] + b"\xff\xff" + data[layers + 2 :],
    ]
    for number, content in enumerate(damaged):
        Path(f"{number}.gguf").write_bytes(content)
        assert "download it again" in cli(f"generate Hi --model {number}.gguf", status=2).err


def test_a_file_in_the_hubs_cache_is_found_by_its_type(files, monkeypatch):
    folder = Path("cache/models--org--tiny")
    (folder / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (folder / "snapshots" / ("a" * 40) / "tiny.Q8_0.gguf").symlink_to(files["Q8_0"])
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text("a" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    trace = cftokens.generate("Hi", "org/tiny:Q8_0", cache_dir="cache", max_new_tokens=5)
    assert (trace.model.name, trace.model.revision) == ("org/tiny:Q8_0", "a" * 40)
    assert cftokens.replay(trace, cache_dir="cache").agreement == 1 and library.CHUNK == 128


def test_the_server(files):
    check_serving(cftokens.load(files["Q8_0"]))


def test_a_finished_batch_frees_its_contexts_without_the_garbage_collector(model):
    assert toys.left_behind(Context, model) == 0
