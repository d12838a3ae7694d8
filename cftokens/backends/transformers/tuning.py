"""Faster and invariant kernels on a CPU, for models that we loaded ourselves.

The model's code stays transformers' own. Only the `forward` of some leaf modules is replaced, by one that
computes the same float32 function. Whatever a kernel cannot do, or this build of torch lacks, stays stock.
"""

import os
from collections import deque
from collections.abc import Iterator
from typing import Any

import psutil
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from cftokens.backends.transformers import attention, memory
from cftokens.backends.transformers.arithmetic import stored
from cftokens.backends.transformers.cpu_kernels import Packer, has_onednn
from cftokens.backends.transformers.layers import (
    FUSABLE,
    PLAIN_NORMS,
    Kernel,
    is_stock_code,
    layer_groups,
    share_kernel,
)
from cftokens.backends.transformers.network import Network
from cftokens.backends.transformers.quantization import bits_of
from cftokens.records.trace import ModelInfo

# These call their linear layers and never read the weights, so the unpacked weights can go.
_PACKABLE = (*FUSABLE, "gpt2", "opt", "gpt_neox", "phi3", "t5", "mt5")
_WEIGHTS_A_STEP = 2**24


def tune(network: Network, info: ModelInfo) -> None:
    model = network.core
    known = model.config.model_type in _PACKABLE and is_stock_code(model)
    # Adapters other than plain LoRA read their layers' weights.
    adapters = getattr(network.module, "peft_config", {}).values()
    known &= all(one.peft_type == "LORA" and not one.use_dora for one in adapters)
    if os.environ.get("CFTOKENS_STOCK") or not known or (info.device, info.dtype) != ("cpu", "float32"):
        return
    by_rows = info.quantization == "8bit" and (info.int8_outliers == "token" or not info.int8_threshold)
    unpack = (info.quantization == "4bit" or by_rows) and 8 * network.size < psutil.virtual_memory().available
    attends = attention.install(model.config)
    network.can_be_batch_invariant = attends and has_onednn() and (info.quantization is None or unpack or by_rows)
    network.tuning = _Tuning(model, unpack, info.int8_threshold or 0, has_adapter=bool(info.base))
    if info.quantization:  # stock kernels round it differently, and are slow from the first pass
        network.tune()


class _Tuning:
    """An iterator whose every step packs a few layers, so that a text that is being streamed never stalls for long.

    The model is whole between steps, and a step that Ctrl-C cuts short is taken again.
    """

    def __init__(self, model: Any, unpack: bool, threshold: float, has_adapter: bool) -> None:
        self._model = model
        self._threshold = threshold
        self._calls_directly = model.config.model_type in FUSABLE and not has_adapter
        self._shared = stored(model.get_input_embeddings().weight)
        self._packer: Packer | None = None
        self._groups = deque(layer_groups(model, lambda module: _is_dense(module, unpack)))

    def __iter__(self) -> Iterator[None]:
        return self

    def __next__(self) -> None:
        if not self._groups:
            self._finish()
            raise StopIteration
        groups = []
        size = 0
        for layers in self._groups:
            groups.append(layers)
            size += sum(layer.weight.numel() for layer in layers)
            if size >= _WEIGHTS_A_STEP:
                break
        self._packer = self._packer or Packer()
        for kernel in self._packer.kernels(groups, self._threshold):
            _install(self._groups.popleft(), kernel, self._shared)
        memory.trim()

    def _finish(self) -> None:
        self._packer = None
        memory.trim()
        for module in self._model.modules():
            if type(module).__name__ in PLAIN_NORMS:
                module.forward = _norm(module)
        if self._calls_directly:
            for block in self._model.get_decoder().layers:
                _call_directly(block)


def _is_dense(module: nn.Module, unpack: bool) -> bool:
    return type(module) in (nn.Linear, Conv1D) or (unpack and bits_of(module) is not None)


def _install(layers: list[Any], kernel: Kernel, shared: torch.Tensor) -> None:
    """The layers' own weights are freed, unless they are the embeddings too."""
    share_kernel(layers, kernel)
    for layer in layers:
        if stored(layer.weight).data_ptr() != shared.data_ptr():
            memory.discard(stored(layer.weight))
            layer.weight = nn.Parameter(torch.empty(0), requires_grad=False)
            vars(layer).pop("state", None)  # an 8-bit layer's second hold on its weight


def _norm(module: Any) -> Kernel:
    """x / sqrt(mean(x^2) + epsilon) * weight, in half the operators. At one row, their number is the cost."""
    size, stock = len(module.weight), module.forward
    scale, floor = module.weight.detach() * size**0.5, torch.tensor(size * module.variance_epsilon).sqrt()

    def forward(x: torch.Tensor) -> torch.Tensor:
        if attention.INVARIANT.get():  # hypot rounds by a row's place in the batch
            return stock(x)
        return (x / torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor)).mul_(scale)

    return forward


def _call_directly(module: nn.Module) -> None:
    """Let a module and its parts call their parts' `forward`, without torch's look-ups and checks for hooks."""
    for name, child in module.named_children():
        _call_directly(child)
        if not isinstance(child, nn.ModuleList):
            vars(module)[name] = child.forward
