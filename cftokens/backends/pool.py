"""From whatever a caller means by a model to a `Model`, with one at a time kept in memory."""

import contextlib
import time
import weakref
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from cftokens.backends.limits import check_server_settings, check_steering
from cftokens.backends.llama_cpp.files import GgufFile
from cftokens.backends.out_of_memory import release_memory
from cftokens.backends.protocol import Files, Model
from cftokens.backends.residents import Residents
from cftokens.backends.slow_load import announced_if_slow
from cftokens.backends.steering import SteeredModels, Vectors
from cftokens.backends.transformers import hub
from cftokens.backends.transformers.loading import Borrowed, Checkpoint
from cftokens.backends.vllm.files import VllmCheckpoint
from cftokens.base.errors import InputError, Note, Unreachable, warn
from cftokens.options.layers import check_layers
from cftokens.options.names import KV_CACHES, LLAMA_CPP, QUANTIZATIONS, SERVER, VLLM, LoadOptions, ModelName, parse_name
from cftokens.options.settings import Settings
from cftokens.options.steering import Steering
from cftokens.options.urls import key_for
from cftokens.records.trace import ModelInfo
from cftokens.text.table import TokenTable

if TYPE_CHECKING:
    from cftokens.backends.remote.files import ServerFiles

#: For so long, a server is taken to have the model that it last named.
_SERVER_SECONDS = 5

#: A name, a loaded `Model`, a trace's `ModelInfo`, a transformers model, or a (model, tokenizer) pair.
ModelLike = Any


