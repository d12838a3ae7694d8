"""What Numba's Python lacks: addresses, calls of C functions, and a few instructions."""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cftokens.backends.transformers.cpu.jobs import Job, Layer, Matrix, Piece

FLOAT, HALF = ir.FloatType(), ir.HalfType()
INT8, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOATS, WHOLE, REAL = types.CPointer(types.float32), types.int64, types.float32

#: For a function that only other kernels call. Nothing in it raises or allocates.
kernel: Any = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)


def instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes a kernel's function of one that is given LLVM's builder and the arguments, and emits the code."""

    def declare(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            result = emit(builder, *cgutils.unpack_tuple(builder, arguments[0]))
            return context.get_dummy_value() if result is None else result

        def typed(context: Any, *arguments: Any) -> Any:
            return signature.return_type(types.StarArgTuple.from_types(signature.args)), generate

        return intrinsic(typed)

    return declare


def call_llvm(builder: Any, name: str, *arguments: Any, **options: Any) -> Any:
    """One of LLVM's functions, whose arguments and result are all floats or all vectors of them."""
    kind = arguments[0].type
    suffix = f"v{kind.count}f32" if isinstance(kind, ir.VectorType) else "f32"
    form = ir.FunctionType(kind, [kind] * len(arguments))
    function = cgutils.get_or_insert_function(builder.module, form, f"llvm.{name}.{suffix}")
    return builder.call(function, arguments, **options)


def pointer_to(builder: Any, kind: Any, address: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, kind.as_pointer()), [index])


@instruction(FLOATS(WHOLE, WHOLE))
def floats(builder: Any, address: Any, start: Any) -> Any:
    """The floats at an address, from the number `start` on."""
    return pointer_to(builder, FLOAT, address, start)


@instruction(types.CPointer(types.int8)(WHOLE, WHOLE))
def integers(builder: Any, address: Any, start: Any) -> Any:
    return pointer_to(builder, INT8, address, start)


def _reader(structure: Any) -> Any:
    record = numba.from_dtype(np.dtype(structure))
    return instruction(record(WHOLE, WHOLE))(
        lambda builder, address, number: pointer_to(builder, ir.ArrayType(INT8, record.size), address, number)
    )


#: Each takes the address of an array of such structures, and a number.
job_at, layer_at, matrix_at, piece_at = map(_reader, (Job, Layer, Matrix, Piece))


@instruction(WHOLE(WHOLE))
def ask(builder: Any, function: Any) -> Any:
    """Calls the C function at an address, which gives an int."""
    return builder.sext(builder.call(builder.inttoptr(function, ir.FunctionType(INT32, []).as_pointer()), []), INT64)


@instruction(types.void(WHOLE))
def wait(builder: Any, barrier: Any) -> None:
    """For the other threads."""
    builder.call(builder.inttoptr(barrier, ir.FunctionType(ir.VoidType(), []).as_pointer()), [])


@instruction(REAL(REAL, REAL))
def summed(builder: Any, total: Any, value: Any) -> Any:
    """In a loop, the compiler may keep a sum in each lane. The order then follows from the loop's length alone."""
    return builder.fadd(total, value, flags=("reassoc", "nsz"))


@instruction(REAL(REAL, REAL))
def larger(builder: Any, a: Any, b: Any) -> Any:
    return call_llvm(builder, "maxnum", a, b, fastmath=("nnan", "nsz"))


@instruction(REAL(REAL))
def as_half(builder: Any, value: Any) -> Any:
    return builder.fpext(builder.fptrunc(value, HALF), FLOAT)


@instruction(REAL(REAL))
def exp(builder: Any, x: Any) -> Any:
    """2^n times e^r, where x = n ln 2 + r. The C library's cannot be vectorized."""
    vanishes = builder.fcmp_ordered("<", x, FLOAT(-80))
    x = builder.select(builder.fcmp_ordered(">", x, FLOAT(88)), FLOAT(88), x)
    # Adding this leaves no bits for a fraction, and puts the exponent of 2^n into the lowest ones.
    rounder = FLOAT(1.5 * 2**23 + 127)
    shifted = call_llvm(builder, "fma", x, FLOAT(1 / math.log(2)), rounder)
    n = builder.fsub(shifted, rounder)
    leading = float(np.float32(math.log(2)))
    r = call_llvm(builder, "fma", n, FLOAT(-leading), x)
    r = call_llvm(builder, "fma", n, FLOAT(leading - math.log(2)), r)
    series = FLOAT(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = call_llvm(builder, "fma", series, r, FLOAT(1 / math.factorial(power)))
    two_to_n = builder.bitcast(builder.shl(builder.bitcast(shifted, INT32), INT32(23)), FLOAT)
    return builder.select(vanishes, FLOAT(0), builder.fmul(series, two_to_n))
