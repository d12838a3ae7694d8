"""Keeping float32 products in float32.

Training scripts often let torch round the inputs of such products to TF32 or bf16. The setting is the whole process's,
and it would make a token depend on its batch. So it is suspended during our passes.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    overall = _overall_precision()
    by_backend = [(backend, backend.fp32_precision) for backend in _backends()]
    if overall == "highest" and all(precision in ("none", "ieee") for _, precision in by_backend):
        yield
        return
    torch.set_float32_matmul_precision("highest")  # it sets those of the backends too
    try:
        yield
    finally:
        if overall:
            torch.set_float32_matmul_precision(overall)
        for backend, precision in by_backend:
            backend.fp32_precision = "none"  # which follows its parent's setting, as it may have done before
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


def _overall_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # torch refuses to answer once a backend has been given a setting of its own
        return None


def _backends() -> list[Any]:
    """Since torch 2.9, each has a setting of its own."""
    mkldnn = getattr(torch.backends.mkldnn, "matmul", None)
    return [torch.backends.cuda.matmul, mkldnn] if mkldnn else []
