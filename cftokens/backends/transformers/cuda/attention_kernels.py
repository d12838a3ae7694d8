"""The attention of a decoding step, as two Triton kernels.

The keys are split into parts of a fixed length, so that one text keeps many of a GPU's cores busy. Parts count back
from the newest key. Padding lies before the oldest and adds exact zeros, so a row has the same bits in any batch.
"""

import torch
import triton
import triton.language as tl

from cftokens.backends.transformers.cuda.launching import launch

_KEYS_A_PART, _KEYS_AT_ONCE = 128, 32
#: In place of minus infinity, which would make NaN of a part that is all padding.
_LOWEST = tl.constexpr(-1e30)


def step_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float
) -> torch.Tensor:
    """See `operators.step_attention`."""
    (rows, heads, size), length = query.shape, key.shape[2]
    query = query.contiguous()
    if key.stride() != value.stride() or key.stride()[2:] != (size, 1):
        key, value = key.contiguous(), value.contiguous()
    parts, padded = triton.cdiv(length, _KEYS_A_PART), triton.next_power_of_2(size)
    # A part's weighted values, then its highest score and the sum of its weights.
    partial, output = query.new_empty((rows, heads, parts, size + 2)), torch.empty_like(query)
    strides = (*key.stride()[:2], *((0, 0) if mask is None else mask.stride()))
    shape = (scale, heads, heads // key.shape[1], size, padded, _KEYS_A_PART, _KEYS_AT_ONCE)
    launch(_attend_part, (rows * heads, parts, 1), (partial, query, key, value, mask, length, *strides), shape)
    launch(_join_parts, (rows * heads, 1, 1), (output, partial, parts), (size, padded))
    return output


@triton.jit(do_not_specialize=["length", "row_stride", "head_stride", "mask_row_stride", "mask_key_stride"])
def _attend_part(
    partial: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor,
    length: tl.tensor,
    row_stride: tl.int64,
    head_stride: tl.int64,
    mask_row_stride: tl.tensor,
    mask_key_stride: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    KEYS_A_PART: tl.constexpr,
    KEYS_AT_ONCE: tl.constexpr,
) -> None:
    number, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = number // HEADS
    start = row * row_stride + number % HEADS // GROUP * head_stride
    d = tl.arange(0, PADDED)
    own_query = tl.load(query + number * SIZE + d, d < SIZE, 0.0) * scale
    top, total, mixed = tl.full((), _LOWEST, tl.float32), tl.zeros((), tl.float32), tl.zeros((PADDED,), tl.float32)
    for back in range(0, KEYS_A_PART, KEYS_AT_ONCE):
        position = length - 1 - part * KEYS_A_PART - back - tl.arange(0, KEYS_AT_ONCE)
        added = tl.where(position >= 0, 0.0, _LOWEST)
        if mask is not None:
            added += tl.load(mask + row * mask_row_stride + position * mask_key_stride, position >= 0, 0.0)
        is_seen = added > _LOWEST
        places = start + position[:, None] * SIZE + d[None, :]
        is_read = is_seen[:, None] & (d[None, :] < SIZE)
        scores = tl.sum(tl.load(key + places, is_read, 0.0) * own_query[None, :], 1)
        scores = tl.where(is_seen, scores + added, _LOWEST)
        new_top = tl.maximum(top, tl.max(scores, 0))
        weights, kept = tl.where(is_seen, tl.exp(scores - new_top), 0.0), tl.exp(top - new_top)
        mixed = mixed * kept + tl.sum(weights[:, None] * tl.load(value + places, is_read, 0.0), 0)
        total = total * kept + tl.sum(weights, 0)
        top = new_top
    own = partial + (number * tl.num_programs(1) + part) * (SIZE + 2)
    tl.store(own + d, mixed, d < SIZE)
    tl.store(own + SIZE, top)
    tl.store(own + SIZE + 1, total)


@triton.jit(do_not_specialize=["parts"])
def _join_parts(
    output: tl.tensor, partial: tl.tensor, parts: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> None:
    number, d = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    top, total, mixed = tl.full((), _LOWEST, tl.float32), tl.zeros((), tl.float32), tl.zeros((PADDED,), tl.float32)
    for part in range(parts):
        own = partial + (number * parts + part) * (SIZE + 2)
        own_top = tl.load(own + SIZE)
        new_top = tl.maximum(top, own_top)
        kept, taken = tl.exp(top - new_top), tl.exp(own_top - new_top)
        mixed = mixed * kept + tl.load(own + d, d < SIZE, 0.0) * taken
        total = total * kept + tl.load(own + SIZE + 1) * taken
        top = new_top
    tl.store(output + number * SIZE + d, mixed / total, d < SIZE)
