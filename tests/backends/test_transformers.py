"""The model interface against plain uncached passes, on many architectures."""

import copy
import functools
import logging
import random
import weakref

import pytest
import torch
import toys
from backends.conformance import PROMPTS, Conformance

import cftokens
from cftokens.backends.protocol import Text
from cftokens.backends.transformers.cpu.linear import Linear
from cftokens.backends.transformers.cpu.step import TextCache
from cftokens.backends.transformers.lane import Lane
from cftokens.engine.session import session
from cftokens.engine.teacher_forcing import scan
from cftokens.options.names import LoadOptions


def uncached(network, prompt, tokens):
    if network.config.is_encoder_decoder:
        return network(input_ids=torch.tensor([prompt]), decoder_input_ids=torch.tensor([[0, *tokens]])).logits[0]
    return network(input_ids=torch.tensor([prompt + tokens]), use_cache=False).logits[0, len(prompt) - 1 :]


class TestTransformers(Conformance):
    @pytest.fixture(scope="class", params=[*toys.ARCHITECTURES, "llama by name", "mistral by name"])
    @classmethod
    def pair(cls, request):
        return (*toys.tiny(request.param.split()[0]), request.param.endswith("name"))

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, pair, tmp_path_factory):
        return cftokens.load(toys.saved(pair[:2], tmp_path_factory.mktemp("m")) if pair[2] else pair[:2], device="cpu")

    @pytest.fixture
    def reference(self, pair):
        return functools.partial(uncached, pair[0])


@pytest.mark.parametrize("by_modules", [False, True])
@torch.inference_mode()
def test_rows_of_very_different_lengths_get_their_own_logits(model, by_modules):
    """Lanes split and merge, and attention skips padding."""
    network, batch, chance = toys.tiny()[0], (model.by_modules() if by_modules else model).batch(), random.Random(0)
    texts = {}
    for turn, length in enumerate([1400, 5, 300, 20, 800, 1, 150, 1300]):
        texts[turn] = Text(chance.choices(range(3, 300), k=length), [])
        texts.pop(turn - 5, None)
        for text, logits in zip(texts.values(), batch.logits(texts), strict=True):
            assert torch.allclose(logits, uncached(network, text.prompt, text.tokens)[-1], atol=2e-3)
            text.tokens.append(7)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "t5"])
@pytest.mark.parametrize("coupling", ["step", "clock"])
def test_a_row_in_a_batch_equals_the_row_alone(kind, coupling):
    model, options = cftokens.load(toys.tiny(kind)), {"max_new_tokens": 40, "coupling": coupling, "stop": "e"}
    together = toys.batch(model, PROMPTS, range(4), **options)
    alone = [cftokens.generate(prompt, model, seed=seed, **options) for seed, prompt in enumerate(PROMPTS)]
    assert [trace.token_ids for trace in together] == [trace.token_ids for trace in alone]


def test_the_cache_is_used_and_samples_share_their_prefill():
    pair = toys.tiny()
    passes = toys.passes(pair[0])
    traces = toys.batch(pair, [PROMPTS[0] * 5] * 6, range(6), max_new_tokens=4)
    assert passes == [(1, len(traces[0].prompt_token_ids) - 1), *[(6, 1)] * 4]


def test_a_counterfactual_that_never_diverges_takes_a_few_passes():
    pair = toys.tiny()
    factual = cftokens.generate("Hi", pair, max_new_tokens=100)
    passes = toys.passes(pair[0])
    assert cftokens.counterfactual(factual).counterfactual.token_ids == factual.token_ids
    assert len(factual.token_ids) == 100 and len(passes) == 2


def test_logits_wider_than_the_vocabulary_are_masked():
    pair = toys.tiny(vocab_size=2000)
    trace = cftokens.generate("Hi", pair, max_new_tokens=30, temperature=1)
    size = len(pair[1])
    assert max(trace.token_ids) < size
    expected = uncached(pair[0], trace.prompt_token_ids, [])[0, :size].log_softmax(0)[trace.token_ids[0]]
    assert trace.steps[0].logprob == pytest.approx(expected.item(), abs=1e-4)


def test_the_checkpoints_own_sampling_settings_are_ignored():
    pair = toys.tiny()
    before = cftokens.generate("Hi", pair, max_new_tokens=20).token_ids
    pair[0].generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0)
    assert cftokens.generate("Hi", pair, max_new_tokens=20).token_ids == before


def test_a_model_passed_in_is_never_altered():
    network, tokenizer = toys.tiny("gpt2")
    steady = cftokens.generate("Hi", network, tokenizer, max_new_tokens=20)
    network.train()
    weights, attributes = copy.deepcopy(network.state_dict()), [set(vars(m)) for m in network.modules()]
    assert cftokens.generate("Hi", network, tokenizer, max_new_tokens=20).token_ids == steady.token_ids
    assert all(module.training for module in network.modules())
    assert [set(vars(module)) for module in network.modules()] == attributes
    assert all(torch.equal(weight, weights[name]) for name, weight in network.state_dict().items())


def test_the_context_limit():
    model = cftokens.load(toys.tiny("gpt2", n_positions=32))
    trace = cftokens.generate("", model, raw=True, top_k=2)
    assert (trace.prompt_token_ids, len(trace.token_ids), trace.finish_reason) == ([0], 31, "context")
    assert cftokens.replay(trace, model).agreement == 1
    with pytest.raises(cftokens.InputError, match=r"41 tokens.*32"):
        cftokens.generate("#" * 40, model, raw=True)


