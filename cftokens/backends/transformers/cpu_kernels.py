"""Matrix products on a CPU, with weights packed once and float32 arithmetic."""

import contextlib
import functools
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from cftokens.backends.transformers import attention
from cftokens.backends.transformers.arithmetic import stored
from cftokens.backends.transformers.quantization import Kernel, int8_kernel


def kernel_for(layers: list[Any], threshold: float = 0) -> Kernel:
    """One product that gives the outputs of layers of one kind, side by side, from its own copy of their weights."""
    weights = [_dense_weight(layer) for layer in layers]
    weight = torch.cat(weights) if weights[1:] else weights[0]
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    if layers[0].weight.dtype != torch.int8:
        return _packed(weight, bias)
    return int8_kernel(_packed(weight, None), torch.cat([layer.weight.SCB for layer in layers]), bias, threshold)


def _dense_weight(layer: Any) -> torch.Tensor:
    """[outputs, inputs] in float32. A 4-bit weight keeps its quantized values, and an 8-bit one its integers."""
    if isinstance(layer, Conv1D):
        return stored(layer.weight).float().T
    if state := getattr(layer.weight, "quant_state", None):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(layer.weight.data, state).float()
    return stored(layer.weight).float()


def _probe(weight: torch.Tensor) -> torch.Tensor:
    return torch.linspace(-1, 1, weight.shape[1])[None, None]


def _packed(weight: torch.Tensor, bias: torch.Tensor | None) -> Kernel:
    """The fastest product that this build of torch has and that gives the stock result."""
    if _fits_half(weight):
        probe = _probe(weight)
        expected = torch.nn.functional.linear(probe, weight, bias)
        with contextlib.suppress(AttributeError, RuntimeError):  # FBGEMM is not in every build
            kernel = _half_stored(weight, bias)
            if (kernel(probe) - expected).norm() <= 1e-5 * expected.norm():
                return kernel
    return _blocked(weight, bias) if _is_amd() and has_onednn() else _transposed(weight, bias)


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _is_amd() -> bool:
    """There, MKL's product of a few rows is half as fast as oneDNN's."""
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)
    return "AMD" in capabilities().get("cpu_name", "")


def _fits_half(weight: torch.Tensor) -> bool:
    """Whether float16 holds the weights to within float32's own rounding, as it does a 16-bit checkpoint's."""
    return all((part.half() - part).norm() <= 2**-24 * part.norm() for part in weight.split(1024))


def _half_stored(weight: torch.Tensor, bias: torch.Tensor | None) -> Kernel:
    """FBGEMM reads half the bytes, and a row's result has the same bits in any batch."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), bias)
    operator = torch.ops.quantized.linear_dynamic_fp16.default
    product = getattr(operator, "_op", operator)  # its Python wrapper costs as much as a small product
    return lambda x: product(x, packed)


def _transposed(weight: torch.Tensor, bias: torch.Tensor | None) -> Kernel:
    """BLAS multiplies a few rows by weights stored [inputs, outputs] up to twice as fast."""
    transposed = weight.T.clone(memory_format=torch.contiguous_format).T
    blocked = functools.cache(lambda: _blocked(transposed, bias))
    return lambda x: blocked()(x) if attention.INVARIANT.get() else torch.nn.functional.linear(x, transposed, bias)


def _blocked(weight: torch.Tensor, bias: torch.Tensor | None) -> Kernel:
    """oneDNN gives a row the same bits in any batch of two or more."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)

    def product(x: torch.Tensor) -> torch.Tensor:
        if x.numel() == x.shape[-1] and attention.INVARIANT.get():
            return product(torch.cat([x, x]))[:1]
        return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")

    return product
