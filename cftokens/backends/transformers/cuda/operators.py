"""Our kernels as torch operators. On a CPU, each is the reference for its kernel."""

import functools
import importlib
from types import ModuleType

import torch
from torch.nn import functional

from cftokens.backends.transformers.quantization import int8_kernel

_library = torch.library.Library("cftokens", "DEF")
_library.define("fused_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.define("fused_int8_linear(Tensor x, Tensor weight, Tensor scales, Tensor? bias, float threshold) -> Tensor")
_library.define("step_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float scale) -> Tensor")
#: query is [rows, heads, size], key and value are [rows, key heads, length, size], and mask [rows, length] is added.
step_attention = torch.ops.cftokens.step_attention.default
_linear = torch.ops.cftokens.fused_linear.default
_int8_linear = torch.ops.cftokens.fused_int8_linear.default


def fused(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """The default arithmetic's `Product`."""
    output = _linear(x.reshape(-1, x.shape[-1]), weight, bias)
    return output.view(*x.shape[:-1], weight.shape[0])


def fused_int8(
    x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, threshold: float
) -> torch.Tensor:
    """A whole 8-bit layer, in one kernel."""
    output = _int8_linear(x.reshape(-1, x.shape[-1]), weight, scales, bias, threshold)
    return output.view(*x.shape[:-1], weight.shape[0])


def _reference(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """It sums in float64, so that the order of summation is lost in the rounding back to float32."""
    return functional.linear(x.double(), weight.double(), None if bias is None else bias.double()).float()


def _int8_reference(
    x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, threshold: float
) -> torch.Tensor:
    return int8_kernel(functools.partial(_reference, weight=weight), scales, bias, threshold)(x)


def _attention_reference(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float
) -> torch.Tensor:
    scores = query.double().unflatten(1, (key.shape[1], -1)) @ key.double().mT * scale
    if mask is not None:
        scores = scores + mask[:, None, None]
    return (scores.softmax(-1) @ value.double()).flatten(1, 2).float()


@functools.cache
def _kernels(name: str) -> ModuleType:
    """Triton is imported only here, since torch's builds for Windows and for CPUs come without it."""
    return importlib.import_module(f"{__package__}.{name}")


_library.impl("fused_linear", _reference, "CPU")
_library.impl("fused_linear", lambda *given: _kernels("kernels").linear(*given), "CUDA")
_library.impl("fused_int8_linear", _int8_reference, "CPU")
_library.impl("fused_int8_linear", lambda *given: _kernels("kernels").int8_linear(*given), "CUDA")
_library.impl("step_attention", _attention_reference, "CPU")
_library.impl("step_attention", lambda *given: _kernels("attention_kernels").step_attention(*given), "CUDA")
