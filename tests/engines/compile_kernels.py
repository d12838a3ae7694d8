"""Compiles our Triton kernels for GPUs that are not there, and prints each variant's PTX as a line of JSON.

    python tests/engines/compile_kernels.py 80 90

The real launch code is called, so the variants are those that a GPU would get. Triton's interpreter must be off.
"""

import functools
import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from cftokens.backends.transformers.cuda import kernels


def variants():
    weight, bias = torch.ones(256, 512), torch.ones(256)
    for rows in (1, 130):
        x = torch.ones(rows, 512)
        yield f"bf16, {rows} rows", kernels.linear, (x, weight.bfloat16(), None)
        yield f"8-bit, {rows} rows", kernels.int8_linear, (x, weight.char(), bias, bias, 6.0)
    x = torch.ones(1, 512)
    yield "fp16 with a bias", kernels.linear, (x, weight.half(), bias)
    yield "bf16 stored transposed", kernels.linear, (x, weight.bfloat16().T.contiguous().T, None)
    yield "8-bit without outliers", kernels.int8_linear, (x, weight.char(), bias, None, 0.0)


def main():
    compiled = []
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda *given, warmup, **named: compiled.append(run(*given, warmup=True, **named))
    for capability in map(int, sys.argv[1:]):
        driver = SimpleNamespace(
            get_current_device=functools.partial(int, capability),
            get_current_stream=lambda device: 0,
            get_current_target=functools.partial(GPUTarget, "cuda", capability, 32),
        )
        triton.runtime.driver.set_active(driver)
        for name, launch, arguments in variants():
            launch(*arguments)
            (kernel,) = compiled
            compiled.clear()
            found = {"name": name, "capability": capability, "shared": kernel.metadata.shared, "ptx": kernel.asm["ptx"]}
            print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
