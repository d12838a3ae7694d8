"""Causal attention. Each text has a cache of its own, so nothing is padded."""

from typing import Any

from numpy import float32

from cftokens.backends.transformers.cpu.jobs import STRIP, TILE_QUERIES
from cftokens.backends.transformers.cpu.kernels.primitives import ask, exp, floats, kernel, larger, piece_at, summed
from cftokens.backends.transformers.cpu.kernels.product import own_scratch
from cftokens.backends.transformers.cpu.kernels.tiles import mix_strips


@kernel
def _cache_of(layer: Any, piece: Any, key_head: int) -> tuple[int, int]:
    """The addresses of one head's keys and values."""
    before = 4 * (layer.number * layer.key_heads + key_head) * piece.capacity
    padded_size = -(-layer.head_size // STRIP) * STRIP
    return piece.keys + before * layer.head_size, piece.values + before * padded_size


@kernel
def remember(layer: Any, piece: Any, key_head: int, position: int, key: Any, value: Any) -> None:
    size = layer.head_size
    keys, values = _cache_of(layer, piece, key_head)
    own_keys = floats(keys, position // STRIP * size * STRIP + position % STRIP)
    for at in range(size):
        own_keys[at * STRIP] = key[at]
    for start in range(0, size, STRIP):
        strip = floats(values, start * piece.capacity + position * STRIP)
        for at in range(min(STRIP, size - start)):
            strip[at] = value[start + at]


@kernel
def attend(job: Any, layer: Any) -> None:
    """From `job.queries` to `job.mixed`. The threads take turns at the tiles."""
    thread, threads, turn = ask(job.thread_number), ask(job.thread_count), 0
    for number in range(job.piece_count):
        piece = piece_at(job.pieces, number)
        queries = piece.count * (layer.heads // layer.key_heads)
        for key_head in range(layer.key_heads):
            for first in range(0, queries, TILE_QUERIES):
                if turn % threads == thread:
                    _attend_tile(job, layer, piece, key_head, first, min(TILE_QUERIES, queries - first))
                turn += 1


@kernel
def _query(layer: Any, piece: Any, key_head: int, number: int) -> tuple[int, int, int]:
    """A key head's queries count by token, and then by head. Where one lies, and the range of positions it sees."""
    group = layer.heads // layer.key_heads
    token, head = number // group, key_head * group + number % group
    end = piece.start + token + 1
    start = max(end - layer.window, 0) if layer.window else 0
    return ((piece.first + token) * layer.heads + head) * layer.head_size, start, end


@kernel
def _attend_tile(job: Any, layer: Any, piece: Any, key_head: int, first: int, rows: int) -> None:
    """A position that a query does not see gets the weight 0, which leaves every bit of its sums as it is."""
    size, capacity = layer.head_size, piece.capacity
    keys, values = _cache_of(layer, piece, key_head)
    low, high = _query(layer, piece, key_head, first)[1], _query(layer, piece, key_head, first + rows - 1)[2]
    scores = own_scratch(job)
    strips = scores + 4 * TILE_QUERIES * capacity
    queries = strips + 4 * TILE_QUERIES * STRIP

    for row in range(rows):
        query, copy = floats(job.queries, _query(layer, piece, key_head, first + row)[0]), floats(queries, row * size)
        for at in range(size):
            copy[at] = query[at] * layer.scaling
    for position in range(low // STRIP * STRIP, high, STRIP):
        own_keys = floats(keys, position * size)
        mix_strips(rows, floats(queries, 0), size, own_keys, size, floats(scores, position), capacity)

    for row in range(rows):
        _, start, end = _query(layer, piece, key_head, first + row)
        _softmax(floats(scores, row * capacity + start), end - start)
        own = floats(scores, row * capacity)
        for position in range(low, start):
            own[position] = 0
        for position in range(end, high):
            own[position] = 0

    for start in range(0, size, STRIP):
        own_values = floats(values, start * capacity + low * STRIP)
        mix_strips(rows, floats(scores, low), capacity, own_values, high - low, floats(strips, 0), STRIP)
        for row in range(rows):
            mixed = floats(job.mixed, _query(layer, piece, key_head, first + row)[0] + start)
            for at in range(min(STRIP, size - start)):
                mixed[at] = floats(strips, row * STRIP)[at]


@kernel
def _softmax(scores: Any, count: int) -> None:
    top, total = scores[0], float32(0)
    for at in range(count):
        top = larger(top, scores[at])
    for at in range(count):
        weight = exp(scores[at] - top)
        scores[at] = weight
        total = summed(total, weight)
    factor = float32(1) / total
    for at in range(count):
        scores[at] *= factor
