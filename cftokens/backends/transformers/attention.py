"""Attention under transformers' code on a CPU: it skips padding, and can keep a row's bits in any pass.

Two sums depend on a pass's shape: matrix products, which `cpu/` sums in a fixed order, and
attention. That is done in float64, so that its order is lost in the rounding back to float32.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

INVARIANT = ContextVar("invariant", default=False)
_RUNS: ContextVar[list[tuple[slice, int]] | None] = ContextVar("runs", default=None)

_NAME = "cftokens"
_CALL = 96  # what one more call of attention costs, in positions


def install(config: Any) -> bool:
    """Give a model this attention, if it can take it."""
    if config._attn_implementation != "sdpa" or config.is_encoder_decoder:
        return False
    transformers.AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    config._attn_implementation = _NAME
    return True


def without_cudnn(device: torch.device) -> contextlib.AbstractContextManager:
    """cuDNN's attention plans anew for each length, so for every step."""
    allowed = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(allowed) if device.type == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def describing(invariant: bool, lengths: list[int]) -> Iterator[None]:
    """Tell the kernels of the pass that is about to run."""
    before = INVARIANT.set(invariant), _RUNS.set(_runs(lengths))
    try:
        yield
    finally:
        INVARIANT.reset(before[0])
        _RUNS.reset(before[1])


def _runs(lengths: list[int]) -> list[tuple[slice, int]] | None:
    """Neighbouring rows that are worth one call, and the longest of them."""
    runs = [(slice(0, 1), lengths[0])]
    for row, own in enumerate(lengths[1:], 1):
        rows, longest = runs[-1]
        if max(longest - own, (own - longest) * (row - rows.start)) <= _CALL:
            runs[-1] = slice(rows.start, row + 1), max(own, longest)
        else:
            runs.append((slice(row, row + 1), own))
    return runs if runs[1:] else None


def _attention(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> tuple[Any, None]:
    shape, dtype = (len(query), query.shape[2], query.shape[1], -1), torch.float64 if INVARIANT.get() else query.dtype
    runs = _RUNS.get() if mask is not None else None
    is_step = query.shape[2] == 1
    if is_step:  # the heads that share a key head pass for its queries, so that it is read once
        query = query.reshape(len(query), key.shape[1], -1, query.shape[3])
    if runs:  # or each call would convert its own
        mask = torch.zeros(mask.shape, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)

    def attend(*inputs: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        q, k, v = inputs if dtype == query.dtype else (x.to(dtype) for x in inputs)
        if is_step:
            return scaled_dot_product_attention(q, k, v, mask, scale=options.get("scaling"))
        return sdpa_attention_forward(module, q, k, v, mask, **options)[0]

    if runs:
        parts = [
            attend(query[rows], key[rows, :, -length:], value[rows, :, -length:], mask=mask[rows, :, :, -length:])
            for rows, length in runs
        ]
    output = torch.cat(parts) if runs else attend(query, key, value, mask=mask)
    return output.reshape(shape).to(query.dtype), None
