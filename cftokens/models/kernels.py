"""Matrix products on a CPU, with weights packed once and float32 arithmetic."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from cftokens.models import invariance

Kernel = Callable[[torch.Tensor], torch.Tensor]


def dense_weight(layer: Any) -> torch.Tensor:
    """A linear layer's weight as [outputs, inputs] in float32. A 4-bit one keeps its quantized values."""
    if isinstance(layer, Conv1D):
        return layer.weight.detach().T
    if state := getattr(layer.weight, "quant_state", None):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(layer.weight.data, state).float()
    return layer.weight.detach()


def packed_kernel(weight: torch.Tensor, bias: torch.Tensor | None) -> Kernel:
    """The fastest product that this build of torch has and that gives the stock result."""
    if _fits_half(weight):
        probe = torch.linspace(-1, 1, weight.shape[1])[None, None]
        expected = torch.nn.functional.linear(probe, weight, bias)
        with contextlib.suppress(AttributeError, RuntimeError):  # FBGEMM is not in every build
            kernel = _half_stored(weight, bias)
            if (kernel(probe) - expected).norm() <= 1e-5 * expected.norm():
                return kernel
    return _transposed(weight, bias)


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
    stored = weight.T.contiguous().T
    blocked = functools.cache(lambda: _blocked(stored, bias))
    return lambda x: blocked()(x) if invariance.ACTIVE.get() else torch.nn.functional.linear(x, stored, bias)


def _blocked(weight: torch.Tensor, bias: torch.Tensor | None) -> Kernel:
    """oneDNN is slower on one row, but gives a row the same bits in any batch of two or more."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)

    def product(x: torch.Tensor) -> torch.Tensor:
        if x.numel() == x.shape[-1]:
            return product(torch.cat([x, x]))[:1]
        return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")

    return product
