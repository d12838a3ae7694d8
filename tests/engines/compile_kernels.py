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
from triton.compiler import CompiledKernel

from cftokens.backends.transformers.cuda import attention_kernels, kernels, launching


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
    query, key = torch.ones(2, 8, 128), torch.ones(2, 2, 300, 128)
    for mask in (None, torch.ones(2, 300)):
        yield f"attention, mask {mask is not None}", attention_kernels.step_attention, (query, key, key, mask, 0.1)


def pretend_driver(capability, launches):
    """Each launch adds its build, and what the GPU's driver would be given, to the list."""

    def load(build):
        def run(*given):
            launches.append((build, [one.shape if isinstance(one, torch.Tensor) else one for one in given]))

        build._run = run

    CompiledKernel._init_handles = load
    CompiledKernel.run = property(lambda build: load(build) or build._run)
    CompiledKernel.launch_metadata = lambda *_: None
    launching._builds.clear()
    driver = SimpleNamespace(
        get_current_device=functools.partial(int, capability),
        get_current_stream=lambda device: 0,
        get_current_target=functools.partial(GPUTarget, "cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)


def main():
    launches = []
    for capability in map(int, sys.argv[1:]):
        pretend_driver(capability, launches)
        for name, launch, arguments in variants():
            launching._builds.clear()
            launch(*arguments)  # through Triton, and then through what we remember
            launch(*arguments)
            half = len(launches) // 2
            for (build, given), again in zip(launches[:half], launches[half:], strict=True):
                found = {"name": name, "kernel": build.name, "capability": capability, "ptx": build.asm["ptx"]}
                found |= {"shared": build.metadata.shared, "launches_alike": (build, given) == again}
                print(json.dumps(found), flush=True)
            launches.clear()


if __name__ == "__main__":
    main()
