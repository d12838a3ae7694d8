"""Our kernels as torch operators. On CUDA each is one launch. On a CPU it is the reference for that kernel."""

import functools
from types import ModuleType

import torch
from torch.nn import functional

from cftokens.backends.transformers.quantization import int8_kernel

_library = torch.library.Library("cftokens", "DEF")
_library.define("fused_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.define("fused_int8_linear(Tensor x, Tensor weight, Tensor scales, Tensor? bias, float threshold) -> Tensor")
_linear = torch.ops.cftokens.fused_linear.default
_int8_linear = torch.ops.cftokens.fused_int8_linear.default


def fused(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """The default arithmetic's `Product`, in one kernel."""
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


@functools.cache
def _kernels(device: torch.device) -> ModuleType:
    """Triton is imported only here, since torch's builds for Windows and for CPUs come without it."""
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise RuntimeError("it needs a GPU of compute capability 8.0 or more")
    from cftokens.backends.transformers.cuda import kernels

    return kernels


_library.impl("fused_linear", _reference, "CPU")
_library.impl("fused_linear", lambda x, *rest: _kernels(x.device).linear(x, *rest), "CUDA")
_library.impl("fused_int8_linear", _int8_reference, "CPU")
_library.impl("fused_int8_linear", lambda x, *rest: _kernels(x.device).int8_linear(x, *rest), "CUDA")
