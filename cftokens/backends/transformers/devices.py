"""Where a model goes, and whether it fits."""

import functools
import os
from typing import Any

import psutil
import torch

from cftokens.backends.transformers.tiny_model import FORWARD_PASS
from cftokens.base.errors import Error, InputError, warn


def placement(asked: str) -> dict[str, Any]:
    """Arguments for `from_pretrained`. A `device_map` of "auto" spreads the model over GPUs."""
    gpus = torch.cuda.device_count()
    if asked == "auto" and gpus and "LOCAL_RANK" in os.environ:  # one of several workers, which share the GPUs out
        rank, workers = int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", gpus))
        if (share := gpus // workers) < 2:
            return {"device_map": f"cuda:{rank % gpus}"}
        own = range(rank * share, (rank + 1) * share)
        return {"device_map": "auto", "max_memory": {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in own}}
    if asked == "auto" and gpus:
        return {"device_map": "auto"}
    if asked == "auto":
        return {"device_map": "mps" if torch.backends.mps.is_available() and _can_choose_mps() else "cpu"}
    present = device_names()
    if gpus:
        present.append("cuda")
    if str(asked) not in present:
        raise InputError(f"There is no device {asked} here. Set --device to one of auto, {', '.join(present)}.")
    if str(asked) == "mps" and (fault := _mps_fault()):
        warn(f"On mps, the {FORWARD_PASS.name} {fault}. Its tokens may be wrong: consider --device cpu.")
    return {"device_map": str(asked)}


def device_names() -> list[str]:
    names = ["cpu"]
    if torch.backends.mps.is_available():
        names.append("mps")
    return names + [f"cuda:{number}" for number in range(torch.cuda.device_count())]


def _can_choose_mps() -> bool:
    if fault := _mps_fault():
        warn(f"On mps, the {FORWARD_PASS.name} {fault}. The CPU is used instead.")
    return not fault


@functools.cache
def _mps_fault() -> str | None:
    return FORWARD_PASS.fault(torch.device("mps"))


def would_offload(place: dict[str, Any], needed: float) -> bool:
    """Whether so many bytes of weights are more than the GPUs have free. accelerate keeps about a tenth in reserve."""
    if place["device_map"] != "auto":
        return False
    gpus = place.get("max_memory") or range(torch.cuda.device_count())
    return needed > 0.9 * sum(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)


def check_fits(label: str, needed: float, remedy: str) -> None:
    """The system kills a process that outgrows memory, and then nobody can say why."""
    if needed > (free := psutil.virtual_memory().available):
        raise Error(f"{label} needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free. {remedy}")
