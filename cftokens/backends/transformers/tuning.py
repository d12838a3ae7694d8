"""Faster and invariant kernels on a CPU, for models that we loaded ourselves.

The model's code stays transformers' own. Only the `forward` of some leaf modules is replaced, by one that
computes the same float32 function. Whatever a kernel cannot do, or this build of torch lacks, stays stock.
"""

import functools
import os
from typing import Any

import psutil
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from cftokens.backends.transformers import attention, memory
from cftokens.backends.transformers.arithmetic import stored
from cftokens.backends.transformers.cpu_kernels import has_onednn, kernel_for
from cftokens.backends.transformers.network import Network
from cftokens.backends.transformers.quantization import Kernel
from cftokens.core.trace import ModelInfo

# Layers of one module that, in these architectures, are called in this order on one input.
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_PLAIN_NORMS = ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm")
# These call their linear layers and never read the weights, so the unpacked weights can go.
_FUSABLE = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text")
_PACKABLE = (*_FUSABLE, "gpt2", "opt", "gpt_neox", "phi3", "t5", "mt5")


def tune(network: Network, info: ModelInfo) -> None:
    model = network.core
    known = model.config.model_type in _PACKABLE and type(model).__module__.startswith("transformers.models")
    # Adapters other than plain LoRA read their layers' weights.
    adapters = getattr(network.module, "peft_config", {}).values()
    known &= all(one.peft_type == "LORA" and not one.use_dora for one in adapters)
    if os.environ.get("CFTOKENS_STOCK") or not known or (info.device, info.dtype) != ("cpu", "float32"):
        return
    by_rows = info.quantization == "8bit" and (info.int8_outliers == "token" or not info.int8_threshold)
    unpack = (info.quantization == "4bit" or by_rows) and 8 * network.size < psutil.virtual_memory().available
    attends = attention.install(model.config)
    network.can_be_batch_invariant = attends and has_onednn() and (info.quantization is None or unpack or by_rows)
    network.untuned = functools.partial(_replace_kernels, model, unpack, info.int8_threshold or 0, bool(info.base))
    if info.quantization:  # stock kernels round it differently, and are slow from the first pass
        network.tune()


def _replace_kernels(model: Any, unpack: bool, threshold: float, has_adapter: bool) -> None:
    shared = stored(model.get_input_embeddings().weight)
    for module in list(model.modules()):
        if type(module).__name__ in _PLAIN_NORMS:
            module.forward = _norm(module)
        layers = {name: child for name, child in module.named_children() if _is_dense(child, unpack)}
        for names in _SIBLINGS if model.config.model_type in _FUSABLE else ():
            if layers.keys() >= set(names):
                _pack([layers.pop(name) for name in names], shared, threshold)
        for layer in layers.values():
            _pack([layer], shared, threshold)
    if model.config.model_type in _FUSABLE and not has_adapter:
        for block in model.get_decoder().layers:
            _call_directly(block)
    memory.trim()


def _is_dense(module: nn.Module, unpack: bool) -> bool:
    return type(module) in (nn.Linear, Conv1D) or (unpack and type(module).__name__ in ("Linear4bit", "Linear8bitLt"))


def _pack(layers: list[Any], shared: torch.Tensor, threshold: float) -> None:
    """Give layers that read one input a single product with packed weights."""
    memory.trim()
    if len({(type(layer), layer.bias is None) for layer in layers}) > 1:
        return
    kernel = kernel_for(layers, threshold)
    forwards = _split(kernel, [layer.out_features for layer in layers]) if layers[1:] else [kernel]
    for layer, forward in zip(layers, forwards, strict=True):
        layer.forward = forward
        if stored(layer.weight).data_ptr() != shared.data_ptr():
            memory.discard(stored(layer.weight))
            layer.weight = nn.Parameter(torch.empty(0), requires_grad=False)
            vars(layer).pop("state", None)  # an 8-bit layer's second hold on its weight


def _split(kernel: Kernel, sizes: list[int]) -> list[Kernel]:
    """One function for each part of the output. The first one called on an input computes all."""
    held: list[Any] = [None, None]

    def part(number: int) -> Kernel:
        def forward(x: torch.Tensor) -> torch.Tensor:
            source, outputs = held
            if source is not x:
                outputs = kernel(x).split_with_sizes(sizes, -1)
            held[:] = (None, None) if number == len(sizes) - 1 else (x, outputs)
            return outputs[number]

        return forward

    return [part(number) for number in range(len(sizes))]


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
