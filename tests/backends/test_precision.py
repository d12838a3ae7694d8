"""A caller's setting for float32 products holds outside our passes only."""

import pytest
import torch
import toys

import cftokens

WAYS = {
    "overall": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "one backend": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "all backends": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


def precisions():
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision


@pytest.fixture(autouse=True)
def usual_precision_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    for backend in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        backend.fp32_precision = "none"


@pytest.mark.parametrize("way", WAYS)
def test_tf32_is_off_during_a_pass_and_on_again_afterwards(way):
    network, tokenizer = toys.tiny()
    during = set()
    network.register_forward_pre_hook(lambda *_: during.add(precisions()))
    WAYS[way]()
    before = precisions()
    cftokens.generate("Hi", network, tokenizer, max_new_tokens=2)
    assert during == {("ieee", "ieee")}
    assert precisions() == before and before[0] == "tf32"
