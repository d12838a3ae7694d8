"""Our own arithmetic on a CPU: its values, its bits, and how it is compiled and checked."""

import random
import shutil
from unittest import mock

import pytest
import torch
import toys
from backends.test_transformers import all_logits

import cftokens
from cftokens.backends.protocol import Text
from cftokens.backends.transformers.cpu import machine_code, step
from cftokens.backends.transformers.cpu.batch import StepBatch
from cftokens.backends.transformers.cpu.linear import Linear
from cftokens.engine.arm import Arm
from cftokens.engine.batcher import Batcher, Job
from cftokens.engine.kept_cache import keeping_last_batch
from cftokens.options.settings import Settings
from cftokens.text.prompt import Prompt

_SHAPE = toys.ARCHITECTURES["llama"]
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "mistral": {"sliding_window": 21},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1, "num_key_value_heads": 1},
    "qwen3": {"head_dim": 40, "tie_word_embeddings": True},
}


@pytest.fixture(autouse=True)
def one_thread_afterwards():
    yield
    torch.set_num_threads(1)


def saved(family):
    """Biases and the norms' weights are random too, so that leaving one out shows."""
    with mock.patch.dict(toys.ARCHITECTURES, qwen3=_SHAPE):
        network, tokenizer = toys.tiny(family, **FAMILIES[family])
    for weight in network.parameters():
        if weight.dim() == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    return toys.saved((network.bfloat16(), tokenizer), "m")


@pytest.mark.parametrize("seed", range(12))
@torch.inference_mode()
def test_a_product_is_exact_and_a_row_keeps_its_bits_among_any_rows_and_threads(seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    layer = torch.nn.Linear(16 * pick.choice([1, 5, 65, 200]), pick.choice([1, 2, 7, 33, 130]), bias=seed % 2)
    layer.to((torch.bfloat16, torch.float16, torch.float32)[seed % 3])
    x, linear = torch.randn(140, layer.in_features), Linear(layer)
    whole = linear(x)
    for threads, rows in ((1, 1), (1, 2), (1, 5), (2, 7), (3, 67)):
        torch.set_num_threads(threads)
        assert torch.equal(linear(x[-rows:]), whole[-rows:])
    assert torch.allclose(whole.double(), layer.double()(x.double()), atol=1e-5)


@pytest.mark.parametrize("variant", ["", ":4bit"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_step_gives_the_logits_of_transformers(monkeypatch, family, variant):
    name = saved(family) + variant
    model = cftokens.load(name, device="cpu")
    monkeypatch.setenv("CFTOKENS_STOCK", "1")
    stock = cftokens.load(saved_again(name), device="cpu")
    assert isinstance(model.batch(), StepBatch) and not isinstance(stock.batch(), StepBatch)
    assert torch.allclose(all_logits(model), all_logits(stock), atol=1e-3)


def saved_again(name):
    shutil.copytree("m", "copy")
    return name.replace("m", "copy", 1)


@pytest.mark.parametrize("variant", ["", ":8bit", ":4bit"])
@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_a_token_has_the_same_bits_however_it_is_reached(family, variant):
    model, pick = cftokens.load(saved(family) + variant, device="cpu"), random.Random(0)
    texts = [pick.choices(range(3, 300), k=300) for _ in range(2)]
    texts.append(texts[0][:70] + texts[1][70:])
    expected = [model.batch().logits({0: Text(text[:1], text[1:], len(text))}) for text in texts]
    batch, lengths = model.batch(), {}
    for turn in range(40):
        torch.set_num_threads(2 if turn % 8 == 0 else 1)
        rows = pick.sample(range(6), pick.randint(1, 6))
        lengths = {row: min(max(lengths.get(row, 100) + pick.choice([1, 1, 4, 40, -9]), 9), 300) for row in rows}
        asked = {row: Text(texts[row % 3][:length], [], pick.randint(1, 5)) for row, length in lengths.items()}
        wanted = [expected[row % 3][len(text.prompt) - text.last : len(text.prompt)] for row, text in asked.items()]
        assert torch.equal(batch.logits(asked), torch.cat(wanted)), turn


def test_a_step_that_fails_its_check_gives_way_to_transformers(monkeypatch):
    monkeypatch.setattr(step.Step, "_normed", lambda self, x: x)
    pair = toys.tiny()
    with pytest.warns(UserWarning, match="compiled step of m is off by.*transformers' own code"):
        model = cftokens.load(toys.saved(pair, "m"), device="cpu")
    assert torch.allclose(all_logits(model), all_logits(cftokens.load(pair)), atol=1e-3)


@pytest.mark.parametrize("kind", ["step", "modules", "kept cache", "window"])
def test_a_long_prompt_is_read_between_the_steps_of_the_others(model, kind):
    models = {"step": model, "modules": model.by_modules(), "kept cache": keeping_last_batch(model)}
    model = models.get(kind) or cftokens.load(toys.tiny("mistral"))
    long = "".join(random.Random(0).choices("#$%&", k=700))
    prompts = ["Hi", long, long, long[:400] + "!" * 300, long[:100]]
    arm, batcher = Arm(model, Settings(max_new_tokens=30, temperature=0)), Batcher(8)
    jobs = [Job(arm.request(Prompt.of(prompt, raw=True), 0)) for prompt in prompts]
    for joining in (jobs[:1], jobs[1:4], jobs[4:], []):
        for job in joining:
            batcher.add(job)
        batcher.start_waiting()
        batcher.step()
    assert [len(job.row.steps) for job in jobs] == [4, 0, 0, 0, 2]
    while batcher.started:
        for job in batcher.step():
            batcher.retire(job)
    alone = [cftokens.generate(prompt, model, raw=True, max_new_tokens=30, temperature=0) for prompt in prompts]
    assert [job.trace.token_ids for job in jobs] == [trace.token_ids for trace in alone]


def test_machine_code_is_kept_in_the_users_cache_if_need_be_and_a_damaged_file_is_replaced(tmp_path, monkeypatch):
    package, made = tmp_path / "package", []
    package.mkdir()
    for name in ("jobs.py", "__pycache__"):  # no folder can be made there
        (package / name).touch()
    monkeypatch.setattr(machine_code, "_HERE", package)
    monkeypatch.setattr(machine_code.platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setattr(machine_code, "object_code", lambda _: made.append(1) or b"code")
    assert [machine_code._kept_code(None, "cpu") for _ in range(2)] == [b"code"] * 2 and len(made) == 1
    (kept,) = (tmp_path / "cache").iterdir()
    kept.write_bytes(kept.read_bytes()[:-1])
    assert machine_code._kept_code(None, "cpu") == b"code" and len(made) == 2
