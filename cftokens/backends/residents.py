"""Models that stay loaded together, for work that goes back and forth between them."""

import os
from collections.abc import Hashable

import psutil
import torch

from cftokens.backends.protocol import Model

#: The rest of the memory is left for the caches of a batch.
_MOST_SHARE = 0.8


class Residents:
    """A model is alone in memory the first time, which shows how much it takes. After that, those that fit stay."""

    def __init__(self) -> None:
        #: Each model in memory, and the keys that the pool knows it by.
        self._loaded: dict[Model, set[Hashable]] = {}
        self._shares: dict[Hashable, float] = {}

    @property
    def count(self) -> int:
        return len(self._loaded)

    def keep(self, model: Model, *keys: Hashable) -> None:
        self._loaded.setdefault(model, set()).update(keys)

    def make_room(self, key: Hashable) -> None:
        """Let go of the loaded models, unless the one that is about to be loaded fits beside them."""
        taken = sum(self._share_of(model) for model in self._loaded)
        if taken + self._shares.get(key, 1) > _MOST_SHARE:
            self._loaded.clear()

    def _share_of(self, model: Model) -> float:
        keys = self._loaded[model]
        known = [self._shares[key] for key in keys if key in self._shares]
        share = known[0] if known else memory_share(model)
        self._shares.update(dict.fromkeys(keys, share))
        return share


def memory_share(model: Model) -> float:
    """The share of this process's memory that is taken while the model is the only one loaded."""
    if model.reserved_share is not None:
        return model.reserved_share
    if model.info.device == "cpu":
        return _host_share()
    if model.info.device == "cuda":
        return max(_gpu_share(gpu) for gpu in range(torch.cuda.device_count()))
    if model.info.device == "mps":
        return torch.mps.current_allocated_memory() / torch.mps.recommended_max_memory()
    return 1  # llama.cpp does not say how full its GPU is


def _host_share() -> float:
    """Several workers on one machine each hold their own copy."""
    held = psutil.Process().memory_info().rss * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    memory = psutil.virtual_memory()
    return held / min(held + memory.available, memory.total)


def _gpu_share(gpu: int) -> float:
    held = torch.cuda.memory_allocated(gpu)
    if not held:
        return 0  # asking for its free memory would start CUDA on another worker's GPU
    free, _ = torch.cuda.mem_get_info(gpu)
    return held / (free + torch.cuda.memory_reserved(gpu))
