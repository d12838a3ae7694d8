"""A linear layer. Each thread takes a share of its outputs."""

from typing import Any

import numpy as np
from numpy import float32

from cftokens.backends.transformers.cpu.jobs import BITS, FLOAT32, INT8, LANES, MOST_INPUTS, TILE_OUTPUTS, TILE_ROWS
from cftokens.backends.transformers.cpu.kernels.primitives import (
    as_half,
    ask,
    floats,
    integers,
    kernel,
    larger,
    matrix_at,
    wait,
)
from cftokens.backends.transformers.cpu.kernels.tiles import add_products, widen
from cftokens.backends.transformers.quantization import INT8_UNIT, OUTLIER_UNIT

#: Up to so many rows, a weight is widened each time that it is used. For more, it pays to keep a tile's as floats.
_FEW_ROWS = 6
#: So many rows and outputs stay in the second cache while they meet each other.
_BLOCK_ROWS, _BLOCK_OUTPUTS = 66, 32
_BYTES_AHEAD = 4096


@kernel
def share(job: Any, count: int) -> tuple[int, int]:
    """This thread's range of so many things."""
    thread, threads = ask(job.thread_number), ask(job.thread_count)
    return count * thread // threads, count * (thread + 1) // threads


@kernel
def own_scratch(job: Any) -> int:
    return job.scratch + 4 * job.scratch_size * ask(job.thread_number)


@kernel
def product(job: Any, address: int, x: int, y: int) -> None:
    """A row of y is padded to whole tiles. Wait for the other threads before reading it."""
    matrix = matrix_at(address, 0)
    tiles = -(-matrix.outputs // TILE_OUTPUTS)
    low, high = share(job, tiles)
    low, high, stride = low * TILE_OUTPUTS, min(high * TILE_OUTPUTS, matrix.outputs), tiles * TILE_OUTPUTS
    if matrix.kind == INT8:
        wait(job.barrier)  # another thread may still be reading the last product's rounded rows
        _round_rows(job, matrix, x)
        wait(job.barrier)
    for row in range(job.rows):
        results = floats(y, row * stride)
        for output in range(low, high):
            results[output] = 0
    source = job.rounded if matrix.kind == INT8 else x
    blocks = -(-job.rows // _BLOCK_ROWS)
    rows = -(-job.rows // (blocks * TILE_ROWS)) * TILE_ROWS
    for row in range(0, job.rows, rows):
        own_x, own_y = source + 4 * row * matrix.inputs, y + 4 * row * stride
        _multiply(matrix, own_x, min(rows, job.rows - row), own_y, stride, low, high, own_scratch(job))
    for row in range(job.rows):
        results = floats(y, row * stride)
        if matrix.kind == INT8:
            _scale_back(matrix, floats(x, row * matrix.inputs), floats(job.largest, 0)[row], results, low, high)
        if matrix.bias:
            bias = floats(matrix.bias, 0)
            for output in range(low, high):
                results[output] += bias[output]


@kernel
def _multiply(matrix: Any, x: int, rows: int, y: int, stride: int, low: int, high: int, scratch: int) -> None:
    inputs, bits = matrix.inputs, BITS[matrix.kind]
    stored = (matrix.kind, matrix.data, matrix.scales, matrix.shift, matrix.pairs)
    stretches = -(-inputs // MOST_INPUTS)
    stretch = -(-inputs // (stretches * LANES)) * LANES
    outputs = TILE_OUTPUTS if rows <= _FEW_ROWS else _BLOCK_OUTPUTS
    # The next block's weights are fetched at the pace at which this one's are used up.
    pace = -(-(TILE_OUTPUTS * LANES * bits // 8) // -(-rows // TILE_ROWS))
    for block in range(low, high, outputs):
        ahead = matrix.data + block * inputs * bits // 8 + max(outputs * inputs * bits // 8, _BYTES_AHEAD)
        for k in range(0, inputs, stretch):
            count = min(stretch, inputs - k)
            for output in range(block, min(block + outputs, high), TILE_OUTPUTS):
                first, last = output * inputs + k, (high - 1) * inputs + k  # a tile past the end repeats the last
                weights = stored
                starts = first, min(first + inputs, last), min(first + 2 * inputs, last), min(first + 3 * inputs, last)
                if rows > _FEW_ROWS:
                    for number in range(TILE_OUTPUTS):
                        widen(stored, starts[number], count, floats(scratch, number * count))
                    weights, starts = (FLOAT32, scratch, 0, 0, 0), (0, count, 2 * count, 3 * count)
                for row in range(0, rows, TILE_ROWS):
                    own_x, own_y = floats(x, row * inputs + k), floats(y, row * stride + output)
                    height = min(TILE_ROWS, rows - row)
                    add_products(height, own_x, inputs, weights, starts, count, own_y, stride, ahead, pace)
                    ahead += pace * count // LANES


@kernel
def _round_rows(job: Any, matrix: Any, x: int) -> None:
    """As `quantization.int8_kernel` does: outliers are left out, and a row's largest other value becomes 127."""
    low, high = share(job, job.rows)
    inputs, threshold = matrix.inputs, matrix.threshold
    for row in range(low, high):
        values, rounded = floats(x, row * inputs), floats(job.rounded, row * inputs)
        largest = float32(1e-30)
        for k in range(inputs):
            half = as_half(values[k])
            ordinary = float32(0) if abs(half) >= threshold else half
            rounded[k] = ordinary
            largest = larger(largest, abs(ordinary))
        factor = float32(1) / largest * float32(127)
        for k in range(inputs):
            rounded[k] = np.rint(rounded[k] * factor)
        floats(job.largest, 0)[row] = largest


@kernel
def _scale_back(matrix: Any, values: Any, largest: Any, results: Any, low: int, high: int) -> None:
    """From a product of integers to the layer's output. The outliers are few, so they are added one by one."""
    inputs, scales = matrix.inputs, floats(matrix.scales, 0)
    for output in range(low, high):
        results[output] = results[output] * (largest * scales[output]) * float32(INT8_UNIT)
    for k in range(inputs):
        if abs(as_half(values[k])) >= matrix.threshold:
            column, factor = integers(matrix.data, k), values[k] * float32(OUTLIER_UNIT)
            for output in range(low, high):
                results[output] += float32(column[output * inputs]) * scales[output] * factor
