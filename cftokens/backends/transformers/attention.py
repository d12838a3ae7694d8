"""Attention for the models that we tune: it skips padding, and can keep a row's bits whatever else is in the pass.

Two sums depend on a pass's shape: matrix products, for which `cpu_kernels` has invariant forms, and
attention. That is done in float64, so that its order is lost in the rounding back to float32.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
import transformers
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


@contextlib.contextmanager
def describing(invariant: bool, padding: list[int]) -> Iterator[None]:
    """Tell the kernels of the pass that is about to run."""
    before = INVARIANT.set(invariant), _RUNS.set(_runs(padding))
    try:
        yield
    finally:
        INVARIANT.reset(before[0])
        _RUNS.reset(before[1])


def _runs(padding: list[int]) -> list[tuple[slice, int]] | None:
    """Neighbouring rows that are worth one call, and the padding that they all have."""
    runs = [(slice(0, 1), padding[0])]
    for row, own in enumerate(padding[1:], 1):
        rows, shared = runs[-1]
        if (own - shared if own > shared else (shared - own) * (row - rows.start)) <= _CALL:
            runs[-1] = slice(rows.start, row + 1), min(own, shared)
        else:
            runs.append((slice(row, row + 1), own))
    return runs if runs[1:] else None


def _attention(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> tuple[Any, None]:
    def attend(*inputs: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        if INVARIANT.get():
            return sdpa_attention_forward(module, *(x.double() for x in inputs), mask, **options)[0].to(query.dtype)
        return sdpa_attention_forward(module, *inputs, mask, **options)[0]

    if not (runs := _RUNS.get()):
        return attend(query, key, value, mask=mask), None
    parts = [
        attend(query[rows], key[rows, :, start:], value[rows, :, start:], mask=mask[rows, :, :, start:])
        for rows, start in runs
    ]
    return torch.cat(parts), None
