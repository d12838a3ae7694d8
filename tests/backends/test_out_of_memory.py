"""Memory that runs out is an error of ours, or no error at all."""

import gc
import weakref

import pytest
import torch
import toys
import transformers

import cftokens
from cftokens.backends.transformers import devices, weights
from cftokens.engine.decoders import plain
from cftokens.options.names import LoadOptions, parse_name


def limit_the_sampler(monkeypatch, rows):
    sample = plain.sample

    def cramped(logits, *arguments, **keywords):
        if len(logits) > rows:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return sample(logits, *arguments, **keywords)

    monkeypatch.setattr(plain, "sample", cramped)


def test_the_batch_halves_when_sampling_runs_out_of_memory(model, monkeypatch):
    def texts():
        return [trace.token_ids for trace in toys.batch(model, ["Hi"] * 8, range(8), max_new_tokens=4)]

    expected = texts()
    limit_the_sampler(monkeypatch, rows=4)
    with pytest.warns(UserWarning, match="going on with batches of 4"):
        assert texts() == expected


def test_a_single_row_that_does_not_fit_gets_a_remedy(model, monkeypatch):
    limit_the_sampler(monkeypatch, rows=0)
    with pytest.raises(cftokens.Error, match=r"Out of memory.*Try a shorter text"):
        cftokens.generate("Hi", model)


@pytest.mark.parametrize(("free", "loads"), [(1000, 1), (10**9, 2)])
def test_a_model_that_is_offloaded_is_loaded_again_only_if_its_size_did_not_tell(monkeypatch, free, loads):
    network, tokenizer = toys.tiny()
    folder = toys.saved((network.bfloat16(), tokenizer), "m")
    load = transformers.AutoModelForCausalLM.from_pretrained
    loaded = []

    def offloading(*arguments, device_map, **keywords):
        assert all(earlier() is None for earlier in loaded)
        model, report = load(*arguments, **keywords)
        model.hf_device_map = {"model": 0, "lm_head": "cpu"}
        model.hooks = [model]  # accelerate's hooks make such circles
        loaded.append(weakref.ref(model))
        return model, report

    monkeypatch.setattr(devices, "placement", lambda _: {"device_map": "auto"})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, free))
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", offloading)
    gc.disable()
    try:
        with pytest.warns(UserWarning, match="offloaded.*m:4bit"):
            model, _ = weights.load_weights(parse_name(folder), LoadOptions(), {"cache_dir": None})
    finally:
        gc.enable()
    assert len(loaded) == loads and model.dtype == torch.float32
