"""A GGUF file behind the protocol."""

import copy
import functools
import hashlib
from typing import Any, Self

import llama_cpp as c
import torch

from cftokens.backends.llama_cpp import library
from cftokens.backends.llama_cpp.batch import PAGE, SequenceBatch
from cftokens.backends.protocol import Batch, Directions, Model, Text
from cftokens.base.errors import Error, InputError
from cftokens.options.names import LLAMA_CPP, LoadOptions, ModelName
from cftokens.records.trace import ModelInfo
from cftokens.sampling.logit_columns import LogitColumns
from cftokens.text.table import TokenTable

_OURS = ("n_batch", "n_ubatch", "n_seq_max", "kv_unified", "vocab_only", "embeddings", "swa_full")
_CHANGING = ("type_", "rope_", "yarn_", "flash_")  # options that make it another model
_CACHE_TYPES = {"kv8": c.GGML_TYPE_Q8_0, "kv4": c.GGML_TYPE_Q4_0}
_FILE_TYPES = {
    getattr(c, name): name.removeprefix("LLAMA_FTYPE_MOSTLY_") for name in dir(c) if "_FTYPE_MOSTLY_" in name
}


class LlamaModel(Model):
    has_encoder, takes_rows, batch_invariant, keeps_tokens = False, True, True, True
    rolls_back = False  # it can, but a guess costs a whole pass

    def __init__(
        self, name: ModelName, path: str, revision: str, table: TokenTable, context: int, load: LoadOptions
    ) -> None:
        given = _checked(load)
        on_gpu = bool(c.llama_supports_gpu_offload()) and load.device != "cpu" and given.get("n_gpu_layers") != 0
        if load.device not in ("auto", "cpu") and not on_gpu:
            raise InputError(
                "This build of llama-cpp-python has no GPU support. Install one that has, or drop --device."
            )
        index = load.device.partition(":")[2]
        place = {"n_gpu_layers": 999 * on_gpu} | (
            {"main_gpu": int(index), "split_mode": 0} if index.isdecimal() else {}
        )
        try:
            weights = library.Weights(path, place | given)
        except library.Failure as failure:
            raise Error(
                f"llama.cpp cannot load {name.label} ({failure}). Try --backend-option n_gpu_layers=N."
            ) from None
        file_type = int(weights.metadata("general.file_type") or 0)
        threads = given.get("n_threads", torch.get_num_threads())
        # Flash attention sums in an order that depends on the batch. An F32 file gets an F32 cache.
        options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": False, "flash_attn_type": 0}
        options |= (
            {"offload_kqv": on_gpu, "op_offload": on_gpu} | ({} if file_type else {"type_k": 0, "type_v": 0}) | given
        )
        if name.kv_cache:
            options |= _quantized_cache(name, given)
            _check_cache(name, weights, options)
        self._new_context = lambda sequences, length: library.Context(weights, sequences, length, options)
        self.table, self.context, self.size = (
            table,
            min(context, given.get("n_ctx") or context),
            c.llama_model_n_params(weights.pointer),
        )
        self.columns = LogitColumns(table, weights.width, torch.device("cpu"))
        build = hashlib.blake2b(c.llama_print_system_info(), digest_size=4).hexdigest()
        self.info = ModelInfo(
            name.label,
            name.name,
            revision,
            "float32",
            _FILE_TYPES.get(file_type, f"type {file_type}") if file_type else None,
            None,
            "gpu" if on_gpu else "cpu",
            table.fingerprint,
            arithmetic=f"{c.__version__} {torch.backends.cpu.get_cpu_capability()} {build}",
            backend=LLAMA_CPP,
            backend_options={key: value for key, value in given.items() if key.startswith(_CHANGING)} or None,
            kv_cache=name.kv_cache,
        )
        self.together = functools.cache(
            functools.partial(_rows_that_keep_bits, self._new_context, self.columns, context)
        )

    def batch(self) -> Batch:
        return SequenceBatch(self._new_context, self.together, self.columns.unused_ids)

    def invariant(self) -> Self:
        return self

    def layers_and_width(self) -> tuple[int, int]:
        return self.table.tokenizer.layers_and_width

    def steered(self, directions: Directions) -> Self:
        vectors = torch.zeros(self.layers_and_width())
        for layer, direction in directions.items():
            vectors[layer] = direction

        def new_context(sequences: int, length: int) -> library.Context:
            context = self._new_context(sequences, length)
            context.steer(vectors.numpy())
            return context

        model = copy.copy(self)
        model._new_context = new_context
        return model


def _quantized_cache(name: ModelName, given: dict[str, Any]) -> dict[str, Any]:
    """The options for :kv8 or :kv4. llama.cpp can read quantized values only with flash attention."""
    kind = _CACHE_TYPES[str(name.kv_cache)]
    options = {"type_k": kind, "type_v": kind, "flash_attn": True, "flash_attn_type": 1}
    for key in given.keys() & options.keys():
        raise InputError(f"--backend-option cannot set {key}, which :{name.kv_cache} sets. Drop one of them.")
    return options


def _check_cache(name: ModelName, weights: library.Weights, options: dict[str, Any]) -> None:
    architecture = weights.metadata("general.architecture")
    usual = c.llama_model_n_embd(weights.pointer) // max(c.llama_model_n_head(weights.pointer), 1)
    head_width = int(weights.metadata(f"{architecture}.attention.key_length") or usual)
    if head_width % 32:  # some builds of llama.cpp would end the process
        raise InputError(
            f"llama.cpp cannot quantize the cache of {name.name}: it rounds 32 values at a time, and the model's"
            f" attention heads are {head_width} wide. Drop :{name.kv_cache}."
        )
    try:
        library.Context(weights, 1, 256, options)
    except library.Failure as failure:
        raise InputError(
            f"llama.cpp cannot quantize the cache of {name.name} ({failure}). Drop :{name.kv_cache}."
        ) from None


def _checked(load: LoadOptions) -> dict[str, Any]:
    for key, value in (load.backend_options or {}).items():
        if key in _OURS:
            raise InputError(f"--backend-option cannot set {key}: replay depends on it. Drop it.")
        if not library.takes(key, value):
            raise InputError(
                f"llama.cpp has no option {key}={value}. It takes the numbers of llama_model_params and"
                " llama_context_params, such as n_gpu_layers, n_threads and type_k."
            )
    return dict(load.backend_options or {})


def _rows_that_keep_bits(new_context: Any, columns: LogitColumns, context: int) -> int:
    """The most rows in a pass such that, with so many or fewer, each gets the bits that it gets alone."""
    tokens = [token for token, piece in columns.table.pieces.items() if piece][:97]
    lengths = [2, min(260, context), *range(3, PAGE + 1)]  # the long one makes llama.cpp pad the others' caches
    texts = [Text([tokens[(row + 7 * at) % len(tokens)] for at in range(n)], []) for row, n in enumerate(lengths)]
    alone, mixed = (
        SequenceBatch(new_context, lambda: 1, columns.unused_ids),
        SequenceBatch(new_context, lambda: PAGE, columns.unused_ids),
    )
    expected: dict[int, torch.Tensor] = {}
    for size in range(2, PAGE + 1):
        expected |= {row: alone.logits({0: texts[row]})[0] for row in {0, size - 1} - {1} - expected.keys()}
        logits = mixed.logits(dict(enumerate(texts[:size])))
        if not all(torch.equal(logits[row], own) for row, own in expected.items()):
            return size - 1
    return PAGE
