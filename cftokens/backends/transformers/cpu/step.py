"""A whole pass of a Llama, a Mistral, or a Qwen 2 or 3, without transformers' code. Its rows are tokens."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from cftokens.backends.cores import fit_threads
from cftokens.backends.protocol import Directions, Tokens
from cftokens.backends.transformers.arithmetic import stored
from cftokens.backends.transformers.cache import capacity
from cftokens.backends.transformers.cpu import jobs
from cftokens.backends.transformers.cpu.jobs import STRIP
from cftokens.backends.transformers.cpu.linear import Linear
from cftokens.backends.transformers.cpu.team import Team, empty
from cftokens.backends.transformers.precision import full_float32

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_POSITIONS_AT_ONCE = 256


class TextCache:
    """One text's keys and values, laid out as `jobs.Piece` says."""

    def __init__(self, layers: int, key_heads: int, head_size: int) -> None:
        self._shape = layers, key_heads, head_size
        self.tokens: Tokens = []
        self.capacity = 0
        self.keys, self.values = self._arrays(0)

    def go_on_from(self, source: "TextCache", shared: int, length: int) -> None:
        """Hold the first `shared` tokens of `source`, which may be this cache, and make room for `length`."""
        tokens = source.tokens[:shared]
        if source is not self or length > self.capacity:
            room = -(-capacity(length) // STRIP) * STRIP
            keys, values = self._arrays(room)
            strips = -(-shared // STRIP)
            keys[:, :, :strips] = source.keys[:, :, :strips]
            values[:, :, :, :shared] = source.values[:, :, :, :shared]
            self.keys, self.values, self.capacity = keys, values, room
        self.tokens = tokens

    def _arrays(self, room: int) -> tuple[np.ndarray, np.ndarray]:
        layers, heads, size = self._shape
        return _zeros(layers, heads, room // STRIP, size, STRIP), _zeros(layers, heads, -(-size // STRIP), room, STRIP)


def _zeros(*shape: int) -> np.ndarray:
    """Each strip begins a line of the processor's cache. The system gives the pages only as they are written."""
    count = int(np.prod(shape))
    spare = np.zeros(count + 16, np.float32)
    start = -spare.ctypes.data % 64 // 4
    return spare[start : start + count].reshape(shape)


class Stretch(NamedTuple):
    """Tokens that follow those of a cache. Logits are wanted after the `last` final ones."""

    cache: TextCache
    tokens: Tokens
    last: int


class Step:
    def __init__(self, model: Any, linears: Mapping[Any, Linear], windows: Sequence[int | None]) -> None:
        body = model.model
        self._config, self._rotary = model.config, body.rotary_emb
        self._embeddings = stored(body.embed_tokens.weight)
        self._linears, self._head = linears, linears[model.lm_head]
        self._norms: list[torch.Tensor] = []
        self._final_norm = self._norm(body.norm)
        self._layers = [self._layer(number, block, windows[number]) for number, block in enumerate(body.layers)]
        self._cos = self._sin = empty(0, self._layers[0].head_size // 2)

    def new_cache(self) -> TextCache:
        return TextCache(len(self._layers), self._layers[0].key_heads, self._layers[0].head_size)

    def logits(self, stretches: Sequence[Stretch], directions: Directions) -> torch.Tensor:
        """[sum of `last`, width]. Each cache gains its stretch's tokens."""
        fit_threads()
        pieces, tokens, wanted = [], list[int](), list[int]()
        for cache, own, last in stretches:
            assert len(cache.tokens) + len(own) <= cache.capacity
            addresses = cache.keys.ctypes.data, cache.values.ctypes.data
            pieces.append(jobs.Piece(len(tokens), len(own), len(cache.tokens), *addresses, cache.capacity))
            tokens += own
            wanted += range(len(tokens) - last, len(tokens))
        x = self._embeddings[tokens].float()
        self._run_layers(x, pieces, directions)
        for cache, own, _ in stretches:
            cache.tokens += own
        return self._head(self._normed(x[wanted]))

    def _run_layers(self, x: torch.Tensor, pieces: list[jobs.Piece], directions: Directions) -> None:
        longest, shape = max(piece.capacity for piece in pieces), self._layers[0]
        self._reach(longest)
        array = (jobs.Piece * len(pieces))(*pieces)
        job = self._job(jobs.LAYER, x)
        job.pieces, job.piece_count = ctypes.addressof(array), len(pieces)
        job.cos, job.sin = self._cos.data_ptr(), self._sin.data_ptr()
        buffers = {name: empty(len(x), size) for name, size in self._buffer_sizes().items()}
        for name, buffer in buffers.items():
            setattr(job, name, buffer.data_ptr())
        team = Team(job, jobs.TILE_QUERIES * (longest + STRIP + shape.head_size))
        for number, layer in enumerate(self._layers):  # Ctrl-C is heard between two layers
            job.layer = ctypes.addressof(layer)
            team.run()
            if number in directions:
                x += directions[number].to(x)

    def _buffer_sizes(self) -> dict[str, int]:
        shape, width, inner = self._layers[0], self._config.hidden_size, self._config.intermediate_size
        queries, keys = shape.heads * shape.head_size, shape.key_heads * shape.head_size
        sizes = {"hidden": width, "queries": queries, "keys": keys, "values": keys, "mixed": queries}
        return sizes | {"gates": inner, "ups": inner, "rounded": max(width, queries, inner), "largest": 1}

    def _normed(self, x: torch.Tensor) -> torch.Tensor:
        job, y = self._job(jobs.NORM, x), torch.empty_like(x)
        job.norm, job.y = self._final_norm, y.data_ptr()
        Team(job).run()
        return y

    def _job(self, task: int, x: torch.Tensor) -> jobs.Job:
        return jobs.Job(task=task, rows=len(x), x=x.data_ptr(), width=x.shape[1], epsilon=self._config.rms_norm_eps)

    def _reach(self, length: int) -> None:
        """The angles are transformers' own. They are always made in the same blocks, and so have the same bits."""
        if length <= len(self._cos):
            return
        cos, sin, half = [self._cos], [self._sin], self._cos.shape[1]
        for start in range(len(self._cos), length, _POSITIONS_AT_ONCE):
            with full_float32():
                tables = self._rotary(empty(0), torch.arange(start, start + _POSITIONS_AT_ONCE, device="cpu")[None])
            cos.append(tables[0][0, :, :half])
            sin.append(tables[1][0, :, :half])
        self._cos, self._sin = torch.cat(cos), torch.cat(sin)

    def _layer(self, number: int, block: Any, window: int | None) -> jobs.Layer:
        attention, mlp = block.self_attn, block.mlp
        modules = {"query": attention.q_proj, "key": attention.k_proj, "value": attention.v_proj}
        modules |= {"output": attention.o_proj, "gate": mlp.gate_proj, "up": mlp.up_proj, "down": mlp.down_proj}
        return jobs.Layer(
            number=number,
            **{name: self._linears[module].address for name, module in modules.items()},
            attention_norm=self._norm(block.input_layernorm),
            mlp_norm=self._norm(block.post_attention_layernorm),
            query_norm=self._norm(attention.q_norm) if hasattr(attention, "q_norm") else 0,
            key_norm=self._norm(attention.k_norm) if hasattr(attention, "k_norm") else 0,
            heads=self._config.num_attention_heads,
            key_heads=self._config.num_key_value_heads,
            head_size=attention.head_dim,
            window=window or 0,
            scaling=attention.scaling,
        )

    def _norm(self, module: Any) -> int:
        self._norms.append(stored(module.weight).float().contiguous())
        return self._norms[-1].data_ptr()
