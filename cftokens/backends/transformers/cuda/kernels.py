"""A linear layer in Triton.

Each program computes a tile of the output, and walks along the inputs in the same blocks and the same order whatever
the tile's size. So a row's result has the same bits in any batch. Nothing is chosen by timing.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from cftokens.backends.transformers.cuda.launching import launch
from cftokens.backends.transformers.quantization import INT8_UNIT, OUTLIER_UNIT

#: The order of summation follows from this number, so it is part of what a trace's `fused` means.
_INPUTS_AT_ONCE = tl.constexpr(64)
#: A tile's rows and outputs. A decoding step has few rows, and needs narrow tiles to keep all of a GPU's cores busy.
#: From 64 rows on, Triton would use another instruction on an H100, which may round differently.
_STEP_TILE = (16, 32)
_PROMPT_TILE = (32, 128)
_MOST_ROWS_OF_A_STEP = 64

_INPUTS_SCANNED_AT_ONCE = tl.constexpr(256)
_INT8_UNIT = tl.constexpr(INT8_UNIT)
_OUTLIER_UNIT = tl.constexpr(OUTLIER_UNIT)
#: Adding it to a small float32 leaves no bits for a fraction, and so rounds to the nearest integer, with ties to even.
_ROUNDER = tl.constexpr(1.5 * 2**23)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """x [rows, inputs] in float32, times the transpose of a bf16 or fp16 weight [outputs, inputs]."""
    rows, inputs = x.shape
    terms = x.new_empty((rows, 3, inputs), dtype=torch.bfloat16)
    grid = rows, triton.cdiv(inputs, _INPUTS_SCANNED_AT_ONCE.value), 1
    launch(_split, grid, (terms, x), (inputs, *x.stride()))
    return _launch(_linear, (terms, weight, bias), ())


def int8_linear(
    x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, threshold: float
) -> torch.Tensor:
    """What `quantization.int8_kernel` computes."""
    return _launch(_int8_linear, (x, weight, bias, scales), (*x.stride(), threshold, threshold > 0))


def _launch(kernel: Any, tensors: tuple, more: tuple) -> torch.Tensor:
    x, weight = tensors[:2]
    rows, (outputs, inputs) = len(x), weight.shape
    output = x.new_empty((rows, outputs), dtype=torch.float32)
    tile = _STEP_TILE if rows <= _MOST_ROWS_OF_A_STEP else _PROMPT_TILE
    grid = triton.cdiv(rows, tile[0]), triton.cdiv(outputs, tile[1]), 1
    launch(kernel, grid, (output, rows, *tensors), (inputs, outputs, *weight.stride(), *more, *tile))
    return output


@triton.jit
def _split(terms: tl.tensor, x: tl.tensor, inputs: tl.tensor, row_stride: tl.tensor, input_stride: tl.tensor) -> None:
    """Once for the whole layer, and not in each of its tiles."""
    row, k = tl.program_id(0).to(tl.int64), _own_range(1, _INPUTS_SCANNED_AT_ONCE)
    high, middle, low = _terms(tl.load(x + row * row_stride + k * input_stride, k < inputs).to(tl.float32))
    own = terms + 3 * row * inputs + k
    tl.store(own, high, k < inputs)
    tl.store(own + inputs, middle, k < inputs)
    tl.store(own + 2 * inputs, low, k < inputs)


@triton.jit(do_not_specialize=["rows"])
def _linear(
    output: tl.tensor,
    rows: tl.tensor,
    terms: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    weight_output_stride: tl.tensor,
    weight_input_stride: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    m = _own_range(0, TILE_ROWS)
    n = _own_range(1, TILE_OUTPUTS)
    total = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    for start in range(0, inputs, _INPUTS_AT_ONCE):
        k = start + tl.arange(0, _INPUTS_AT_ONCE)
        values = (
            _load(terms, m, rows, 3 * inputs, k, inputs, 1),
            _load(terms + inputs, m, rows, 3 * inputs, k, inputs, 1),
            _load(terms + 2 * inputs, m, rows, 3 * inputs, k, inputs, 1),
        )
        weights = _load(weight, k, inputs, weight_input_stride, n, outputs, weight_output_stride)
        if weights.dtype == tl.float16:  # it has 11 bits, and two bf16 terms hold them all
            high, rest = _leading_term(weights.to(tl.float32))
            total += _times(values, high) + _times(values, rest.to(tl.bfloat16))
        else:
            total += _times(values, weights)
    if bias is not None:
        total += tl.load(bias + n, n < outputs)[None, :]
    _store(output, m, rows, n, outputs, total)


@triton.jit(do_not_specialize=["rows"])
def _int8_linear(
    output: tl.tensor,
    rows: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    weight_output_stride: tl.tensor,
    weight_input_stride: tl.tensor,
    x_row_stride: tl.tensor,
    x_input_stride: tl.tensor,
    threshold: tl.tensor,
    HAS_OUTLIERS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    m = _own_range(0, TILE_ROWS)
    n = _own_range(1, TILE_OUTPUTS)

    # A row's largest value that is no outlier will become 127.
    largest = tl.full((TILE_ROWS,), 1e-30, tl.float32)
    for start in range(0, inputs, _INPUTS_SCANNED_AT_ONCE):
        scanned = start + tl.arange(0, _INPUTS_SCANNED_AT_ONCE)
        scanned_values = _load(x, m, rows, x_row_stride, scanned, inputs, x_input_stride).to(tl.float32)
        scanned_ordinary, _ = _part_outliers(scanned_values, threshold, HAS_OUTLIERS)
        largest = tl.maximum(largest, tl.max(tl.abs(scanned_ordinary), 1))
    to_integers = tl.div_rn(tl.full((TILE_ROWS,), 1.0, tl.float32), largest) * 127

    total = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    outlier_total = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    for start in range(0, inputs, _INPUTS_AT_ONCE):
        k = start + tl.arange(0, _INPUTS_AT_ONCE)
        values = _load(x, m, rows, x_row_stride, k, inputs, x_input_stride).to(tl.float32)
        weights = _load(weight, k, inputs, weight_input_stride, n, outputs, weight_output_stride)
        weights = weights.to(tl.float32).to(tl.bfloat16)  # bf16 holds 8-bit integers exactly
        ordinary, outliers = _part_outliers(values, threshold, HAS_OUTLIERS)
        integers = (ordinary * to_integers[:, None] + _ROUNDER) - _ROUNDER
        total += tl.dot(integers.to(tl.bfloat16), weights)
        if HAS_OUTLIERS:
            outlier_total += _times(_terms(outliers), weights)

    weight_scales = tl.load(scales + n, n < outputs)[None, :]
    total = total * (largest[:, None] * weight_scales) * _INT8_UNIT
    if bias is not None:
        total += tl.load(bias + n, n < outputs)[None, :]
    if HAS_OUTLIERS:
        total += outlier_total * (weight_scales * _OUTLIER_UNIT)
    _store(output, m, rows, n, outputs, total)


@triton.jit
def _terms(values: tl.tensor) -> tuple:
    """Three bf16 terms hold all 24 bits of a float32, so nothing is rounded away."""
    high, rest = _leading_term(values)
    middle, low = _leading_term(rest)
    return high, middle, low.to(tl.bfloat16)


@triton.jit
def _times(terms: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """On tensor cores. The caller adds up the blocks, since those cut their sums off where they should round them."""
    high, middle, low = terms
    product = tl.dot(low, weights)
    product = tl.dot(middle, weights, product)
    return tl.dot(high, weights, product)


@triton.jit
def _leading_term(values: tl.tensor) -> tuple:
    """The values in bf16, and what that leaves of them."""
    term = values.to(tl.bfloat16)
    return term, values - term.to(tl.float32)


@triton.jit
def _part_outliers(values: tl.tensor, threshold: tl.tensor, HAS_OUTLIERS: tl.constexpr) -> tuple:
    """The ordinary values, rounded to fp16 as in bitsandbytes, and the outliers. Each has zeros for the other."""
    rounded = values.to(tl.float16).to(tl.float32)
    is_outlier = (tl.abs(rounded) >= threshold) & HAS_OUTLIERS
    return tl.where(is_outlier, 0.0, rounded), tl.where(is_outlier, values, 0.0)


@triton.jit
def _own_range(AXIS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """This program's indices along one axis. They have 64 bits, since a model's head can have over 2^31 weights."""
    return tl.program_id(AXIS).to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def _load(
    matrix: tl.tensor,
    i: tl.tensor,
    height: tl.tensor,
    i_stride: tl.tensor,
    j: tl.tensor,
    width: tl.tensor,
    j_stride: tl.tensor,
) -> tl.tensor:
    """matrix[i, j], with zeros past its edges."""
    is_inside = (i[:, None] < height) & (j[None, :] < width)
    return tl.load(matrix + i[:, None] * i_stride + j[None, :] * j_stride, is_inside, 0.0)


@triton.jit
def _store(
    matrix: tl.tensor, i: tl.tensor, height: tl.tensor, j: tl.tensor, width: tl.tensor, values: tl.tensor
) -> None:
    is_inside = (i[:, None] < height) & (j[None, :] < width)
    tl.store(matrix + i[:, None] * width + j[None, :], values, is_inside)
