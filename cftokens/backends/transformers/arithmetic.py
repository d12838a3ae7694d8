"""float32 arithmetic over weights that stay in their stored width.

It is the rounding of activations that makes 16-bit logits depend on the batch, and not that of the weights. So a
weight is widened where it is used, and dropped again (LayerCast, arXiv 2506.09501). The model's code sees float32.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map

#: From x [..., inputs] in float32, a narrow weight [outputs, inputs] and perhaps a bias, to [..., outputs] in float32.
Product = Callable[..., torch.Tensor]

_CPU_BLOCK, _GPU_BLOCK = 2**19, 2**27  # weights widened at once: what a CPU's cache holds, or a layer


def widened(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """The reference: right on any device."""
    rows = max((_CPU_BLOCK if weight.is_cpu else _GPU_BLOCK) // weight.shape[1], 1)
    # One buffer serves all blocks. Freed ones would lie between the results, and malloc could not reuse them.
    wide = torch.empty(min(rows, len(weight)), weight.shape[1], dtype=torch.float32, device=weight.device)
    parts = [functional.linear(x, wide[: len(block)].copy_(block)) for block in weight.split(rows)]
    return _biased(torch.cat(parts, -1) if len(parts) > 1 else parts[0], bias)


def split(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """One bf16 product, which reads the weights once. Two terms keep 16 of the input's 24 bits."""
    if weight.dtype == torch.float16:  # its terms would overflow
        return widened(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    high = rows.bfloat16()
    terms = torch.cat([high, (rows - high).bfloat16()])
    products = torch.mm(terms, weight.bfloat16().T, out_dtype=torch.float32)  # bf16 holds 8-bit integers too
    return _biased(products.view(2, *x.shape[:-1], -1).sum(0), bias)


def _biased(output: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return output if bias is None else output.add_(bias)


class Narrow(torch.Tensor):
    """A float32 weight whose values are held in 16 bits. A part of it, such as one expert, is narrow too."""

    stored: torch.Tensor
    product: Product

    @staticmethod
    def __new__(cls: Any, stored: torch.Tensor, product: Product) -> "Narrow":
        with torch.inference_mode(False):
            self = torch.Tensor._make_wrapper_subclass(cls, stored.shape, dtype=torch.float32, device=stored.device)
        self.stored, self.product = stored, product
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        padded: Any = (*arguments, None, None, None)
        first, second, third = padded[:3]
        if not keywords and function is functional.linear and isinstance(second, Narrow):
            return second.product(_wide(first), second.stored, _wide(third))
        if not keywords and function is torch.addmm and isinstance(third, Narrow):  # GPT-2's layers
            return third.product(second, third.stored.T).add_(first)
        if function is functional.embedding:
            return function(first, second.stored, *arguments[2:], **keywords or {}).float()
        if function is torch.Tensor.__getitem__ and isinstance(first, Narrow):
            part = first.stored[second]
            return Narrow(part, first.product) if part.dim() > 1 else part.float()
        if not _is_fact(function):
            arguments, keywords = tree_map(_wide, (arguments, keywords))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **keywords or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        return function(*tree_map(_wide, arguments), **tree_map(_wide, keywords or {}))


def _is_fact(function: Any) -> bool:
    """Whether it reads an attribute such as `shape` or `dtype`, and none of the values."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "") not in ("data", "T", "mT")
    return name in ("numel", "dim", "size", "__len__", "__hash__")


def _wide(value: Any) -> Any:
    return value.stored.float() if isinstance(value, Narrow) else value


def stored(weight: torch.Tensor) -> torch.Tensor:
    """A weight as it lies in memory."""
    return weight.stored if isinstance(weight, Narrow) else weight.data


@contextlib.contextmanager
def narrowing(dtype: torch.dtype | None, wider_sizes: set[int]) -> Iterator[None]:
    """A float32 model that is built inside has matrices of `dtype`, and a loader fills them without widening.

    All else is made as for float32, so no scale or frequency is rounded. So are matrices of the `wider_sizes`.
    """

    def narrow(module: nn.Module, name: str, weight: Any) -> Any:
        is_matrix = type(weight) is nn.Parameter and weight.is_meta and weight.dim() > 1
        if dtype and is_matrix and weight.dtype == torch.float32 and weight.numel() not in wider_sizes:
            return nn.Parameter(weight.to(dtype))
        return None

    with nn.modules.module.register_module_parameter_registration_hook(narrow):
        yield


def widen(model: Any, product: Product) -> None:
    """Let a loaded model's 16-bit weights pass for float32. Tied weights stay tied."""
    made: dict[int, Narrow] = {}
    for module in model.modules():
        for name, weight in module._parameters.items():
            is_packed = hasattr(weight, "quant_state")  # 4-bit values may be stored in any dtype
            if weight is not None and not is_packed and weight.dtype in (torch.bfloat16, torch.float16):
                if id(weight) not in made:
                    made[id(weight)] = Narrow(weight.detach(), product)
                module._parameters[name] = made[id(weight)]
