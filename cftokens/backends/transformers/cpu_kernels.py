"""Matrix products on a CPU, with weights packed once and float32 arithmetic."""

import functools
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from cftokens.backends.cores import use_no_helpers
from cftokens.backends.transformers import attention
from cftokens.backends.transformers.arithmetic import stored
from cftokens.backends.transformers.checks import KernelCheck, compare, sample
from cftokens.backends.transformers.layers import Kernel, joined_bias
from cftokens.backends.transformers.quantization import int8_kernel

#: A larger layer, such as the head, is packed in blocks of about so many weights. That bounds the memory of packing.
_BLOCK = 2**23
_ROWS_CHECKED_AT_ONCE = 1024
_MOST_THREADS = 4
_ROWS_SUMMED_ALIKE = 3


class Packer:
    """Packs layers in several threads, since FBGEMM uses only one. The threads and their buffers go with it."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS), initializer=use_no_helpers)
        self._buffers = _Buffers()

    def kernels(self, groups: list[list[Any]], threshold: float = 0) -> list[Kernel]:
        """For each group of layers of one kind, a product that gives their outputs side by side."""
        weights = [[_dense_weight(layer) for layer in layers] for layers in groups]
        # An 8-bit layer adds its bias later, after it has scaled the product of its integers.
        biases = [None if layers[0].weight.dtype == torch.int8 else joined_bias(layers) for layers in groups]
        packings = [self._submit(parts, bias) for parts, bias in zip(weights, biases, strict=True)]
        kernels = []
        for layers, parts, bias, blocks in zip(groups, weights, biases, packings, strict=True):
            kernel = _product([block.result() for block in blocks], parts, bias)
            if layers[0].weight.dtype == torch.int8:
                scales = torch.cat([layer.weight.SCB for layer in layers])
                kernel = int8_kernel(kernel, scales, joined_bias(layers), threshold)
            kernels.append(kernel)
        return kernels

    def _submit(self, parts: list[torch.Tensor], bias: torch.Tensor | None) -> list[Future[Kernel | None]]:
        if sum(part.numel() for part in parts) <= _BLOCK:
            return [self._threads.submit(_half_stored, parts, bias, self._buffers)]
        weight = _joined(parts)
        rows = max(_BLOCK // weight.shape[1] // _ROWS_CHECKED_AT_ONCE, 1) * _ROWS_CHECKED_AT_ONCE
        blocks = [slice(at, at + rows) for at in range(0, len(weight), rows)]
        return [
            self._threads.submit(_half_stored, [weight[block]], None if bias is None else bias[block], self._buffers)
            for block in blocks
        ]


class _Buffers(threading.local):
    """Each thread's scratch memory. Getting fresh pages from the system would take longer than the packing."""

    def get(self, name: str, rows: int, columns: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if name not in vars(self) or len(vars(self)[name]) < rows * columns:
            vars(self)[name] = torch.empty(max(rows * columns, _BLOCK), dtype=dtype)
        return vars(self)[name][: rows * columns].view(rows, columns)


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _dense_weight(layer: Any) -> torch.Tensor:
    """[outputs, inputs]. A 4-bit weight keeps its quantized values, and an 8-bit one its integers."""
    if isinstance(layer, Conv1D):
        return stored(layer.weight).T
    if state := getattr(layer.weight, "quant_state", None):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(layer.weight.data, state).float()
    return stored(layer.weight)


def _product(blocks: list[Kernel | None], parts: list[torch.Tensor], bias: torch.Tensor | None) -> Kernel:
    """The fastest product that this build of torch has, and that gives the stock result."""
    packed = [block for block in blocks if block]
    if len(packed) < len(blocks):
        weight = _joined(parts).float()
        return _blocked(weight, bias) if _is_amd() and has_onednn() else _transposed(weight, bias)
    if len(packed) == 1:
        return packed[0]
    return lambda x: torch.cat([block(x) for block in packed], -1)


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _is_amd() -> bool:
    """There, MKL's product of a few rows is half as fast as oneDNN's."""
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)
    return "AMD" in capabilities().get("cpu_name", "")


