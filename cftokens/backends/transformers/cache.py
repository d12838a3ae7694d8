"""A key-value cache whose rows can be rolled back, replaced and copied, each on its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import cache_utils

_HEADROOM = 32
#: How far a sliding-window layer can be rolled back from the start of its last pass.
ROLLBACK = 64

#: A row to write, the row that it comes from, and how far it moves to the right.
Move = tuple[int, int, int]


class GrowingLayer(cache_utils.DynamicLayer):
    """Appends in place. With a `window` it keeps that much, and what a rollback can need. Else it forgets nothing."""

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, window: int | None = None, **_: Any) -> None:
        super().__init__()
        self.is_sliding, self._window = bool(window), window or 2**62
        self._stores: list[torch.Tensor] = []  # keys and values, each [rows, heads, columns, size] with room to spare
        self._first = self._length = 0  # the place of the stores' first column, and of the next one to write

    def get_seq_length(self) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        seen = min(self._length, self._window - 1)
        return seen + query_length, self._length - seen

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        count = keys.shape[2]
        self._resize(len(keys), self._length, count, (keys, values))
        self.keys.narrow(2, -count, count).copy_(keys)
        self.values.narrow(2, -count, count).copy_(values)
        return self.keys, self.values

    def rearrange(self, rows: int, length: int, moves: list[tuple["GrowingLayer", list[Move]]]) -> None:
        """Take this shape. The rows that no move writes stay as they are."""
        first = self._oldest(length)
        taken = [(own, layer._moved(own, first, capacity(length - first))) for layer, own in moves]
        if len(moves) == 1 and len(moves[0][1]) == rows:
            self._stores, self._first, taken = taken[0][1], first, []
        self._resize(rows, length, 0, taken[0][1] if taken else self._stores)
        for own, parts in taken:
            targets = on_device([target for target, _, _ in own], self.device)
            for store, part in zip(self._stores, parts, strict=True):
                store[targets, :, first - self._first : length - self._first] = part[:, :, : length - first]

    def _oldest(self, length: int) -> int:
        return max(length - self._window + 1 - ROLLBACK, 0)

    def _resize(self, rows: int, start: int, count: int, like: Sequence[torch.Tensor]) -> None:
        """Keep what lies before `start`, and make room for `count` more."""
        held, _, room, _ = self._stores[0].shape if self._stores else (0, 0, 0, 0)
        end, oldest = start + count, self._oldest(start)
        if not (rows <= held < 2 * rows and self._first <= oldest and end <= self._first + room):
            first = max(oldest - _HEADROOM, 0)
            make = torch.Tensor.new_zeros if self.is_sliding else torch.Tensor.new_empty
            stores = [make(part, (rows, part.shape[1], capacity(end - first), part.shape[3])) for part in like]
            low, high = max(first, self._first), min(start, self._length)
            for new, old in zip(stores, self._stores if low < high else (), strict=False):
                new[:held, :, low - first : high - first] = old[:rows, :, low - self._first : high - self._first]
            self._stores, self._first = stores, first
        keys, values = self._stores if len(self._stores[0]) == rows else (store[:rows] for store in self._stores)
        seen = min(start, self._window - 1)
        view = (2, start - seen - self._first, seen + count)
        self.keys, self.values, self._length = keys.narrow(*view), values.narrow(*view), end
        self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True

    def _moved(self, moves: list[Move], first: int, count: int) -> list[torch.Tensor]:
        """One gather of whole vectors. What a clamped column brings in lies under padding, or past the end."""
        _, rows, shifts = on_device(moves, self.device).T[:, :, None, None]
        columns = torch.arange(first - self._first, first - self._first + count, device=self.device) - shifts
        columns.clamp_(0, self._length - self._first - 1)
        parts = []
        for store in self._stores:
            _, heads, room, size = store.shape
            vectors = (rows * heads + torch.arange(heads, device=self.device)[:, None]) * room + columns
            parts.append(store.view(-1, size).index_select(0, vectors.flatten()).view(*vectors.shape, size))
        return parts


class Cache(cache_utils.Cache):
    #: Set while rows are padded. transformers then builds their mask without waiting for the device to look at it.
    is_compileable = False


def capacity(length: int) -> int:
    return length + max(_HEADROOM, length // 8)


def new_cache(windows: Sequence[int | None]) -> Any:
    """With no window, it has as many layers as the model turns out to fill."""
    if any(windows):
        return Cache(layers=[GrowingLayer(window) for window in windows])
    return Cache(layer_class_to_replicate=GrowingLayer)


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


def on_device(values: list, device: torch.device) -> torch.Tensor:
    """Only CUDA is done with the source by the time that an unblocking copy returns."""
    return torch.tensor(values).to(device, non_blocking=device.type == "cuda")


def attention_windows(network: Any) -> list[int | None] | None:
    """Each layer's window. None if the model's own cache has more than keys and values, such as a recurrent state."""
    if getattr(network, "_is_stateful", False) or not network._supports_default_dynamic_cache():
        return None
    layers = cache_utils.DynamicCache(config=network.config).layers
    # A dummy stands for a layer that reads another's keys and values.
    if not {type(layer).__name__ for layer in layers} <= {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}:
        return None
    return [getattr(layer, "sliding_window", None) for layer in layers]
