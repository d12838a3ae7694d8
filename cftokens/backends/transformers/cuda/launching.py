"""Starting a Triton kernel. Triton works out anew for each call which build it needs, so that is remembered here."""

from typing import Any

import torch

_builds: dict[tuple, Any] = {}


def launch(kernel: Any, grid: tuple[int, int, int], varying: tuple, fixed: tuple) -> None:
    """The kernel takes `varying` and then `fixed`. It must not be specialized on a number among `varying`."""
    output = varying[0]
    key = kernel, output.device, *(_kind(one) for one in varying if isinstance(one, torch.Tensor) or one is None), fixed
    with torch.cuda.device_of(output):
        if (build := _builds.get(key)) is not None:
            build[grid](*varying, *fixed)
        else:  # a fused multiply-add rounds once where the reference rounds twice
            _builds[key] = kernel[grid](*varying, *fixed, enable_fp_fusion=False)


def _kind(tensor: torch.Tensor | None) -> tuple | None:
    """All that Triton asks of a tensor."""
    return None if tensor is None else (tensor.dtype, tensor.data_ptr() % 16 == 0)
