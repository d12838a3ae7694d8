"""From whatever a caller means by a model to a `Model`, with one at a time kept in memory."""

import gc
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cftokens.backends.protocol import Model
from cftokens.backends.transformers import hub
from cftokens.backends.transformers.loading import Borrowed, load_checkpoint
from cftokens.core.errors import InputError, warn
from cftokens.core.names import QUANTIZATIONS, LoadOptions, ModelName, is_folder
from cftokens.core.trace import ModelInfo
from cftokens.vocabulary.table import TokenTable

#: A name, a loaded `Model`, a trace's `ModelInfo`, a transformers model, or a (model, tokenizer) pair.
ModelLike = Any


class ModelPool:
    def __init__(self) -> None:
        self._latest: dict[str, Model] = {}  # the model and the draft last loaded by name, for the next call
        self._alive: weakref.WeakValueDictionary[tuple, Model] = weakref.WeakValueDictionary()
        self._borrowed = Borrowed()
        self._commits: dict[tuple, dict[str, Any]] = {}  # what the Hub has answered
        self._folders: dict[str, str] = {}  # where local weights were last seen, by their revision

    def get(self, model: ModelLike, load: LoadOptions, role: str | None = "model") -> Model:
        """A model loaded by name takes the place of the last one in its `role`, which is freed first."""
        model, tokenizer = model if isinstance(model, tuple) and len(model) == 2 else (model, None)
        if tokenizer is not None and not isinstance(model, torch.nn.Module):
            raise InputError("`tokenizer` goes with a transformers model. A named or loaded model has its own.")
        if is_name(model):
            return self._named(load.name(str(model)), load, role)
        if isinstance(model, ModelInfo) and not model.in_memory:
            return _unchanged(self._recall(model, load, role), model)
        if load != load.without_variant():
            raise InputError("`quantize` and `dtype` say how to load a model by name. This one is loaded: drop them.")
        if isinstance(model, ModelInfo):
            return _unchanged(self._borrowed.find(model), model)
        if isinstance(model, torch.nn.Module):
            return self._borrowed.model(model, tokenizer)
        if isinstance(model, Model):
            return model
        raise InputError(f"A model is a name, or a transformers model and its tokenizer, not {type(model).__name__}.")

    def register(self, model: ModelLike, load: LoadOptions) -> None:
        """Make a model known without loading it. A trace may need it before its turn, and not know where it is."""
        if isinstance(model, tuple | torch.nn.Module):
            self.get(model, load)
        elif isinstance(model, Model) and is_folder(model.info.name):
            self._folders[model.info.revision] = model.info.name
        elif is_name(model) and (name := load.name(str(model))).is_folder:
            self.revision(name, load)

    def revision(self, name: ModelName, load: LoadOptions) -> str:
        """The Hub commit, or the fingerprint of local weights."""
        source = self._source(name, load)
        if not name.is_folder:
            return source["revision"]
        self._folders[revision := hub.folder_fingerprint(name.name)] = name.name
        return revision

    def table(self, model: ModelLike, load: LoadOptions) -> tuple[str, TokenTable]:
        """The label and the tokens of a model or a tokenizer. No weights are read."""
        if is_name(model) or (isinstance(model, ModelInfo) and not model.in_memory):
            name = load.name(str(model)) if is_name(model) else self._name_of(model)
            return name.label, hub.load_table(name, self._source(name, load))
        if hasattr(model, "get_vocab"):
            return model.name_or_path or type(model).__name__, TokenTable(model)
        loaded = self.get(model, load)
        return loaded.info.label, loaded.table

    def same_weights(self, a: ModelInfo, b: ModelInfo, load: LoadOptions) -> bool:
        """A Hub commit may have changed nothing but a README."""
        if a.revision == b.revision or a.in_memory or b.in_memory or Path(a.name).is_absolute():
            return a.revision == b.revision
        return hub.same_model(a.name, (a.revision, b.revision), load)

    def _source(self, name: ModelName, load: LoadOptions) -> dict[str, Any]:
        key = (name.name, name.revision, load.cache_dir, load.trust_remote_code)
        if name.is_folder or key not in self._commits:
            self._commits[key] = source = hub.locate(name, load)
            self._commits[name.name, source.get("revision"), *key[2:]] = source
        return self._commits[key]

    def _name_of(self, info: ModelInfo) -> ModelName:
        if info.dtype not in ("float32", "float64", "bfloat16", "float16"):
            raise InputError(f"The trace has an unknown dtype, {info.dtype!r}. Name the model to use.")
        moved = Path(info.name).is_absolute() and not is_folder(info.name)
        place = self._folders.get(info.revision, info.name) if moved else info.name
        quantization = info.quantization if info.quantization in QUANTIZATIONS else None
        return ModelName(info.label, place, info.revision, info.dtype, quantization)

    def _recall(self, info: ModelInfo, load: LoadOptions, role: str | None) -> Model:
        """The model that a trace names, with whatever the options change."""
        if load.int8_threshold is None:
            load = replace(load, int8_threshold=info.int8_threshold or None)
        return self._named(self._name_of(info).changed(load.quantize, load.dtype), load, role)

    def _named(self, name: ModelName, load: LoadOptions, role: str | None) -> Model:
        revision = self.revision(name, load)
        threshold = (load.int8_threshold or 0) if name.quantization == "8bit" else 0
        key = (name.label, name.name, revision, name.is_folder and hub.signature(name.name), load.device, threshold)
        model = self._alive.get((*key, name.dtype, name.quantization))
        if model is None:
            if role and self._latest.pop(role, None):
                release_memory()
            model = load_checkpoint(name, revision, load, self._source(name, load))
            # It answers to what was asked for, and to what its traces will say.
            self._alive[*key, name.dtype, name.quantization] = model
            self._alive[*key, model.info.dtype, model.info.quantization] = model
        if role:
            self._latest[role] = model
        return model


def paired(model: ModelLike, tokenizer: Any) -> ModelLike:
    return model if tokenizer is None else (model, tokenizer)


def is_name(model: ModelLike) -> bool:
    return isinstance(model, str) or hasattr(model, "__fspath__")


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _unchanged(model: Model, info: ModelInfo) -> Model:
    if model.info.revision != info.revision:
        warn(f"The weights of {info.label} have changed since the trace was made.")
    return model