class ModelPool:
    def __init__(self) -> None:
        self._latest: dict[str, Model] = {}  # the model and the draft last loaded by name, for the next call
        self._alive: weakref.WeakValueDictionary[tuple, Model] = weakref.WeakValueDictionary()
        self._residents: Residents | None = None
        self._borrowed = Borrowed()
        self._steered = SteeredModels()
        self._commits: dict[tuple, dict[str, Any]] = {}  # what the Hub has answered
        self._gguf_files: dict[tuple, tuple[str, str]] = {}
        self._folders: dict[str, str] = {}  # where local weights were last seen, by their revision
        self._servers: dict[tuple, tuple[float, ServerFiles]] = {}
        self._named_urls: set[str] = set()

    @contextlib.contextmanager
    def keeping_what_fits(self) -> Iterator[None]:
        """Inside, a model that is replaced stays loaded if there is room for it."""
        residents = self._residents = Residents()
        try:
            yield
        finally:
            self._residents = None
            # They all go together. A vLLM engine that shuts down can break another one in the same process.
            if residents.count > 1:
                self._latest.pop("model", None)

    def forget_commits(self) -> None:
        """The Hub is asked again for the commit that a name stands for."""
        self._commits.clear()
        self._gguf_files.clear()
        self._servers.clear()

    def check_reachable(self, name: ModelName) -> None:
        if name.backend != SERVER:
            hub.check_reachable(name)

    def check_server(self, model: ModelLike, load: LoadOptions, settings: Settings, is_edited: bool) -> None:
        """Refuse what this very server cannot do. One that is not there is left to whoever needs it."""
        if not is_name(model):
            check_server_settings(model.info if isinstance(model, Model) else model, settings, is_edited)
            return
        try:
            self._server(load.name(str(model)), load).check(settings, is_edited)
        except Unreachable as failure:
            if not failure.is_absent:
                raise

    def get(self, model: ModelLike, load: LoadOptions, role: str | None = "model") -> Model:
        """A model loaded by name takes the place of the last one in its `role`, which is freed first."""
        if isinstance(model, Model) and load.steer is None:
            return self._unsteered(model, load, None, role)  # it keeps any steering that it has
        vectors = self._steered.vectors(load.steer, model.steering if isinstance(model, ModelInfo) else None)
        return self._steered.get(self._unsteered(model, load, vectors, role), vectors)

    def _unsteered(self, model: ModelLike, load: LoadOptions, vectors: Vectors | None, role: str | None) -> Model:
        """The `vectors` are only checked here, before any weights are read."""
        model, tokenizer = model if isinstance(model, tuple) and len(model) == 2 else (model, None)
        if tokenizer is not None and not isinstance(model, torch.nn.Module):
            raise InputError("`tokenizer` goes with a transformers model. A named or loaded model has its own.")
        if is_name(model) or isinstance(model, ModelName):
            return self._named(load.name(str(model)) if is_name(model) else model, load, vectors, role)
        if isinstance(model, ModelInfo) and not model.in_memory:
            name = self._name_of(model, load).changed(load.quantize, load.dtype)
            _check_backend_options(model, load)
            return _unchanged(self._named(name, load, vectors, role), model)
        if load.quantize is not None or load.dtype is not None:
            raise InputError("`quantize` and `dtype` say how to load a model by name. This one is loaded: drop them.")
        if load.backend_options and not self.backend(model, load):
            warn("--backend-option is for vLLM, llama.cpp and servers. This model runs on transformers, without it.")
        if isinstance(model, ModelInfo):
            return _unchanged(self._borrowed.find(model), model)
        if isinstance(model, torch.nn.Module):
            return self._borrowed.model(model, tokenizer)
        if isinstance(model, Model):
            return model
        raise InputError(f"A model is a name, or a transformers model and its tokenizer, not {type(model).__name__}.")

    def again(self, info: ModelInfo, model: ModelLike, load: LoadOptions, keep_dtype: bool = True) -> Model:
        """The model to use with a stored trace: its own, unless the caller gives one."""
        if info.steering and load.steer is None and not isinstance(model, Model | None):
            warn(f"The trace was steered by {info.steering}. The model that you gave is not: --steer adds that.", Note)
        if is_name(model):
            model = self.name(str(model), load, info, keep_dtype)
        return self.get(info if model is None else model, load)

    def register(self, model: ModelLike, load: LoadOptions) -> None:
        """Make a model known without loading it. A trace may need it before its turn, and not know where it is."""
        self._steered.asked_for(load.steer)
        if isinstance(model, tuple | torch.nn.Module):
            self.get(model, load)
        elif isinstance(model, Model) and Path(model.info.name).is_absolute():
            self._folders[model.info.revision] = model.info.name
        elif is_name(model) and (name := load.name(str(model))).is_folder:
            self.checkpoint(name, load)
        elif is_name(model) and name.backend == SERVER:
            self._named_urls.add(name.name)

    def check_edits(self, name: ModelName, load: LoadOptions) -> None:
        """Refuse a `keep=` or a steering file that does not fit the model. No weights are read."""
        self._check_edits(name, load, self._steered.vectors(load.steer))

    def _check_edits(self, name: ModelName, load: LoadOptions, vectors: Vectors | None) -> None:
        if name.keep:
            layers, _ = self.checkpoint(name, load).layers_and_width()
            check_layers(name.keep, layers, name.label, "keep=")
        if vectors:
            check_steering(name.backend, vectors.directions)
            vectors.check_fits(self.checkpoint(name, load), name.label)

    def backend(self, model: ModelLike, load: LoadOptions) -> str | None:
        """No model file is read. A bad name is left to whoever loads it: a finished study needs no model."""
        if not is_name(model):
            return getattr(getattr(model, "info", model), "backend", None)
        with contextlib.suppress(InputError):
            return load.name(str(model)).backend
        return None

    def place(self, model: ModelLike, load: LoadOptions) -> str | None:
        """A named model's folder, file or Hub id. A bad name is left to whoever loads it."""
        if not is_name(model):
            return getattr(getattr(model, "info", model), "name", None)
        with contextlib.suppress(InputError):
            return load.name(str(model)).name
        return None

    def checkpoint(self, name: ModelName, load: LoadOptions) -> Files:
        if name.backend == SERVER:
            return self._server(name, load)
        if name.backend == VLLM:
            return VllmCheckpoint(self._transformers(name, load), load)
        if name.backend != LLAMA_CPP:
            return self._transformers(name, load)
        key = (name.name, name.revision, load.cache_dir)
        if name.is_folder or key not in self._gguf_files:
            with announced_if_slow(name.label, downloads=not name.is_folder):
                self._gguf_files[key] = GgufFile.locate(name, load)
        path, revision = self._gguf_files[key]
        if name.is_folder:
            self._folders[revision] = name.name
        return GgufFile(name, path, revision)

    def _server(self, name: ModelName, load: LoadOptions) -> "ServerFiles":
        from cftokens.backends.remote.files import ServerFiles  # OpenAI's client takes a second to import

        self._named_urls.add(name.name)
        name = ModelName(name.label, name.name, backend=SERVER, server_samples=name.server_samples)
        key = name, key_for(name.name, load.api_key_env or {}), repr(load.backend_options)
        if key not in self._servers or time.monotonic() > self._servers[key][0]:
            files = ServerFiles(name, load)
            self._servers[key] = time.monotonic() + _SERVER_SECONDS, files
        return self._servers[key][1]

    def _transformers(self, name: ModelName, load: LoadOptions, is_base: bool = False) -> Checkpoint:
        key = (name.name, name.revision, load.cache_dir, load.trust_remote_code)
        if name.is_folder or key not in self._commits:
            source = hub.locate(name, load)
            self._commits[key] = self._commits[name.name, source.get("revision"), *key[2:]] = source
        source = self._commits[key]
        revision = hub.folder_fingerprint(name.name) if name.is_folder else source["revision"]
        if name.is_folder:
            self._folders[revision] = name.name
        with hub.explaining(name):
            adapter = hub.adapter_config(name, source)
        if adapter is None:
            return Checkpoint(name, source, revision)
        if is_base:
            raise InputError(
                f"{name.label} is an adapter, and so cannot be the base of one. Merge it into its own base."
            )
        if name.base:
            place, _, commit = name.base.rpartition("@")
            base = ModelName(place, place, commit)
        elif named := adapter.get("base_model_name_or_path"):
            base = replace(parse_name(named, load.vocab_dir), revision=adapter.get("revision"))
        else:
            raise InputError(
                f"The adapter {name.label} names no base model. Set base_model_name_or_path in its config."
            )
        return Checkpoint(name, source, revision, self._transformers(base, load, is_base=True))

    def table(self, model: ModelLike, load: LoadOptions) -> tuple[str, TokenTable]:
        """The label and the tokens of a model or a tokenizer. No weights are read."""
        if is_name(model) or (isinstance(model, ModelInfo) and not model.in_memory):
            name = load.name(str(model)) if is_name(model) else self._name_of(model, load)
            checkpoint = self.checkpoint(name, load)
            alive = (one.table for key, one in list(self._alive.items()) if key[1][0] == checkpoint.signature)
            return name.label, next(alive, None) or checkpoint.table()
        if hasattr(model, "get_vocab"):
            return model.name_or_path or type(model).__name__, TokenTable(model)
        loaded = self.get(model, load)
        return loaded.info.label, loaded.table

    def identity(self, model: ModelLike, load: LoadOptions) -> tuple:
        """What tells a model from others. No weights are read."""
        if is_name(model):
            name = load.name(str(model))
            variant = name.dtype, name.quantization, name.threshold, name.backend
            edits = _edits(name, self._steered.asked_for(load.steer))
            return name.name, *variant, self.checkpoint(name, load).revision, *edits
        info = self.get(model, load).info
        variant = info.dtype, info.quantization, info.int8_threshold, info.backend
        return info.name, *variant, info.revision, *_edits(info, info.steering)

    def content_hash(self, model: ModelLike, load: LoadOptions) -> str | None:
        """Of all that a local model holds."""
        if is_name(model):
            return self.checkpoint(load.name(str(model)), load).content_hash()
        loaded = self.get(model, load)
        return loaded.weights_hash() if loaded.info.in_memory else loaded.info.content_hash

    def prompt_limit(self, model: ModelLike, load: LoadOptions) -> tuple[str, TokenTable, int]:
        """A model's label, its tokens, and the most of them that a prompt may have. No weights are read."""
        if isinstance(model, ModelName):
            self.check_edits(model, load)
            checkpoint = self.checkpoint(model, load)
            table = checkpoint.table()
            return model.label, table, checkpoint.context() - (not table.ends_prompts)
        loaded = self.get(model, load)
        return loaded.info.label, loaded.table, loaded.context - (not loaded.has_encoder)

    def name(self, text: str, load: LoadOptions, like: ModelInfo | None, keep_dtype: bool = True) -> ModelName:
        """New defaults are for new work: the model of a stored trace, named again, computes as it did then."""
        name = load.name(text)
        if like is None or like.in_memory or like.backend or name.backend:
            return name
        if name.name != like.name and not (name.is_folder and self.checkpoint(name, load).revision == like.revision):
            return name
        then = self._name_of(like, load)
        if like.quantization == "8bit":
            name = replace(name, threshold=then.threshold, outliers=then.outliers)
        if name.dtype == then.dtype or (not name.dtype and (keep_dtype or not like.dtype_was_asked_for)):
            name = replace(name, dtype=then.dtype, arithmetic=then.arithmetic)
        return name

    def same_weights(self, a: ModelInfo, b: ModelInfo, load: LoadOptions) -> bool:
        """A Hub commit may have changed nothing but a README."""
        if a.has_other_content(b):
            return False
        if a.revision == b.revision or a.in_memory or b.in_memory or a.backend == SERVER or Path(a.name).is_absolute():
            return a.revision == b.revision
        return hub.same_model(a.name, (a.revision, b.revision), load)

    def _name_of(self, info: ModelInfo, load: LoadOptions) -> ModelName:
        """The model that a trace names, with whatever the options change."""
        if info.backend == SERVER:
            return self._named_server(info, load)
        if info.dtype not in ("float32", "float64", "bfloat16", "float16"):
            raise InputError(f"The trace has an unknown dtype, {info.dtype!r}. Name the model to use.")
        moved = Path(info.name).is_absolute() and not Path(info.name).exists()
        place = self._folders.get(info.revision, info.name) if moved else info.name
        if info.backend not in (None, LLAMA_CPP, VLLM):
            raise InputError(f"The trace has an unknown backend, {info.backend!r}. Name the model to use.")
        if info.kv_cache not in (None, *KV_CACHES):
            raise InputError(f"The trace has an unknown cache, {info.kv_cache!r}. Name the model to use.")
        label = info.unsteered_label
        if info.backend:
            return ModelName(label, place, info.revision, info.dtype, backend=info.backend, kv_cache=info.kv_cache)
        was_8bit = info.quantization == "8bit"
        return ModelName(
            label=label,
            name=place,
            revision=info.revision,
            dtype=None if info.is_exact else info.dtype,
            quantization=info.quantization if info.quantization in QUANTIZATIONS else None,
            threshold=info.int8_threshold if load.int8_threshold is None else load.int8_threshold,
            arithmetic=_arithmetic_of(info),
            outliers=info.int8_outliers if was_8bit else "token",
            base=info.base,
            keep=info.keep,
        )

    def _named_server(self, info: ModelInfo, load: LoadOptions) -> ModelName:
        """A file could name any host, and so must not decide where prompts and keys go."""
        if info.name not in self._named_urls:
            raise InputError(
                f"This needs the server {info.name}, and a server is never contacted because a trace names it."
                " Name it yourself: with --from in `counterfactual`, and otherwise as the model."
            )
        return ModelName(
            info.label, info.name, backend=SERVER, server_samples=load.server_samples or info.noise == "own"
        )

    def _named(self, name: ModelName, load: LoadOptions, vectors: Vectors | None, role: str | None) -> Model:
        checkpoint = self.checkpoint(name, load)
        files = checkpoint.signature, name.backend, name.backend and repr(load.backend_options or {})

        def key(name: ModelName) -> tuple:
            rule = (name.threshold, name.outliers) if name.quantization != "4bit" else ()
            variant = name.dtype, name.quantization, name.keep, name.kv_cache
            return name.label, files, load.device, variant, name.arithmetic, rule

        model = self._alive.get(key(name))
        if model is None:
            self._check_edits(name, load, vectors)
            if role == "model" and self._residents:
                self._residents.make_room(key(name))
            if role and self._latest.pop(role, None):
                release_memory()
            downloads = name.backend not in (LLAMA_CPP, SERVER) and not hub.is_downloaded(name, load)
            with announced_if_slow(name.label, downloads):
                content_hash = checkpoint.content_hash()
                model = checkpoint.load(load)
            model.info = replace(model.info, content_hash=content_hash)
            # It answers to what was asked for, and to what its traces will say.
            self._alive[key(name)] = model
            self._alive[key(self._name_of(model.info, load))] = model
        if role:
            self._latest[role] = model
        if role == "model" and self._residents:
            self._residents.keep(model, key(name), key(self._name_of(model.info, load)))
        return model


