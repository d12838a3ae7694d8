"""What Python tells the kernels. A field is a count, or the address of a tensor or of another of these."""

import ctypes
from typing import Any

from llvmlite import binding

_FEATURES = binding.get_host_cpu_features()
#: The floats in a vector. A matrix's inputs must be a multiple of it.
LANES = 16 if _FEATURES.get("avx512f") else 8
#: Every 64-bit Arm has what the kernels need. An x86 processor has had it since about 2013.
HAS_INSTRUCTIONS = all(_FEATURES.get(name, True) for name in ("avx2", "fma", "f16c"))

#: A product works on so many outputs and rows at once, which fills 16 registers.
TILE_OUTPUTS, TILE_ROWS = 4, 3
#: It sums at most so many inputs in one go, so that a tile's weights stay in the fastest cache.
MOST_INPUTS = 1024
#: Attention works on so many queries at once, and on strips of so many positions or values.
TILE_QUERIES, STRIP = 6, 2 * LANES

#: How weights are stored, and the bits of each.
FLOAT32, BFLOAT16, FLOAT16, INT8, CODED4 = range(5)
BITS = (32, 16, 16, 8, 4)

#: What a job is to do.
PRODUCT, NORM, LAYER = range(3)


def _fields(whole: str, real: str = "") -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in whole.split()] + [(name, ctypes.c_float) for name in real.split()]


class Matrix(ctypes.Structure):
    """`data` is [outputs, inputs], and `bias` may be 0.

    In 8 bits, `scales` has one for each output. In 4 bits it has one for each 2 ** `shift` weights, and `pairs` has
    the two values that each byte stands for.
    """

    _fields_ = _fields("kind data outputs inputs bias scales shift pairs", "threshold")


class Layer(ctypes.Structure):
    """Seven matrices, and the weights of its norms. The query's and the key's norms, and `window`, may be 0."""

    _fields_ = _fields(
        "number query key value output gate up down attention_norm mlp_norm query_norm key_norm"
        " heads key_heads head_size window",
        "scaling",
    )


class Piece(ctypes.Structure):
    """`count` tokens of one text, from its position `start` on. `first` is their place among the job's rows.

    `keys` is [layers, key heads, capacity / STRIP, head size, STRIP].
    `values` is [layers, key heads, head size / STRIP, capacity, STRIP].
    """

    _fields_ = _fields("first count start keys values capacity")


class Job(ctypes.Structure):
    """`x` has a row for each token. A product or a norm writes to `y`, and a layer changes `x`."""

    _fields_ = _fields(
        "task rows x y matrix norm width layer pieces piece_count cos sin"
        " hidden queries keys values mixed gates ups rounded largest"  # for the steps in between
        " scratch scratch_size"  # each thread has so many floats of its own
        " thread_number thread_count barrier",  # functions of OpenMP
        "epsilon",
    )
