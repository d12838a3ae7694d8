"""From whatever a caller means by a model to a `Model`, with one at a time kept in memory."""

import gc
import hashlib
import itertools
import weakref
from dataclasses import replace
from typing import Any, Unpack

import torch

from cftokens.backends.protocol import Model
from cftokens.backends.transformers import hub, weights
from cftokens.backends.transformers.network import Network, unwrapped
from cftokens.backends.transformers.tuning import tune
from cftokens.core.errors import InputError, warn
from cftokens.core.names import QUANTIZATIONS, Machine, MachineOptions, ModelName, parse_name
from cftokens.core.trace import ModelInfo
from cftokens.vocabulary.table import TokenTable

#: A name, a loaded `Model`, a transformers model, or a (model, tokenizer) pair.
ModelLike = Any

_latest: dict[str, Model] = {}  # the model and the draft last loaded by name, for the next call
_alive: weakref.WeakValueDictionary[tuple, Model] = weakref.WeakValueDictionary()
_lent: weakref.WeakKeyDictionary[Any, tuple[int, TokenTable, Any]] = weakref.WeakKeyDictionary()
_handles = itertools.count()


def load(model: ModelLike, tokenizer: Any = None, **options: Unpack[MachineOptions]) -> Model:
    """Load a model, to pass to many calls. It stays in memory for as long as you hold it."""
    return resolve(model, Machine.of(options), tokenizer, role=None)


def resolve(model: ModelLike, machine: Machine, tokenizer: Any = None, role: str | None = "model") -> Model:
    """A model loaded by name takes the place of the last one in its `role`, which is freed first."""
    if isinstance(model, tuple) and len(model) == 2:
        model, tokenizer = model
    if isinstance(model, torch.nn.Module):
        return _borrow(model, tokenizer)
    if tokenizer is not None:
        raise InputError("`tokenizer` goes with a transformers model. A named or loaded model has its own.")
    if isinstance(model, Model):
        return model
    if isinstance(model, ModelInfo):
        return _recall(model, machine, role)
    if isinstance(model, str) or hasattr(model, "__fspath__"):
        return _named(parse_name(str(model), machine.vocab_dir), machine, role)
    raise InputError(f"A model is a name, or a transformers model and its tokenizer, not {type(model).__name__}.")


def announce(model: ModelLike, tokenizer: Any) -> None:
    """Make a caller's own model known, in case a stored trace needs it before its turn."""
    if isinstance(model, tuple | torch.nn.Module):
        resolve(model, Machine(), tokenizer)


def would_load(name: ModelName, info: ModelInfo, machine: Machine) -> bool:
    """Whether `name` is surely what was asked for when `info` was loaded. It needs no network."""
    same_weights = not name.is_folder or hub.folder_fingerprint(name.name) == info.revision
    same_threshold = (info.int8_threshold or 0) == (machine.int8_threshold or 0) or name.quantization != "8bit"
    return (name.label, name.name) == (info.label, info.name) and same_weights and same_threshold


def name_of(info: ModelInfo) -> ModelName:
    quantization = info.quantization if info.quantization in QUANTIZATIONS else None
    if info.dtype not in ("float32", "float64", "bfloat16", "float16"):
        raise InputError(f"The trace has an unknown dtype, {info.dtype!r}. Name the model to use.")
    return ModelName(info.label, info.name, info.revision, info.dtype, quantization)


def _recall(info: ModelInfo, machine: Machine, role: str | None) -> Model:
    """The model that a trace names."""
    if info.in_memory:
        for module, (handle, table, _) in list(_lent.items()):
            if handle == info.handle or (info.handle is None and _sample(module) == info.revision):
                return _unchanged(_borrow(module, table.tokenizer), info)
        raise InputError(
            f"The trace came from a model passed in as an object ({info.label}), which may have been edited."
            " Give that model again, with `model=` or --model."
        )
    if machine.int8_threshold is None:
        machine = replace(machine, int8_threshold=info.int8_threshold or None)
    return _unchanged(_named(name_of(info), machine, role), info)


def _unchanged(model: Model, info: ModelInfo) -> Model:
    if model.info.revision != info.revision:
        warn(f"The weights of {info.label} have changed since the trace was made.")
    return model


def _named(name: ModelName, machine: Machine, role: str | None) -> Model:
    source = hub.locate(name, machine)
    revision = hub.folder_fingerprint(name.name) if name.is_folder else source["revision"]
    threshold = (machine.int8_threshold or 0) if name.quantization == "8bit" else 0
    key = (name.label, name.name, revision, machine.device, threshold)
    model = _alive.get((*key, name.dtype, name.quantization))
    if model is None:
        if role and _latest.pop(role, None):
            gc.collect()
            torch.cuda.empty_cache()
        table = hub.load_table(name, machine, source)
        network = Network(weights.load_weights(name, machine, source))
        info = _describe(network, table, name.label, name.name, revision)
        tune(network, info)
        model = Model(network, table, info)
        # It answers to what was asked for, and to what its traces will say.
        _alive[*key, name.dtype, name.quantization] = _alive[*key, info.dtype, info.quantization] = model
    if role:
        _latest[role] = model
    return model


def _borrow(module: Any, tokenizer: Any) -> Model:
    """A caller's own model, used as it is and never altered."""
    core = unwrapped(module)
    if not hasattr(core, "can_generate") or not core.can_generate():
        raise InputError(f"A {type(core).__name__} cannot generate. Load it with AutoModelForCausalLM.")
    if tokenizer is None:
        raise InputError("A transformers model needs its tokenizer. Pass `tokenizer=`, or a (model, tokenizer) pair.")
    stop_ids = core.generation_config.eos_token_id
    state = (id(tokenizer), len(tokenizer), tokenizer.eos_token_id, repr(stop_ids))
    if module not in _lent or _lent[module][2] != state:
        _lent[module] = (next(_handles), TokenTable(tokenizer, stop_ids), state)
    handle, table, _ = _lent[module]
    network, name = Network(module), core.name_or_path or type(core).__name__
    info = replace(_describe(network, table, name, name, _sample(module)), in_memory=True, handle=handle)
    return Model(network, table, info)


def _describe(network: Network, table: TokenTable, label: str, name: str, revision: str) -> ModelInfo:
    quantization, threshold = weights.quantization_of(network.config)
    if quantization == "8bit":
        weights.hush_bitsandbytes()
    dtype = str(network.dtype).removeprefix("torch.")
    return ModelInfo(label, name, revision, dtype, quantization, threshold, network.device.type, table.fingerprint)


def _sample(module: Any) -> str:
    """A revision for weights in memory: a hash of samples from each tensor."""
    flat = [tensor.detach().flatten() for tensor in module.parameters() if not tensor.is_meta]
    samples = [tensor[:: len(tensor) // 509 + 1].float().to(flat[0].device) for tensor in flat]
    return hashlib.blake2b(torch.cat(samples).cpu().numpy().tobytes(), digest_size=8).hexdigest()