def all_logits(model, stepwise=False):
    with torch.inference_mode():
        return torch.stack(list(scan(model, list(range(3, 20)), list(range(30, 60)), stepwise)))


@pytest.mark.parametrize(
    ("kind", "variant", "stored"),
    [(kind, "", torch.bfloat16) for kind in ("llama", "qwen2", "gemma2", "gpt2", "opt", "t5")]
    + [(kind, variant, torch.float32) for kind in ("llama", "gpt2", "t5") for variant in ("fp32", "4bit")],
)
def test_tuned_kernels_give_the_stock_logits(kind, variant, stored, tmp_path, monkeypatch):
    network, tokenizer = toys.tiny(kind)
    name = f"{toys.saved((network.to(stored), tokenizer), tmp_path / 'm')}:{variant}".rstrip(":")
    tuned = cftokens.load(name, device="cpu")
    session.pool._alive.clear()
    monkeypatch.setenv("CFTOKENS_STOCK", "1")
    stock = cftokens.load(name, device="cpu")
    assert [isinstance(one.network.core.lm_head.forward, Linear) for one in (tuned, stock)] == [True, False]
    assert torch.allclose(all_logits(tuned), all_logits(stock), atol=1e-3)


def test_turning_gpt2s_weights_leaves_the_checkpoint_and_the_other_weights_whole(tmp_path):
    """These layers span many pages of the mapped file, and their pages are given up."""
    pair = toys.tiny("gpt2", n_embd=128)
    folder = toys.saved(pair, tmp_path / "m")
    before = (tmp_path / "m/model.safetensors").read_bytes()
    assert torch.allclose(all_logits(cftokens.load(folder, device="cpu")), all_logits(cftokens.load(pair)), atol=1e-2)
    assert (tmp_path / "m/model.safetensors").read_bytes() == before


def test_8_bit_logits_do_not_depend_on_the_passes_and_nothing_is_logged(folders, caplog):
    with caplog.at_level(logging.WARNING):
        model = cftokens.load(folders["a"] + ":8bit", device="cpu")
        assert torch.equal(all_logits(model), all_logits(model, stepwise=True))
    assert not caplog.records
    assert (model.info.quantization, model.info.int8_threshold) == ("8bit", 6)
    assert cftokens.load(folders["a"] + ":8bit", int8_threshold=0).info.int8_threshold == 0


@pytest.mark.parametrize(("kind", "variant"), [("llama", "fp32"), ("llama", "4bit"), ("gpt2", "fp32")])
def test_long_running_clocks_give_the_same_tokens_however_the_work_is_cut(kind, variant, tmp_path):
    """These models are so unsure that a last-bit difference would part two texts within 50 tokens."""
    model = cftokens.load(f"{toys.saved(toys.tiny(kind), tmp_path / 'm')}:{variant}", device="cpu")
    assert torch.equal(all_logits(model.invariant()), all_logits(model.invariant(), stepwise=True))
    options = {"coupling": "clock", "temperature": 1, "max_new_tokens": 120}
    alone = [cftokens.generate(prompt, model, seed=seed, **options) for seed, prompt in enumerate(PROMPTS[:2])]
    for draft in (None, "lookup"):
        together = toys.batch(model, PROMPTS, range(4), draft=draft, **options)
        assert [trace.token_ids for trace in together[:2]] == [trace.token_ids for trace in alone]


def test_long_running_clocks_replay_on_any_kernels():
    pair = toys.tiny()
    for trace in toys.batch(pair, PROMPTS, range(4), coupling="clock", temperature=1, max_new_tokens=200):
        assert cftokens.replay(trace, pair).first_mismatch is None


def test_an_already_quantized_checkpoint_loads_as_it_is(folders, monkeypatch):
    monkeypatch.setenv("CFTOKENS_STOCK", "1")
    session.pool._alive.clear()
    model = cftokens.load(folders["b"] + ":4bit", device="cpu")
    folder = toys.saved((model.network.module, model.table.tokenizer), "quantized")
    trace = cftokens.generate("Hi", folder, max_new_tokens=8, device="cpu")
    assert trace.model.quantization == "4bit"
    assert cftokens.replay(trace, model).agreement == 1
    with pytest.raises(cftokens.InputError, match="already quantized"):
        cftokens.load(folder + ":8bit")


def test_one_model_at_a_time_is_kept(folders):
    first = weakref.ref(session.pool.get(folders["b"] + ":fp16", LoadOptions()).network.module)
    assert first() is not None
    session.pool.get(folders["c"] + ":fp16", LoadOptions())
    assert first() is None


def test_a_model_too_large_for_memory_is_refused_before_loading(tmp_path):
    network, tokenizer = toys.tiny()
    network.config.update({"hidden_size": 2**17, "intermediate_size": 2**22})
    with pytest.raises(cftokens.Error, match=r"GB of memory.*:4bit"):
        cftokens.load(toys.saved((network.config, tokenizer), tmp_path / "huge"), device="cpu")


def test_a_finished_batch_frees_its_cache_without_the_garbage_collector(model):
    assert toys.left_behind(Lane, model.by_modules()) == toys.left_behind(TextCache, model) == 0
