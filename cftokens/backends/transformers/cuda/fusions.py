"""Fewer launches a step, for float32 models that we loaded ourselves.

The model's code stays transformers' own. Only its attention and the `forward` of some leaf modules are replaced, by
others that compute the same function.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from cftokens.backends.transformers.arithmetic import Narrow, stored
from cftokens.backends.transformers.cuda import attention, checks
from cftokens.backends.transformers.cuda.operators import fused_int8
from cftokens.backends.transformers.layers import PLAIN_NORMS, joined_bias, layer_groups, set_forward, share_kernel
from cftokens.backends.transformers.quantization import bits_of
from cftokens.records.trace import ModelInfo

#: These multiply by 1 + weight.
_GEMMA_NORMS = ("Gemma2RMSNorm", "Gemma3RMSNorm")


def fuse(model: Any, info: ModelInfo) -> None:
    if (info.device, info.dtype) != ("cuda", "float32") or os.environ.get("CFTOKENS_STOCK"):
        return
    if info.quantization == "8bit" and info.arithmetic != "fused":
        return  # 8-bit turns a last bit into another token, so stored traces need the very kernels that wrote them
    devices = {weight.device for weight in model.parameters() if weight.is_cuda}
    attentions = attention.attention_modules(model)
    if attentions and checks.ATTENTION.passes(devices):
        attention.install(attentions, info.arithmetic == "fused" and checks.STEP_ATTENTION.passes(devices))
    norms = [module for module in model.modules() if _is_norm(module)]
    if norms and checks.NORM.passes(devices):
        for norm in norms:
            _fuse_norm(norm)
    siblings = [layers for layers in layer_groups(model, _is_linear) if len(layers) > 1]
    _fuse_groups(siblings, _fuse_linear)
    if info.int8_outliers == "token":
        fuse_8bit = functools.partial(_fuse_8bit, threshold=float(info.int8_threshold or 0))
        _fuse_groups(layer_groups(model, _is_8bit), fuse_8bit)


def _fuse_groups(groups: list[list[Any]], fuse_group: Callable[[list[Any]], None]) -> None:
    """Joining weights copies them. The largest go first, so that each copy fits into the memory that the last freed."""
    for layers in sorted(groups, key=lambda layers: -sum(layer.weight.numel() for layer in layers)):
        try:
            fuse_group(layers)
        except torch.OutOfMemoryError:  # apart, the layers compute the same
            for layer in layers:
                fuse_group([layer])


def _is_norm(module: Any) -> bool:
    return type(module).__name__ in (*PLAIN_NORMS, *_GEMMA_NORMS) and stored(module.weight).is_cuda


def _is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and stored(module.weight).is_cuda  # an offloaded one has no values to join


def _is_8bit(module: nn.Module) -> bool:
    return bits_of(module) == 8


def _fuse_norm(norm: Any) -> None:
    scale = stored(norm.weight).float()
    if type(norm).__name__ in _GEMMA_NORMS:
        scale, epsilon = 1 + scale, norm.eps
    else:
        epsilon = norm.variance_epsilon
    set_forward(norm, lambda x: functional.rms_norm(x, scale.shape, scale, epsilon))


def _fuse_linear(layers: list[Any]) -> None:
    if len({stored(layer.weight).dtype for layer in layers}) > 1:
        return
    first = layers[0].weight
    product = first.product if isinstance(first, Narrow) else functional.linear
    bias = joined_bias(layers)
    weight = _join_weights(layers)
    share_kernel(layers, lambda x: product(x, weight, bias))


def _fuse_8bit(layers: list[Any], threshold: float) -> None:
    scales = torch.cat([layer.weight.SCB for layer in layers])
    bias = joined_bias(layers)
    weight = _join_weights(layers)
    share_kernel(layers, lambda x: fused_int8(x, weight, scales, bias, threshold))


def _join_weights(layers: list[Any]) -> torch.Tensor:
    """The layers' stored weights, one below the other. Each layer keeps a view of its part, in place of a copy."""
    if len(layers) == 1:
        return stored(layers[0].weight)
    joined = torch.cat([stored(layer.weight) for layer in layers])
    for layer, part in zip(layers, joined.split([layer.out_features for layer in layers]), strict=True):
        old = layer.weight
        new: Any = Narrow(part, old.product) if isinstance(old, Narrow) else part
        if hasattr(old, "SCB"):
            new.SCB = old.SCB
        layer._parameters["weight"] = new
    return joined
