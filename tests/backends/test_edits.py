"""Model edits: steering vectors, layers that are kept unquantized, and a quantized cache.

The caches themselves are tested in tests/engines.
"""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import families
import pytest
import safetensors.torch
import torch
import toys
from steering_files import directions, hooked, save

import cftokens
from cftokens.backends.transformers.cpu.batch import StepBatch
from cftokens.backends.transformers.loading import Checkpoint
from cftokens.options.layers import parse_layers, spell_layers
from cftokens.options.names import parse_name

pytestmark = pytest.mark.filterwarnings("ignore:Outputs were cut off")
SHORT = {"max_new_tokens": 12}
VECTORS = directions(0, 1)
LAYERS = {"llama": "model.layers", "gpt2": "transformer.h", "bloom": "transformer.h", "mamba": "backbone.layers"}


@pytest.fixture
def steer():
    return save("calm.gguf", VECTORS)


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(Checkpoint, "load", lambda *_: pytest.fail("weights were read"))


def logprobs(trace):
    return pytest.approx([step.logprob for step in trace.steps], abs=1e-3)


def up_projections(model):
    return [module for name, module in model.network.core.named_modules() if name.endswith("up_proj")]


def same_text(a, b):
    return a.token_ids == b.token_ids and [step.logprob for step in a.steps] == logprobs(b)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_steering_file_does_what_a_plain_hook_does(kind):
    network, tokenizer = toys.tiny(kind)
    file = save("calm.safetensors", VECTORS)
    plain = cftokens.generate("Hi", network, tokenizer, **SHORT)
    steered = cftokens.generate("Hi", network, tokenizer, steer=f"{file}:-0.5", **SHORT)
    with hooked(network.get_submodule(LAYERS[kind]), VECTORS, -0.5):
        assert same_text(steered, cftokens.generate("Hi", network, tokenizer, **SHORT))
    assert not same_text(steered, plain)
    assert same_text(plain, cftokens.generate("Hi", network, tokenizer, **SHORT)), "the model is left as it was"


@pytest.mark.parametrize("coupling", ["step", "clock"])
def test_steering_works_on_the_tuned_path_and_shares_the_weights(folders, model, coupling):
    file = save("one.gguf", {1: VECTORS[1]})
    steered = cftokens.load(folders["a"], steer=file, device="cpu")
    assert steered.network.core is model.network.core
    assert isinstance(steered.batch(), StepBatch)
    network, tokenizer = toys.tiny()
    with hooked(network.model.layers, {1: VECTORS[1]}):
        expected = cftokens.generate("Hi", network, tokenizer, coupling=coupling, **SHORT)
    assert same_text(cftokens.generate("Hi", steered, coupling=coupling, **SHORT), expected)
    assert not same_text(cftokens.generate("Hi", model, coupling=coupling, **SHORT), expected)


def test_an_edited_trace_replays_in_a_new_process(folders, steer):
    trace = cftokens.generate("Hi", f"{folders['a']}:4bit:keep=1", steer=f"{steer}:0.5", **SHORT)
    trace.save("trace.json")
    Path("elsewhere").mkdir()
    command = [sys.executable, "-m", "cftokens", "replay", "../trace.json", "--json"]
    done = subprocess.run(command, cwd="elsewhere", capture_output=True, text=True)
    assert json.loads(done.stdout)["agreement"] == 1, done.stderr
    assert cftokens.replay(trace, steer="").agreement < 1
    assert cftokens.Trace.load("trace.json").model == trace.model


def test_a_changed_or_missing_steering_file_is_named(cli, steer):
    cli(f"generate Hi --model a --steer {steer}:2 --max-new-tokens 12")
    shutil.move(steer, "moved.gguf")
    assert "calm.gguf is gone" in cli("replay last", status=2).err
    cli("replay last --steer moved.gguf:2")
    shutil.move("moved.gguf", "again.gguf")
    save(steer, directions(0, 1, seed=1))
    assert "calm.gguf has changed" in cli("replay last", status=2).err


def test_steering_can_be_added_changed_and_dropped_in_a_counterfactual(cli, steer):
    line = "--max-new-tokens 12 --json"
    (added,) = cli(f"counterfactual Hi --from a --to-steer {steer} {line}").json
    assert "steering" not in added["factual"]["model"]
    assert added["counterfactual"]["changes"] == ["model a → a steered by calm.gguf"]
    assert added["factual"]["text"] != added["counterfactual"]["text"]
    assert cli("counterfactual --trace last --json").json[0]["first_divergence"] is None
    (dropped,) = cli("counterfactual --trace last --json", "--to-steer", "").json
    assert dropped["counterfactual"]["text"] == added["factual"]["text"]
    (both,) = cli(f"counterfactual Hi --from a --to b --steer {steer}:0.5 {line}").json
    assert [both[arm]["model"]["steering"]["scale"] for arm in ("factual", "counterfactual")] == [0.5, 0.5]
    assert "The trace was steered by calm.gguf:0.5" in cli("counterfactual --trace last --to a").err


