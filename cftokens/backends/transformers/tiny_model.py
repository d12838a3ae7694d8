"""A tiny Llama with fixed weights, for checking a device without a download."""

import string
from typing import Any

import tokenizers
import torch
import transformers

from cftokens.backends.transformers import arithmetic, hub
from cftokens.backends.transformers.checks import KernelCheck, compare
from cftokens.backends.transformers.network import Network
from cftokens.sampling import noise

_TOLERANCE = 1e-4


def tokenizer() -> Any:
    """It has a token for each printable ASCII character, and none that ends a text."""
    characters = {character: number for number, character in enumerate(string.printable)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(characters, []))
    backend.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@torch.no_grad()
def build() -> Any:
    """In float32, with values that bf16 holds exactly. They come from our noise, which is the same on any machine."""
    config = transformers.LlamaConfig(
        vocab_size=len(string.printable),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        bos_token_id=None,
        eos_token_id=None,
    )
    with torch.random.fork_rng(devices=[]):
        model = transformers.LlamaForCausalLM(config).float().eval()
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            draws = noise.uniforms([noise.row_key(0, name, 0)], torch.arange(weight.numel()))
            weight.copy_(((draws - 0.5) / 2).view(weight.shape).bfloat16())
    return model


def save(folder: str) -> None:
    """As a bf16 checkpoint, so that it is loaded as most real models are."""
    model = build()
    _narrow(model)
    with hub.quietly():
        model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def _narrow(model: Any) -> None:
    """`model.bfloat16()` would round its buffers too."""
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()


def _logits(model: Any, device: torch.device) -> torch.Tensor:
    """Of a prompt and of the step after it, for two rows of which one is padded."""
    ids = torch.arange(24).view(2, 12).to(device)
    mask = torch.tensor([[1] * 12, [0] * 4 + [1] * 8]).to(device)
    network = Network(model)
    prompt, cache = network.forward(None, input_ids=ids[:, :-1], attention_mask=mask[:, :-1])
    step, _ = network.forward(cache, input_ids=ids[:, -1:], attention_mask=mask)
    return torch.cat([prompt[:, -1:], step], 1)


def _check_logits(device: torch.device) -> None:
    model = build()
    expected = _logits(model, torch.device("cpu"))
    _narrow(model)
    arithmetic.widen(model.to(device), arithmetic.widened)
    compare(_logits(model, device), expected, _TOLERANCE)


#: For a device whose kernels are all torch's own, such as MPS.
FORWARD_PASS = KernelCheck("forward pass of a tiny model", _check_logits)
