"""One layer of a Llama, and of the families that are built like it."""

from typing import Any

import numpy as np
from numpy import float32

from cftokens.backends.transformers.cpu.jobs import LAYER, NORM
from cftokens.backends.transformers.cpu.kernels.attention import attend, remember
from cftokens.backends.transformers.cpu.kernels.primitives import (
    exp,
    floats,
    job_at,
    kernel,
    layer_at,
    matrix_at,
    piece_at,
    summed,
    wait,
)
from cftokens.backends.transformers.cpu.kernels.product import product, share


@kernel
def work(address: int) -> None:
    """One thread's part of a job."""
    job = job_at(address, 0)
    if job.task == LAYER:
        _layer(job, layer_at(job.layer, 0))
    elif job.task == NORM:
        _norm_rows(job, job.norm, job.y)
    else:
        product(job, job.matrix, job.x, job.y)


@kernel
def _layer(job: Any, layer: Any) -> None:
    _norm_rows(job, layer.attention_norm, job.hidden)
    wait(job.barrier)
    product(job, layer.query, job.hidden, job.queries)
    product(job, layer.key, job.hidden, job.keys)
    product(job, layer.value, job.hidden, job.values)
    wait(job.barrier)
    _rotate_and_remember(job, layer)
    wait(job.barrier)
    attend(job, layer)
    wait(job.barrier)
    product(job, layer.output, job.mixed, job.hidden)
    wait(job.barrier)
    _add_hidden(job)

    _norm_rows(job, layer.mlp_norm, job.hidden)
    wait(job.barrier)
    product(job, layer.gate, job.hidden, job.gates)
    product(job, layer.up, job.hidden, job.ups)
    wait(job.barrier)
    _gate(job, matrix_at(layer.up, 0).outputs)
    wait(job.barrier)
    product(job, layer.down, job.ups, job.hidden)
    wait(job.barrier)
    _add_hidden(job)


@kernel
def _norm_rows(job: Any, weights: int, y: int) -> None:
    low, high = share(job, job.rows)
    for row in range(low, high):
        _norm(floats(job.x, row * job.width), floats(weights, 0), job.width, job.epsilon, floats(y, row * job.width))


@kernel
def _norm(x: Any, weights: Any, size: int, epsilon: Any, y: Any) -> None:
    squares = float32(0)
    for at in range(size):
        squares = summed(squares, x[at] * x[at])
    factor = float32(1) / np.sqrt(squares / float32(size) + epsilon)
    for at in range(size):
        y[at] = x[at] * factor * weights[at]


@kernel
def _add_hidden(job: Any) -> None:
    """A thread has the same rows here as in the norm that follows, so it need not wait between them."""
    low, high = share(job, job.rows)
    x, hidden = floats(job.x, 0), floats(job.hidden, 0)
    for at in range(low * job.width, high * job.width):
        x[at] += hidden[at]


@kernel
def _gate(job: Any, size: int) -> None:
    low, high = share(job, job.rows * size)
    gates, ups = floats(job.gates, 0), floats(job.ups, 0)
    for at in range(low, high):
        ups[at] *= gates[at] / (float32(1) + exp(-gates[at]))


@kernel
def _rotate_and_remember(job: Any, layer: Any) -> None:
    low, high = share(job, job.rows)
    size = layer.head_size
    for number in range(job.piece_count):
        piece = piece_at(job.pieces, number)
        for row in range(max(low, piece.first), min(high, piece.first + piece.count)):
            position = piece.start + row - piece.first
            for head in range(layer.heads):
                _rotate(job, floats(job.queries, (row * layer.heads + head) * size), size, layer.query_norm, position)
            for head in range(layer.key_heads):
                at = (row * layer.key_heads + head) * size
                _rotate(job, floats(job.keys, at), size, layer.key_norm, position)
                remember(layer, piece, head, position, floats(job.keys, at), floats(job.values, at))


@kernel
def _rotate(job: Any, head: Any, size: int, norm: int, position: int) -> None:
    if norm:
        _norm(head, floats(norm, 0), size, job.epsilon, head)
    half = size // 2
    cos, sin = floats(job.cos, position * half), floats(job.sin, position * half)
    for at in range(half):
        a, b = head[at], head[half + at]
        head[at] = a * cos[at] - b * sin[at]
        head[half + at] = b * cos[at] + a * sin[at]
