"""A key-value cache that can be rolled back exactly, by a different amount in each row."""

from typing import Any

import torch
from transformers import cache_utils

_HEADROOM = 32


class GrowingLayer(cache_utils.DynamicLayer):
    """Appends in place, and forgets nothing.

    Sliding-window layers use it too: their masks hide the old positions, and a rollback may need them.
    """

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, **_: Any) -> None:
        super().__init__()
        self._stores: list[torch.Tensor] = []
        self._length = 0

    def get_seq_length(self) -> int:
        return self._length

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        start, count = self._length, keys.shape[2]
        if not start:
            self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True
            self._stores = [_with_room(keys), _with_room(values)]
        else:
            if start + count > self._stores[0].shape[2]:
                self._stores = [_with_room(old, count) for old in (self.keys, self.values)]
            self._stores[0].narrow(2, start, count).copy_(keys)
            self._stores[1].narrow(2, start, count).copy_(values)
        self.cut(start + count)
        return self.keys, self.values

    def cut(self, length: int) -> None:
        if self._stores:
            self.keys, self.values = self._stores[0].narrow(2, 0, length), self._stores[1].narrow(2, 0, length)
            self._length = length

    def rearrange(self, sources: list[int], shifts: list[int], length: int) -> None:
        """Row i becomes row `sources[i]`, moved right by `shifts[i]` and cut to `length`."""
        if self._stores:
            self._stores = [_moved(store, self._length, sources, shifts, length) for store in self._stores]
            self.cut(length)


def _capacity(length: int) -> int:
    return length + max(_HEADROOM, length // 8)


def _with_room(states: torch.Tensor, more: int = 0) -> torch.Tensor:
    rows, heads, length, size = states.shape
    store = states.new_empty(rows, heads, _capacity(length + more), size)
    store[:, :, :length] = states
    return store


def _moved(store: torch.Tensor, used: int, sources: list[int], shifts: list[int], length: int) -> torch.Tensor:
    """One gather of whole vectors. What a clamped position brings in lies under padding, or past the end."""
    _, heads, capacity, size = store.shape
    rows, offsets = (on_device(values, store.device)[:, None, None] for values in (sources, shifts))
    columns = (torch.arange(_capacity(length), device=store.device) - offsets).clamp_(0, max(used - 1, 0))
    vectors = (rows * heads + torch.arange(heads, device=store.device)[:, None]) * capacity + columns
    return store.view(-1, size).index_select(0, vectors.flatten()).view(*vectors.shape, size)


def on_device(values: list, device: torch.device) -> torch.Tensor:
    """Only CUDA is done with the source by the time that an unblocking copy returns."""
    return torch.tensor(values).to(device, non_blocking=device.type == "cuda")


def new_cache() -> Any:
    return cache_utils.Cache(layer_class_to_replicate=GrowingLayer)


def holds_only_attention(network: Any) -> bool:
    """Whether the model's own cache is keys and values alone. A recurrent state cannot be rolled back."""
    if getattr(network, "_is_stateful", False) or not network._supports_default_dynamic_cache():
        return False
    plain = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
    return all(type(layer) in plain for layer in cache_utils.DynamicCache(config=network.config).layers)