def _fits_half(weight: torch.Tensor, buffers: _Buffers) -> bool:
    """Whether float16 holds the weights to within float32's own rounding, as it does a 16-bit checkpoint's."""
    for part in weight.split(_ROWS_CHECKED_AT_ONCE):
        rows, columns = part.shape
        half = buffers.get("half", rows, columns, torch.float16).copy_(part)
        error = buffers.get("error", rows, columns).copy_(half).sub_(part)
        if not error.norm() <= 2**-24 * part.norm():
            return False
    return True


@torch.no_grad()
def _half_stored(parts: list[torch.Tensor], bias: torch.Tensor | None, buffers: _Buffers) -> Kernel | None:
    """FBGEMM reads half the bytes, and a row's result has the same bits in any batch. None if it cannot serve."""
    sizes = [len(part) for part in parts]
    weight = buffers.get("weight", sum(sizes), parts[0].shape[1])
    for place, part in zip(weight.split(sizes), parts, strict=True):
        place.copy_(part)
    if not _fits_half(weight, buffers):
        return None
    probe = torch.linspace(-1, 1, weight.shape[1])[None, None]
    expected = torch.nn.functional.linear(probe, weight, bias)
    try:
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        operator = torch.ops.quantized.linear_dynamic_fp16.default
        product = getattr(operator, "_op", operator)  # its Python wrapper costs as much as a small product
        found = product(probe, packed)
    except (AttributeError, RuntimeError):  # FBGEMM is not in every build
        return None
    if not (found - expected).norm() <= 1e-5 * expected.norm():
        return None
    if torch.equal(found, product(probe.repeat(1, _ROWS_SUMMED_ALIKE, 1), packed)[:, :1]):
        return lambda x: product(x, packed)
    return _padding_rows(lambda x: product(x, packed))


def _padding_rows(product: Kernel) -> Kernel:
    """With AVX2, FBGEMM sums in another order when one or two rows are left over. An invariant pass leaves none."""

    def padded(x: torch.Tensor) -> torch.Tensor:
        count = x.numel() // x.shape[-1]
        missing = -count % _ROWS_SUMMED_ALIKE
        if not (missing and attention.INVARIANT.get()):
            return product(x)
        rows = torch.constant_pad_nd(x.reshape(count, -1), (0, 0, 0, missing))
        return product(rows)[:count].view(*x.shape[:-1], -1)

    return padded


def _transposed(weight: torch.Tensor, bias: torch.Tensor | None) -> Kernel:
    """BLAS multiplies a few rows by weights stored [inputs, outputs] up to twice as fast."""
    transposed = weight.T.clone(memory_format=torch.contiguous_format).T
    blocked = functools.cache(lambda: _blocked(transposed, bias))
    return lambda x: blocked()(x) if attention.INVARIANT.get() else torch.nn.functional.linear(x, transposed, bias)


def _blocked(weight: torch.Tensor, bias: torch.Tensor | None) -> Kernel:
    """oneDNN gives a row the same bits in any batch of two or more."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)

    def product(x: torch.Tensor) -> torch.Tensor:
        if x.numel() == x.shape[-1] and attention.INVARIANT.get():
            return product(torch.cat([x, x]))[:1]
        return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")

    return product


def _check(device: torch.device) -> None:
    """fp16 holds the first weight and not the second, so they take different kernels."""
    x = sample(5, 320)
    for weight in (sample(96, 320).half(), sample(96, 320)):
        (kernel,) = Packer().kernels([[SimpleNamespace(weight=weight, bias=None)]])
        compare(kernel(x), x.double() @ weight.double().T, 1e-5)


CHECK = KernelCheck("product with packed weights", _check, "Set CFTOKENS_STOCK=1 to do without it.")
