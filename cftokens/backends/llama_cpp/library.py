"""llama.cpp's C interface, with objects that free what they own. As a script, it tries to load a file."""

import contextlib
import ctypes
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import llama_cpp as c
import numpy as np

#: Tokens in a pass that reads a prompt. Quantized logits depend on it, so stored traces rely on it never changing.
CHUNK = 128

_errors: deque[str] = deque(maxlen=8)


@c.llama_log_callback
def _log(level: int, text: bytes, _: Any) -> None:
    if b"error" in text or b"failed" in text or b"invalid" in text:
        _errors.append(text.decode(errors="replace").strip())


c.llama_log_set(_log, ctypes.c_void_p(0))
c.llama_backend_init()


class Failure(RuntimeError):
    def __init__(self, otherwise: str) -> None:
        super().__init__(_errors[0] if _errors else otherwise)
        _errors.clear()


def takes(name: str, value: Any) -> bool:
    """Whether this is a setting of a model or of a context. Pointers are none."""
    kinds = (c.llama_model_default_params(), c.llama_context_default_params())
    return isinstance(value, int | float) and any(
        isinstance(getattr(one, name, None), type(value) if isinstance(value, float) else int | float) for one in kinds
    )


def _with(parameters: Any, options: Mapping[str, Any]) -> Any:
    for name in options.keys() & dict(parameters._fields_).keys():
        setattr(parameters, name, options[name])
    return parameters


class Weights:
    def __init__(self, path: str, options: Mapping[str, Any]) -> None:
        _errors.clear()
        self.pointer = c.llama_model_load_from_file(path.encode(), _with(c.llama_model_default_params(), options))
        if not self.pointer:
            raise Failure("it is no GGUF model")
        # Metal aborts if anything is left at exit. There the newest objects go first, so contexts before their weights.
        weakref.finalize(self, c.llama_model_free, self.pointer)
        self.vocabulary = c.llama_model_get_vocab(self.pointer)
        self.width: int = c.llama_vocab_n_tokens(self.vocabulary)

    def metadata(self, key: str) -> str | None:
        if (size := c.llama_model_meta_val_str(self.pointer, key.encode(), None, 0)) < 0:
            return None
        buffer = ctypes.create_string_buffer(size + 1)
        c.llama_model_meta_val_str(self.pointer, key.encode(), buffer, size + 1)
        return buffer.value.decode(errors="replace")

    def tokenize(self, text: bytes, add_special: bool, parse_special: bool) -> list[int]:
        tokens = (c.llama_token * (3 * len(text) + 8))()
        return tokens[
            : c.llama_tokenize(self.vocabulary, text, len(text), tokens, len(tokens), add_special, parse_special)
        ]

    def piece(self, token: int) -> bytes:
        size = abs(c.llama_token_to_piece(self.vocabulary, token, None, 0, 0, True))
        buffer = ctypes.create_string_buffer(size)
        c.llama_token_to_piece(self.vocabulary, token, buffer, size, 0, True)
        return buffer.raw


class Context:
    """A cache for some sequences, each of which has a stretch of its own."""

    def __init__(self, weights: Weights, sequences: int, length: int, options: Mapping[str, Any]) -> None:
        shape = {"n_ctx": sequences * length, "n_seq_max": sequences, "n_batch": CHUNK, "n_ubatch": CHUNK}
        self._weights, self.length = weights, length
        self._pointer = c.llama_init_from_model(
            weights.pointer, _with(c.llama_context_default_params(), {**options, **shape})
        )
        if not self._pointer:
            raise Failure("out of memory for the cache")
        self._memory, self._batch = c.llama_get_memory(self._pointer), c.llama_batch_init(CHUNK, 0, 1)
        self._lock = threading.RLock()
        self._finalizer = weakref.finalize(self, _free, self._pointer, self._batch, self._lock, weights)

    def steer(self, vectors: np.ndarray) -> None:
        """`vectors` is [layers, width] in float32. llama.cpp has no place for the row of layer 0."""
        layers, width = vectors.shape
        data = vectors[1:].ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        if c.llama_apply_adapter_cvec(self._pointer, data, vectors[1:].size, width, 1, layers - 1):
            raise Failure("the steering vectors were refused")

    def decode(self, tokens: Sequence[tuple[int, int, int]], wants_logits: bool) -> np.ndarray:
        """One pass over (sequence, position, token). It gives a row of logits for each, or no rows."""
        logits = np.empty((len(tokens) if wants_logits else 0, self._weights.width), np.float32)
        with self._in_use():
            batch = self._batch
            batch.n_tokens = len(tokens)
            for at, (sequence, position, token) in enumerate(tokens):
                batch.token[at] = token
                batch.pos[at] = position
                batch.n_seq_id[at] = 1
                batch.seq_id[at][0] = sequence
                batch.logits[at] = wants_logits
            if status := c.llama_decode(self._pointer, batch):
                raise Failure(f"llama_decode returned {status}")
            for at in range(len(logits)):
                logits[at] = np.ctypeslib.as_array(c.llama_get_logits_ith(self._pointer, at), (self._weights.width,))
        return logits

    def cut(self, sequence: int, length: int) -> bool:
        """Keep the first `length` tokens. If that cannot be done, empty the sequence and return False."""
        with self._in_use():
            # A sliding window discards old positions, and llama.cpp would roll back past them without a word.
            # A recurrent state has a single position, and llama.cpp itself refuses to roll that back.
            first = c.llama_memory_seq_pos_min(self._memory, sequence)
            last = c.llama_memory_seq_pos_max(self._memory, sequence)
            has_discarded = 0 < first < last
            if length and not has_discarded and c.llama_memory_seq_rm(self._memory, sequence, length, -1):
                return True
            c.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        return length == 0

    def copy(self, sequence: int, source: "Context", its_sequence: int) -> None:
        """From a context with as many sequences."""
        with self._in_use(), source._in_use():
            state = (ctypes.c_uint8 * c.llama_state_seq_get_size(source._pointer, its_sequence))()
            size = c.llama_state_seq_get_data(source._pointer, state, len(state), its_sequence)
            if not c.llama_state_seq_set_data(self._pointer, state, size, sequence):
                raise Failure("a cache could not be copied")

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        """A background thread may still be writing a text when the program ends, and contexts are freed."""
        with self._lock:
            if not self._finalizer.alive:
                raise Failure("the program is ending")
            yield


def _free(context: Any, batch: Any, lock: contextlib.AbstractContextManager, weights: Weights) -> None:
    """It is given the weights so that they outlive the context."""
    with lock:
        c.llama_batch_free(batch)
        c.llama_free(context)


if __name__ == "__main__":
    try:
        tried = Weights(sys.argv[1], {"n_gpu_layers": 0, "use_extra_bufts": False})
        Context(tried, 1, 256, {})
        b"".join(map(tried.piece, tried.tokenize("Hi é\n".encode(), True, True)))
        if c.llama_model_has_encoder(tried.pointer):
            raise Failure("it has an encoder, and only decoder-only models are run")
    except Failure as failure:
        sys.exit(str(failure))