def test_a_second_arm_that_will_be_refused_gets_no_factual(cli, no_loading):
    wide = save("wide.gguf", directions(1, width=65))
    assert "width 65" in cli(f"counterfactual Hi --from a --to-steer {wide}", status=2).err
    assert "names layer 9" in cli("counterfactual Hi --from a --to a:4bit:keep=9", status=2).err
    assert "destroy an input" in cli(f"generate Hi --model a --steer {wide}:2 -o {wide}", status=2).err
    assert not cftokens.traces()


def test_noise_that_depends_on_the_steered_model_is_worked_out_from_it(folders, steer):
    observed = cftokens.observe("Hi", "Lyra met the", folders["a"], steer=steer, coupling="clock", **SHORT)
    unsteered = cftokens.counterfactual(observed, steer="").counterfactual
    cftokens.observe("Hi", "Maeve", folders["a"])  # the first text's noise is forgotten
    assert cftokens.replay(unsteered).agreement == 1
    assert cftokens.counterfactual(unsteered, steer=steer).counterfactual.text.startswith("Lyra met the")


def test_a_draft_is_not_steered(folders, steer):
    trace = cftokens.generate("Hi", folders["a"], steer=steer, draft=folders["c"], **SHORT)
    assert trace.draft.steering is None
    assert trace.token_ids == cftokens.generate("Hi", folders["a"], steer=steer, **SHORT).token_ids


def test_edits_are_arms(cli, steer):
    Path("p.json").write_text('["Hi", "Tell me a story."]')
    study = "eval p.json --scorer length --samples 2 --max-new-tokens 8 --json"
    (pair,) = cli(f"{study} --models a --to-steer {steer}:0.3 -o one").json[0]["pairs"]
    assert pair["kl"] > 0.01
    Path("arms.toml").write_text(
        f'[plain]\nmodel = "a"\n[none]\nmodel = "a"\nsteer = "{steer}:0"\n[kept]\nmodel = "a:4bit:keep=0"'
    )
    none, kept, _ = cli(f"{study} --arms arms.toml -o two").json[0]["pairs"]
    assert none["kl"] == pytest.approx(0, abs=1e-6)
    assert kept["kl"] > 0.001


def test_a_run_goes_on_only_with_the_same_edits(folders, steer):
    def run(prompts, variant=":4bit:keep=0", **options):
        return cftokens.run(prompts, folders["a"] + variant, output="r.jsonl", max_new_tokens=2, **options)

    run(["Hi"], steer=steer)
    others = [
        ({}, "steering differs"),
        ({"steer": f"{steer}:2"}, "steering differs"),
        ({"steer": steer, "variant": ":4bit"}, r"keep differs \(0 and None"),
        ({"steer": steer, "variant": ":4bit:keep=0-1"}, r"keep differs \(0 and 0-1"),
    ]
    for options, cause in others:
        for prompts in (["Hi"], ["Hi", "Ho"]):
            with pytest.raises(cftokens.InputError, match=cause):
                run(prompts, **options)
    shutil.copy(steer, "copy.gguf")
    assert run(["Hi", "Ho"], steer="copy.gguf").generated == 1
    assert cftokens.replay("r.jsonl").agreement == 1
    save(steer, directions(1))
    with pytest.raises(cftokens.InputError, match=r"calm\.gguf holds other vectors"):
        run(["Hi", "Ho"], steer=steer)


def test_a_runs_counterfactual_goes_on_only_with_the_same_steering(folders, steer):
    cftokens.run(["Hi"], folders["a"], output="r.jsonl", max_new_tokens=2)
    assert cftokens.counterfactual("r.jsonl", output="s.jsonl", steer=steer).generated == 1
    assert cftokens.counterfactual("r.jsonl", output="s.jsonl", steer=steer).generated == 0
    for other in (None, f"{steer}:2"):
        with pytest.raises(cftokens.InputError, match="other changes"):
            cftokens.counterfactual("r.jsonl", output="s.jsonl", steer=other)


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_keep_leaves_just_those_layers_unquantized(bits):
    folder = toys.saved(toys.tiny(num_hidden_layers=12), "deep")
    model = cftokens.load(f"./{folder}:{bits}:keep=1+3-4")
    wide = [number for number, module in enumerate(up_projections(model)) if type(module) is torch.nn.Linear]
    assert wide == [1, 3, 4], "layer 1 does not stand for 10 and 11"
    assert type(model.network.core.lm_head) is torch.nn.Linear
    assert isinstance(model.batch(), StepBatch)
    trace = cftokens.generate("Hi", model, **SHORT)
    assert trace.model.keep == (1, 3, 4)
    assert cftokens.replay(trace).agreement == 1
    assert cftokens.counterfactual(trace, quantize=0).counterfactual.model.keep == ()