def paired(model: ModelLike, tokenizer: Any) -> ModelLike:
    return model if tokenizer is None else (model, tokenizer)


def is_name(model: ModelLike) -> bool:
    return isinstance(model, str) or hasattr(model, "__fspath__")


def _edits(model: ModelName | ModelInfo, steering: Steering | None) -> tuple:
    """Empty for a model without edits, so that its identity is still the one in stored runs."""
    if not (model.keep or model.kv_cache or steering):
        return ()
    return model.keep, model.kv_cache, steering and steering.identity


def _arithmetic_of(info: ModelInfo) -> str | None:
    """A trace that a GPU wrote without the fused layer goes on without it."""
    if info.device == "cuda" and info.arithmetic in ("split", "widened"):
        return "split"
    return info.arithmetic and "new"


def _check_backend_options(info: ModelInfo, load: LoadOptions) -> None:
    """They are never taken from a file, since some run code or read other files."""
    if info.backend_options and not load.backend_options:
        raise InputError(f"The trace was made with the --backend-option {info.backend_options}. Give the same.")


def _unchanged(model: Model, info: ModelInfo) -> Model:
    if (model.info.revision, model.info.base) != (info.revision, info.base) or model.info.has_other_content(info):
        warn(f"The weights of {info.label} have changed since the trace was made.")
    if model.info.backend_options != info.backend_options:
        warn(f"The trace was made with the --backend-option {info.backend_options or 'defaults'}. Give the same.")
    elif info.backend == VLLM and model.info.quantization != info.quantization:
        warn(f"The trace was made with the --backend-option quantization={info.quantization}. Give the same.")
    return model
