"""These need a GPU, and no download."""

import pytest
import torch
import toys

import cftokens
from cftokens.sampling import noise

pytestmark = pytest.mark.cuda
PROMPTS = ["Hi", "Tell me a story about the sea.", "Once upon a time"]
SHORT = {"max_new_tokens": 40}


def ids(model, **options):
    return [trace.token_ids for trace in toys.batch(model, PROMPTS, range(3), **SHORT | options)]


def test_the_noise_has_the_cpus_bits():
    keys = torch.randint(-(2**63), 2**63 - 1, (262_144,), generator=torch.Generator().manual_seed(0))
    rows = [noise.row_key(seed, "token", 0) for seed in range(4)]
    assert torch.equal(noise.uniforms(rows, keys.cuda()).cpu(), noise.uniforms(rows, keys))


@pytest.mark.parametrize("name", ["a", "c"])
@pytest.mark.parametrize("coupling", ["step", "clock"])
def test_the_tokens_are_the_cpus(folders, name, coupling):
    gpu, cpu = (cftokens.load(folders[name] + ":fp32", device=device) for device in ("cuda", "cpu"))
    assert ids(gpu, coupling=coupling, top_p=0.9) == ids(cpu, coupling=coupling, top_p=0.9)


@pytest.mark.parametrize("variant", [":fp32", ":bf16", ":4bit", ":8bit"])
def test_cached_tokens_are_those_of_one_full_pass(folders, variant):
    trace = cftokens.generate("Hi", folders["a"] + variant, device="cuda", **SHORT)
    assert trace.model.device == "cuda"
    assert cftokens.replay(trace, device="cuda").first_mismatch is None
    assert cftokens.counterfactual(trace, device="cuda").first_divergence is None


@pytest.mark.parametrize("variant", [":fp32", ":4bit:fp32"])
def test_speculation_is_plain_decoding(folders, variant):
    target, draft = (cftokens.load(folders[name] + variant, device="cuda") for name in "ab")
    assert ids(target, draft=draft, lookahead=3) == ids(target, draft="lookup") == ids(target)


def test_a_race_waits_for_the_device_once(folders):
    arm = toys.arm(cftokens.load(folders["c"], device="cuda"), top_p=0.9, top_k=50)
    logits = torch.randn(8, arm.model.columns.width, device="cuda")
    couplings = [arm.fresh_noise(seed) for seed in range(8)]
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning) as caught:
            arm.sampler.sample(logits, couplings, [0] * 8)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1
