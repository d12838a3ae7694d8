"""Making a `Model` of a checkpoint, or of a caller's own transformers model."""

import hashlib
import itertools
import weakref
from dataclasses import replace
from typing import Any

import torch

from cftokens.backends.transformers import hub, weights
from cftokens.backends.transformers.model import TransformersModel
from cftokens.backends.transformers.network import Network, unwrapped
from cftokens.backends.transformers.tuning import tune
from cftokens.core.errors import InputError
from cftokens.core.names import LoadOptions, ModelName
from cftokens.core.trace import ModelInfo
from cftokens.vocabulary.table import TokenTable


def load_checkpoint(name: ModelName, revision: str, load: LoadOptions, source: dict[str, Any]) -> TransformersModel:
    table = hub.load_table(name, source)
    network = Network(weights.load_weights(name, load, source))
    info = _describe(network, table, name.label, name.name, revision)
    tune(network, info)
    return TransformersModel(network, table, info)


class Borrowed:
    """Callers' own models, which are used as they are and never altered, nor kept alive."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[Any, tuple[int, TokenTable, Any]] = weakref.WeakKeyDictionary()
        self._handles = itertools.count()

    def model(self, module: Any, tokenizer: Any) -> TransformersModel:
        core = unwrapped(module)
        if not hasattr(core, "can_generate") or not core.can_generate():
            raise InputError(f"A {type(core).__name__} cannot generate. Load it with AutoModelForCausalLM.")
        if tokenizer is None:
            raise InputError("A transformers model needs its tokenizer. Pass `tokenizer=`, or the two as a pair.")
        stop_ids = core.generation_config.eos_token_id
        state = (id(tokenizer), len(tokenizer), tokenizer.eos_token_id, repr(stop_ids))
        if module not in self._known or self._known[module][2] != state:
            self._known[module] = (next(self._handles), TokenTable(tokenizer, stop_ids), state)
        handle, table, _ = self._known[module]
        network, name = Network(module), core.name_or_path or type(core).__name__
        info = replace(_describe(network, table, name, name, _sample(module)), in_memory=True, handle=handle)
        return TransformersModel(network, table, info)

    def find(self, info: ModelInfo) -> TransformersModel:
        for module, (handle, table, _) in list(self._known.items()):
            if handle == info.handle or (info.handle is None and _sample(module) == info.revision):
                return self.model(module, table.tokenizer)
        raise InputError(
            f"The trace came from a model passed in as an object ({info.label}), which may have been edited."
            " Give that model again, with `model=` or --model."
        )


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