def test_keeping_every_layer_gives_the_unquantized_model(folders, model):
    plain = cftokens.generate("Hi", model, **SHORT)
    assert same_text(cftokens.generate("Hi", f"{folders['a']}:4bit:keep=0-1", **SHORT), plain)
    assert not same_text(cftokens.generate("Hi", f"{folders['a']}:4bit:keep=0", **SHORT), plain)


def test_any_set_of_layers_is_spelled_and_read_back():
    chance = random.Random(0)
    for _ in range(200):
        layers = tuple(sorted(chance.sample(range(20), chance.randint(1, 12))))
        assert parse_layers(spell_layers(layers)) == layers
    assert spell_layers([31, 0, 28, 29, 30]) == "0+28-31"


def test_a_cache_is_part_of_the_name():
    assert parse_name("smol:vllm:kv8").kv_cache == "kv8"
    name = parse_name("org/repo:Q4_K_M:kv4")
    assert (name.name, name.kv_cache) == ("org/repo:Q4_K_M", "kv4")


@pytest.mark.parametrize(
    ("variant", "cause"),
    [
        (":kv8", "transformers cannot do :kv8.* llama.cpp .* vLLM"),
        (":4bit:kv4", "transformers cannot do :kv4"),
        (":vllm:kv4", "vllm cannot do :kv4"),
        (":vllm:keep=0", "vllm cannot do keep="),
        (":keep=0", "Add :4bit or :8bit"),
        (":4bit:keep=2", "names layer 2, but .* only the layers 0 to 1"),
        (":4bit:keep=", "does not name layers"),
        (":4bit:keep=3-1", "does not name layers"),
        (":4bit:keep=-1", "does not name layers"),
        (":4bit:keep=0:keep=1", "repeated variant"),
    ],
)
def test_a_bad_variant_is_refused_before_weights_are_read(folders, no_loading, variant, cause):
    with pytest.raises(cftokens.InputError, match=cause):
        cftokens.generate("Hi", folders["a"] + variant)


def test_a_bad_steering_file_is_refused_before_weights_are_read(folders, no_loading, steer):
    folder = shutil.copytree(folders["a"], "./unloaded")
    safetensors.torch.save_file({"vector": torch.ones(64)}, "named.safetensors")
    Path("cut.gguf").write_bytes(Path(steer).read_bytes()[:-100])
    Path("text.gguf").write_text("1, 2, 3")
    cases = {
        save("wide.gguf", directions(1, width=65)): "direction.1 has the width 65, but .* the width 64",
        save("deep.gguf", directions(1, 2)): "names layer 2, but",
        save("nan.gguf", {1: torch.full([64], torch.nan)}): "not one vector of finite",
        save("matrix.safetensors", {1: torch.ones(2, 64)}): "not one vector",
        save("empty.safetensors", {}): "holds no tensor",
        "named.safetensors": "a tensor named 'vector'",
        "cut.gguf": "Cannot read .*cut.gguf",
        "text.gguf": "Cannot read .*text.gguf",
        "absent.gguf": "no steering file absent.gguf",
        f"{steer}:much": "not a number",
        3: "names a file",
    }
    for given, cause in cases.items():
        with pytest.raises(cftokens.InputError, match=cause):
            cftokens.generate("Hi", folder, steer=given)
    with pytest.raises(cftokens.InputError, match="vllm cannot do `steer`"):
        cftokens.generate("Hi", f"{folder}:vllm", steer=steer)
    with pytest.raises(cftokens.InputError, match="width 65"):
        cftokens.evaluate(["Hi"], [folder], to_steer="wide.gguf", scorer="length", output="e")


def test_models_that_cannot_be_steered_are_refused(steer):
    with pytest.raises(cftokens.InputError, match="an encoder and a decoder"):
        cftokens.generate("Hi", toys.tiny("t5"), steer=steer)
    with pytest.raises(cftokens.InputError, match="several streams"):
        cftokens.generate("Hi", families.build("qwen4"), steer=steer)
    network, tokenizer = toys.tiny()
    with pytest.raises(cftokens.InputError, match="cannot steer"):
        cftokens.NoiseProcessor(network, tokenizer, steer=steer)
    with pytest.raises(cftokens.InputError, match="is compiled"):
        cftokens.generate("Hi", torch.compile(network, backend="eager"), tokenizer, steer=steer)
