"""The check of each CUDA kernel, and the choice of a product that follows from them."""

import functools
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional

from cftokens.backends.transformers.arithmetic import Product, split, widened
from cftokens.backends.transformers.attention import without_cudnn
from cftokens.backends.transformers.checks import KernelCheck, Mismatch, compare, sample
from cftokens.backends.transformers.cuda.attention import attend
from cftokens.backends.transformers.cuda.operators import fused, fused_int8, step_attention
from cftokens.base.errors import warn
from cftokens.options.names import ModelName

# Like a real layer's sizes, these are multiples of 16. Unlike most, they leave the last tile partly empty.
_INPUTS = 1040
_OUTPUTS = 272
#: A step of one row, a step of a batch, and a prompt.
_ROWS = (1, 33, 130)
_THRESHOLD = 3.0

_FUSED_TOLERANCE = 1e-5
_TOLERANCE = 1e-4


def best_product(model: Any, name: ModelName) -> Product:
    """The fastest product that passes its check on all of the model's devices, for the weights that the model has."""
    devices = {weight.device for weight in model.parameters()}
    if any(device.type != "cuda" for device in devices):
        return widened
    if any(torch.cuda.get_device_capability(device) < (8, 0) for device in devices):
        warn(
            f"This GPU has no bf16, so {name.label} is slow in the default arithmetic."
            f" {name.label}:fp16 is faster, but its tokens can change with the batch."
        )
        return widened
    if name.arithmetic != "split" and not os.environ.get("CFTOKENS_STOCK"):
        dtypes = {weight.dtype for weight in model.parameters()}
        if all(check.passes(devices) for dtype, check in FUSED.items() if dtype in dtypes):
            return fused
    return split if SPLIT.passes(devices) else widened


def _check_fused(dtype: torch.dtype, device: torch.device) -> None:
    _check_layer(device, fused, sample(_OUTPUTS, _INPUTS).to(dtype))


def _check_fused_int8(device: torch.device) -> None:
    weight = (40 * sample(_OUTPUTS, _INPUTS)).clamp(-127, 127).to(torch.int8)
    scales = sample(_OUTPUTS).abs() + 0.1
    _check_layer(device, functools.partial(fused_int8, threshold=_THRESHOLD), weight, scales)


def _check_layer(device: torch.device, layer: Callable[..., torch.Tensor], *weights: torch.Tensor) -> None:
    """The layer must give the CPU's result, and give a row the same bits in any batch."""
    x = sample(max(_ROWS), _INPUTS)
    for bias in (None, sample(_OUTPUTS)):
        expected = layer(x, *weights, bias)
        moved = [None if tensor is None else tensor.to(device) for tensor in (*weights, bias)]
        found = [layer(x[-rows:].to(device), *moved).cpu() for rows in _ROWS]
        for output in found:
            compare(output, expected[-len(output) :], _FUSED_TOLERANCE)
        if not all(torch.equal(output, found[-1][-len(output) :]) for output in found):
            raise Mismatch("gives a row other results in another batch")


def _check_split(device: torch.device) -> None:
    weight = sample(256, 4096).bfloat16()
    for rows in (1, 33):  # one row and many take different kernels
        x = sample(rows, 4096)
        compare(split(x.to(device), weight.to(device)), fused(x, weight), _TOLERANCE)


def _check_norm(device: torch.device) -> None:
    x = sample(33, _INPUTS)
    scale = sample(_INPUTS)
    expected = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) * scale
    compare(functional.rms_norm(x.to(device), scale.shape, scale.to(device), 1e-5), expected, _TOLERANCE)


def _check_attention(device: torch.device) -> None:
    """A prompt and a step, each with and without a row that is padded."""
    module = SimpleNamespace(num_key_value_groups=4, is_causal=True)
    length = 37
    query = sample(2, 8, length, 64)
    key, value = sample(2, 2, 2, length, 64)
    for padding in (0, 5):
        mask = torch.ones(2, 1, length, length, dtype=torch.bool).tril()
        mask[1, :, padding:, :padding] = False
        expected = functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True).transpose(1, 2)
        for tokens in (length, 1):
            inputs: list[Any] = [tensor.to(device) for tensor in (query[:, :, -tokens:], key, value)]
            inputs.append(mask[:, :, -tokens:].to(device) if padding else None)
            with without_cudnn(device):
                found, _ = attend(module, *inputs)
            compare(found, expected[:, -tokens:], _TOLERANCE)


def _check_step_attention(device: torch.device) -> None:
    """A row must have the same bits alone as under padding that spans several parts."""
    query, (key, value), mask = sample(2, 8, 64), sample(2, 2, 2, 300, 64), torch.zeros(2, 300)
    mask[1, :160] = -torch.inf
    inputs = [tensor.to(device) for tensor in (query, key, value, mask)]
    found = step_attention(*inputs, 0.125)
    compare(found, step_attention(query, key, value, mask, 0.125), _FUSED_TOLERANCE)
    alone = step_attention(inputs[0][1:], inputs[1][1:, :, 160:], inputs[2][1:, :, 160:], None, 0.125)
    if not torch.equal(alone.cpu(), found[1:].cpu()):
        raise Mismatch("gives a row other results in another batch")


_IN_SEVERAL = "Each layer takes more kernels instead, which is slower."
_STOCK = "That of transformers is used instead, which is slower."

#: By the dtype of the weights.
FUSED = {
    torch.bfloat16: KernelCheck("fused bf16 layer", functools.partial(_check_fused, torch.bfloat16), _IN_SEVERAL),
    torch.float16: KernelCheck("fused fp16 layer", functools.partial(_check_fused, torch.float16), _IN_SEVERAL),
    torch.int8: KernelCheck("fused 8-bit layer", _check_fused_int8, _IN_SEVERAL),
}
SPLIT = KernelCheck("split 16-bit product", _check_split, "Each layer is widened instead, which is slower.")
NORM = KernelCheck("one-operator norm", _check_norm, _STOCK)
ATTENTION = KernelCheck("memory-efficient attention", _check_attention, _STOCK)
STEP_ATTENTION = KernelCheck("attention of a step", _check_step_attention, "That of torch is used instead.")
ALL = (*FUSED.values(), SPLIT, NORM, ATTENTION, STEP_ATTENTION)
