"""A linear layer of torch or of bitsandbytes, computed by our product. It reads the layer's own weights."""

import ctypes
import math
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from cftokens.backends.transformers.arithmetic import stored
from cftokens.backends.transformers.checks import KernelCheck, Mismatch, compare, sample
from cftokens.backends.transformers.cpu import jobs
from cftokens.backends.transformers.cpu.team import Team, empty
from cftokens.backends.transformers.quantization import bits_of

_KINDS = {
    torch.float32: jobs.FLOAT32,
    torch.bfloat16: jobs.BFLOAT16,
    torch.float16: jobs.FLOAT16,
    torch.int8: jobs.INT8,
}


def fits(layer: Any) -> bool:
    """Whether our product can compute this linear layer."""
    inputs = layer.nx if isinstance(layer, Conv1D) else layer.in_features
    if bits_of(layer) == 4:  # some old traces have these values rounded to 16 bits
        return inputs % jobs.LANES == 0 and layer.weight.quant_state.dtype == torch.float32
    return inputs % jobs.LANES == 0 and stored(layer.weight).dtype in _KINDS


class Linear:
    def __init__(self, layer: Any, threshold: float = 0) -> None:
        weight = stored(layer.weight).T if isinstance(layer, Conv1D) else stored(layer.weight)
        #: The kernels know these only by their addresses.
        self._held: list[torch.Tensor] = []
        self.matrix = matrix = jobs.Matrix(data=self._hold(weight), threshold=threshold or math.inf)
        self.address = ctypes.addressof(matrix)
        if layer.bias is not None:
            matrix.bias = self._hold(stored(layer.bias).float())
        if bits_of(layer) == 4:
            self._describe_4bit(layer.weight.quant_state)
            return
        matrix.kind = _KINDS[weight.dtype]
        matrix.outputs, matrix.inputs = weight.shape
        if weight.dtype == torch.int8:
            matrix.scales = self._hold(layer.weight.SCB.float())

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        inputs, outputs = self.matrix.inputs, self.matrix.outputs
        if x.shape[-1] != inputs:
            raise RuntimeError(f"a layer of {inputs} inputs was given {x.shape[-1]}")
        x = x.float().contiguous()
        y = empty(*x.shape[:-1], outputs + -outputs % jobs.TILE_OUTPUTS)
        rows = x.numel() // inputs
        job = jobs.Job(task=jobs.PRODUCT, rows=rows, x=x.data_ptr(), y=y.data_ptr(), matrix=self.address)
        if self.matrix.kind == jobs.INT8:
            rounded, largest = empty(rows, inputs), empty(rows)
            job.rounded, job.largest = rounded.data_ptr(), largest.data_ptr()
        if rows:
            Team(job).run()
        return y[..., :outputs].contiguous() if outputs % jobs.TILE_OUTPUTS else y

    def _hold(self, tensor: torch.Tensor) -> int:
        self._held.append(tensor.contiguous())
        return self._held[-1].data_ptr()

    def _describe_4bit(self, state: Any) -> None:
        from bitsandbytes.functional import dequantize_blockwise

        matrix = self.matrix
        matrix.kind, matrix.shift = jobs.CODED4, state.blocksize.bit_length() - 1
        matrix.outputs, matrix.inputs = state.shape
        scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        matrix.scales = self._hold(scales.float())
        matrix.pairs = self._hold(torch.cartesian_prod(state.code.float(), state.code.float()))


def _check(device: torch.device) -> None:
    """Few rows and many take different loops."""
    x = sample(9, 1088)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        layer = nn.Linear(1088, 22, bias=False, device="meta")
        layer.weight = nn.Parameter(sample(22, 1088).to(dtype), requires_grad=False)
        linear = Linear(layer)
        compare(linear(x), x.double() @ layer.weight.double().T, 1e-5)
        if not torch.equal(linear(x)[-1:], linear(x[-1:])):
            raise Mismatch("gives a row other results in another batch")


CHECK = KernelCheck("compiled product", _check, "Models run on transformers' own code instead, which is slower.")
