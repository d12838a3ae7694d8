import pytest
import torch
import toys

import cftokens
from cftokens.backends import cores
from cftokens.backends.transformers import attention, cpu_kernels


@pytest.fixture
def two_threads(monkeypatch):
    for name in cores._POLICIES:
        monkeypatch.delenv(name, raising=False)
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize(("free", "policy", "used"), [(1, None, 1), (8, None, 2), (1, "OMP_WAIT_POLICY", 2)])
def test_a_pass_uses_only_free_cores_unless_the_user_has_a_policy(two_threads, monkeypatch, free, policy, used):
    monkeypatch.setattr(cores._meter, "free_cores", lambda: free)
    if policy:
        monkeypatch.setenv(policy, "ACTIVE")
    pair, seen = toys.tiny(), set()
    pair[0].register_forward_pre_hook(lambda *_: seen.add(torch.get_num_threads()))
    cftokens.replay(cftokens.generate("Hi", pair, max_new_tokens=3), pair)
    assert seen == {used} and torch.get_num_threads() == 2


def test_a_layer_that_is_packed_in_blocks_has_the_same_bits_on_any_threads(two_threads, monkeypatch):
    layer, x = torch.nn.Linear(256, 3000).half().float().requires_grad_(False), torch.randn(2, 3, 256)
    (whole,) = cpu_kernels.Packer().kernels([[layer]])
    expected = whole(x)
    monkeypatch.setattr(cpu_kernels, "_BLOCK", 2**18)
    (in_blocks,) = cpu_kernels.Packer().kernels([[layer]])
    torch.set_num_threads(1)
    assert torch.equal(in_blocks(x), expected) and torch.allclose(expected, layer(x), atol=1e-5)


@torch.inference_mode()
def test_an_invariant_product_gives_a_row_the_same_bits_among_any_number_of_rows():
    (kernel,) = cpu_kernels.Packer().kernels([[torch.nn.Linear(96, 80).half().float()]])
    x = torch.randn(1, 400, 96)
    with attention.describing(invariant=True, lengths=[400]):
        whole = kernel(x)
        assert [rows for rows in range(1, 400) if not torch.equal(kernel(x[:, :rows]), whole[:, :rows])] == []
