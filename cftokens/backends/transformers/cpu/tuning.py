"""Giving a model that we loaded ourselves as much of our arithmetic as it can take."""

import contextlib
import ctypes
import functools
import mmap
import os
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from cftokens.backends.transformers import attention
from cftokens.backends.transformers.arithmetic import Narrow, stored
from cftokens.backends.transformers.checks import KernelCheck, compare
from cftokens.backends.transformers.cpu import jobs, linear
from cftokens.backends.transformers.cpu.step import FAMILIES, Step, Stretch
from cftokens.backends.transformers.layers import FUSABLE, is_stock_code
from cftokens.backends.transformers.network import Network
from cftokens.backends.transformers.quantization import bits_of
from cftokens.options.names import QUANTIZATIONS
from cftokens.records.trace import ModelInfo

#: In these, the linear layers and attention are the only sums that depend on a pass's shape.
_KNOWN = (*FUSABLE, "gpt2", "opt", "gpt_neox", "phi3")
#: Relative to the logits' norm. 8-bit rounds every layer's input anew, which magnifies a last bit.
_TOLERANCE, _8BIT_TOLERANCE = 1e-3, 0.25


def tune(network: Network, info: ModelInfo) -> Step | None:
    """Any model gets our product under transformers' code. A Llama or its like also gets our whole step."""
    if (info.device, info.dtype) != ("cpu", "float32") or os.environ.get("CFTOKENS_STOCK"):
        return None
    model, config = network.core, network.config
    is_ordinary = is_stock_code(model) and info.quantization in (None, *QUANTIZATIONS)
    if not (is_ordinary and linear.CHECK.passes([network.device])):
        return None
    layers = [module for module in model.modules() if type(module) in (nn.Linear, Conv1D) or bits_of(module)]
    linears = _replace_products(layers, info)
    if config.model_type not in _KNOWN:
        return None
    is_whole = len(linears) == len(layers)
    network.can_be_batch_invariant = attention.install(config) and is_whole
    if not is_whole or info.base or network.switch or not _is_like_a_llama(config):
        return None
    step = Step(model, linears, network.windows or [])
    run = functools.partial(_check_step, network, step, _8BIT_TOLERANCE if info.quantization == "8bit" else _TOLERANCE)
    check = KernelCheck(f"compiled step of {info.label}", run, "It runs on transformers' own code instead.")
    return step if check.passes([network.device]) else None


def _replace_products(layers: list[Any], info: ModelInfo) -> dict[Any, linear.Linear]:
    # bitsandbytes' own rule finds outliers over a whole pass, and old traces need it.
    by_rows = info.int8_outliers == "token" or not info.int8_threshold
    linears = {}
    for layer in layers:
        if linear.fits(layer) and (by_rows or bits_of(layer) != 8):
            if isinstance(layer, Conv1D):
                _store_by_outputs(layer)
            layer.forward = linears[layer] = linear.Linear(layer, info.int8_threshold or 0)
    return linears


def _is_like_a_llama(config: Any) -> bool:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    has_whole_tiles = head_size % jobs.TILE_OUTPUTS == 0
    return config.model_type in FAMILIES and config.hidden_act == "silu" and has_whole_tiles


def _check_step(network: Network, step: Step, tolerance: float, device: torch.device) -> None:
    tokens, cache = [token % network.width for token in (1, 57, 260)], step.new_cache()
    expected, _ = network.forward(None, input_ids=network.tensor([tokens]))
    cache.go_on_from(cache, 0, len(tokens))
    if expected.isfinite().all() and expected.any():
        compare(step.logits([Stretch(cache, tokens, len(tokens))], {}), expected[0].double(), tolerance)


def _store_by_outputs(layer: Any) -> None:
    """GPT-2's weights lie the other way round. They keep their shape, and change their order in memory."""
    old = stored(layer.weight)
    new = old.T.clone(memory_format=torch.contiguous_format).T
    is_narrow = isinstance(layer.weight, Narrow)
    layer._parameters["weight"] = Narrow(new, layer.weight.product) if is_narrow else nn.Parameter(new, False)
    # Freeing the old ones is not enough: they are a view of a checkpoint that stays mapped for the other weights.
    start = -(-old.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (old.data_ptr() + old.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if old.is_contiguous() and length > 0:
        with contextlib.suppress(OSError, AttributeError, TypeError):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
