"""A key-value cache whose rows can be rolled back, replaced and copied, each on its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import cache_utils

_HEADROOM = 32

#: A row to write, the row that it comes from, and how far it moves to the right.
Move = tuple[int, int, int]


class GrowingLayer(cache_utils.DynamicLayer):
    """Appends in place, and forgets nothing.

    Sliding-window layers use it too: their masks hide the old positions, and a rollback may need them.
    """

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, **_: Any) -> None:
        super().__init__()
        self._stores: list[torch.Tensor] = []  # keys and values, each [rows, heads, positions, size] with room to spare
        self._length = 0

    def get_seq_length(self) -> int:
        return self._length

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        start, count = self._length, keys.shape[2]
        self._resize(len(keys), start + count, (keys, values))
        self.keys.narrow(2, start, count).copy_(keys)
        self.values.narrow(2, start, count).copy_(values)
        return self.keys, self.values

    def rearrange(self, rows: int, length: int, moves: list[tuple["GrowingLayer", list[Move]]]) -> None:
        """Take this shape. The rows that no move writes stay as they are."""
        taken = [(own, [_moved(store, layer._length, own, length) for store in layer._stores]) for layer, own in moves]
        if len(moves) == 1 and len(moves[0][1]) == rows:
            self._stores, taken = taken[0][1], []
        self._resize(rows, length, taken[0][1] if taken else self._stores)
        for own, parts in taken:
            targets = on_device([target for target, _, _ in own], self.device)
            self.keys[targets], self.values[targets] = (part[:, :, :length] for part in parts)

    def _resize(self, rows: int, length: int, like: Sequence[torch.Tensor]) -> None:
        held, _, room, _ = self._stores[0].shape if self._stores else (0, 0, 0, 0)
        if not (rows <= held < 2 * rows and length <= room):
            stores = [part.new_empty(rows, part.shape[1], capacity(length), part.shape[3]) for part in like]
            kept = slice(min(rows, held)), slice(None), slice(min(length, self._length))
            for new, old in zip(stores, self._stores, strict=False):
                new[kept] = old[kept]
            self._stores = stores
        keys, values = self._stores if len(self._stores[0]) == rows else (store[:rows] for store in self._stores)
        self.keys, self.values, self._length = keys.narrow(2, 0, length), values.narrow(2, 0, length), length
        self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True


def capacity(length: int) -> int:
    return length + max(_HEADROOM, length // 8)


def rearrange(cache: Any, rows: int, length: int, moves: Mapping[Any, list[Move]]) -> None:
    """Give a cache this shape, with rows moved in from the caches in `moves`, of which it may be one."""
    layers = _layers(cache)
    if not moves and (len(layers[0].keys), layers[0].get_seq_length()) == (rows, length):
        return
    while len(layers) < max(map(len, map(_layers, moves)), default=0):
        layers.append(GrowingLayer())
    for number, layer in enumerate(layers):
        sources = [(_layers(source)[number], own) for source, own in moves.items()]
        if (sources[0][0] if sources else layer).is_initialized:
            layer.rearrange(rows, length, sources)


def _layers(cache: Any) -> list[GrowingLayer]:
    return getattr(cache, "self_attention_cache", cache).layers


def _moved(store: torch.Tensor, used: int, moves: list[Move], length: int) -> torch.Tensor:
    """One gather of whole vectors. What a clamped position brings in lies under padding, or past the end."""
    _, heads, room, size = store.shape
    _, rows, offsets = on_device(moves, store.device).T[:, :, None, None]
    columns = (torch.arange(capacity(length), device=store.device) - offsets).clamp_(0, used - 1)
    vectors = (rows * heads + torch.arange(heads, device=store.device)[:, None]) * room + columns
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
