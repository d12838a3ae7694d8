"""Where a model goes, and whether it fits."""

import os
from typing import Any

import psutil
import torch

from cftokens.core.errors import Error, InputError


def placement(asked: str) -> dict[str, Any]:
    """Arguments for `from_pretrained`. A `device_map` of "auto" spreads the model over GPUs."""
    gpus = torch.cuda.device_count()
    if asked == "auto" and gpus and "LOCAL_RANK" in os.environ:  # one of several workers, which share the GPUs out
        rank, workers = int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", gpus))
        if (share := gpus // workers) < 2:
            return {"device_map": f"cuda:{rank % gpus}"}
        own = range(rank * share, (rank + 1) * share)
        return {"device_map": "auto", "max_memory": {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in own}}
    if asked == "auto":
        return {"device_map": "auto" if gpus else "mps" if torch.backends.mps.is_available() else "cpu"}
    present = ["cpu", *["mps"] * torch.backends.mps.is_available(), *["cuda"] * bool(gpus)]
    present += [f"cuda:{number}" for number in range(gpus)]
    if str(asked) not in present:
        raise InputError(f"There is no device {asked} here. Set --device to one of auto, {', '.join(present)}.")
    return {"device_map": str(asked)}


def check_fits(label: str, needed: float, remedy: str) -> None:
    """The system kills a process that outgrows memory, and then nobody can say why."""
    if needed > (free := psutil.virtual_memory().available):
        raise Error(f"{label} needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free. {remedy}")
