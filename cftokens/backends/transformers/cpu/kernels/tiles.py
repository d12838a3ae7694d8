"""The innermost loops, in LLVM's vectors. The Python here runs once, and writes a loop for each size of tile."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from cftokens.backends.transformers.cpu import jobs
from cftokens.backends.transformers.cpu.jobs import LANES, TILE_OUTPUTS, TILE_QUERIES, TILE_ROWS
from cftokens.backends.transformers.cpu.kernels.primitives import (
    FLOAT,
    FLOATS,
    HALF,
    INT8,
    INT16,
    INT32,
    INT64,
    WHOLE,
    call_llvm,
    instruction,
    pointer_to,
)

_VECTOR = ir.VectorType(FLOAT, LANES)
#: A matrix's kind, data, scales, shift and pairs. Then the places in it at which the tile's outputs begin.
_WEIGHTS = types.UniTuple(WHOLE, 5)
_STARTS = types.UniTuple(WHOLE, TILE_OUTPUTS)


@instruction(types.void(WHOLE, FLOATS, WHOLE, _WEIGHTS, _STARTS, WHOLE, FLOATS, WHOLE, WHOLE, WHOLE))
def add_products(builder: Any, *arguments: Any) -> None:
    """y[row, output] += x[row] . weights[output], over `count` inputs.

    Each turn of the loop also has the memory fetch the address `ahead`, which moves on by `pace` bytes.
    """
    rows, x, x_stride, weights, starts, count, y, y_stride, ahead, pace = arguments
    kinds, *stored = cgutils.unpack_tuple(builder, weights)
    for kind in _cases(builder, kinds, range(len(jobs.BITS))):
        for height in _cases(builder, rows, range(1, TILE_ROWS + 1)):
            sums = [[_new_sum(builder) for _ in range(TILE_OUTPUTS)] for _ in range(height)]
            with _loop(builder, count, LANES) as (k, turn):
                _prefetch(builder, builder.add(ahead, builder.mul(turn, pace)))
                inputs = [_load(builder, _place(builder, x, row, x_stride, k), _VECTOR) for row in range(height)]
                for output, start in enumerate(cgutils.unpack_tuple(builder, starts)):
                    widened = _widened(builder, kind, stored, builder.add(start, k))
                    for row in range(height):
                        _add_product(builder, sums[row][output], inputs[row], widened)
            for row in range(height):
                place = _place(builder, y, row, y_stride, INT64(0))
                totals = _totals(builder, [builder.load(one) for one in sums[row]])
                _store(builder, place, builder.fadd(_load(builder, place, totals.type), totals))


@instruction(types.void(_WEIGHTS, WHOLE, WHOLE, FLOATS))
def widen(builder: Any, weights: Any, start: Any, count: Any, target: Any) -> None:
    """Writes `count` weights as floats."""
    kinds, *stored = cgutils.unpack_tuple(builder, weights)
    for kind in _cases(builder, kinds, range(len(jobs.BITS))):
        with _loop(builder, count, LANES) as (k, _):
            _store(builder, builder.gep(target, [k]), _widened(builder, kind, stored, builder.add(start, k)))


@instruction(types.void(WHOLE, FLOATS, WHOLE, FLOATS, WHOLE, FLOATS, WHOLE))
def mix_strips(builder: Any, *arguments: Any) -> None:
    """c[row] = the sum of a[row, k] * strips[k], over `count` strips, in their order."""
    rows, a, a_stride, strips, count, c, c_stride = arguments
    for height in _cases(builder, rows, range(1, TILE_QUERIES + 1)):
        sums = [[_new_sum(builder), _new_sum(builder)] for _ in range(height)]
        with _loop(builder, count, 1) as (k, _):
            strip = builder.gep(strips, [builder.mul(k, INT64(jobs.STRIP))])
            halves = [_load(builder, builder.gep(strip, [INT64(at)]), _VECTOR) for at in (0, LANES)]
            for row in range(height):
                factor = _repeated(builder, builder.load(_place(builder, a, row, a_stride, k)))
                for total, half in zip(sums[row], halves, strict=True):
                    _add_product(builder, total, factor, half)
        for row in range(height):
            for total, at in zip(sums[row], (0, LANES), strict=True):
                _store(builder, _place(builder, c, row, c_stride, INT64(at)), builder.load(total))


def _widened(builder: Any, kind: int, stored: Sequence[Any], at: Any) -> Any:
    """A vector of weights, from the place `at` on."""
    data, scales, shift, pairs = stored

    def as_stored(element: Any) -> Any:
        return _load(builder, pointer_to(builder, element, data, at), ir.VectorType(element, LANES))

    if kind == jobs.FLOAT32:
        return as_stored(FLOAT)
    if kind == jobs.FLOAT16:
        return builder.fpext(as_stored(HALF), _VECTOR)
    if kind == jobs.INT8:
        return builder.sitofp(as_stored(INT8), _VECTOR)
    if kind == jobs.BFLOAT16:  # the upper half of a float
        wide = builder.zext(as_stored(INT16), ir.VectorType(INT32, LANES))
        return builder.bitcast(builder.shl(wide, wide.type([16] * LANES)), _VECTOR)
    codes = pointer_to(builder, INT8, data, builder.lshr(at, INT64(1)))
    values = ir.VectorType(INT64, LANES // 2)(None)
    for number in range(LANES // 2):
        code = builder.zext(builder.load(builder.gep(codes, [INT64(number)])), INT64)
        values = builder.insert_element(values, builder.load(pointer_to(builder, INT64, pairs, code)), INT32(number))
    scale = builder.load(pointer_to(builder, FLOAT, scales, builder.lshr(at, shift)))
    return builder.fmul(builder.bitcast(values, _VECTOR), _repeated(builder, scale))


def _totals(builder: Any, vectors: list[Any]) -> Any:
    """The sum of each vector's lanes, side by side. Neighbours are added within groups of four, and then the groups."""
    evens = [group + at for group in range(0, LANES, 4) for at in (0, 2, LANES, LANES + 2)]
    while len(vectors) > 1:
        vectors = [
            builder.fadd(_picked(builder, a, b, evens), _picked(builder, a, b, [at + 1 for at in evens]))
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    (sums,) = vectors
    while (half := sums.type.count // 2) >= TILE_OUTPUTS:
        low, high = (_picked(builder, sums, sums, range(start, start + half)) for start in (0, half))
        sums = builder.fadd(low, high)
    return sums


def _cases(builder: Any, value: Any, cases: range) -> Iterator[int]:
    """What is written for each case runs only if the value is that case."""
    for case in cases:
        with builder.if_then(builder.icmp_signed("==", value, INT64(case))):
            yield case


def _loop(builder: Any, stop: Any, step: int) -> contextlib.AbstractContextManager:
    """It gives the index, and the number of the turn."""
    return cgutils.for_range_slice(builder, INT64(0), stop, INT64(step))


def _new_sum(builder: Any) -> Any:
    return cgutils.alloca_once_value(builder, _VECTOR(None))


def _add_product(builder: Any, total: Any, a: Any, b: Any) -> None:
    builder.store(call_llvm(builder, "fma", a, b, builder.load(total)), total)


def _place(builder: Any, matrix: Any, row: int, stride: Any, column: Any) -> Any:
    return builder.gep(matrix, [builder.add(builder.mul(INT64(row), stride), column)])


def _load(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def _store(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def _picked(builder: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(INT32, len(lanes))(list(lanes)))


def _repeated(builder: Any, value: Any) -> Any:
    alone = builder.insert_element(_VECTOR(None), value, INT32(0))
    return _picked(builder, alone, alone, [0] * LANES)


def _prefetch(builder: Any, address: Any) -> None:
    """It does no harm where there is no memory."""
    form = ir.FunctionType(ir.VoidType(), [INT8.as_pointer(), INT32, INT32, INT32])
    prefetch = cgutils.get_or_insert_function(builder.module, form, "llvm.prefetch.p0")
    to_read, keep_near, is_data = INT32(0), INT32(2), INT32(1)
    builder.call(prefetch, [builder.inttoptr(address, INT8.as_pointer()), to_read, keep_near, is_data])
