"""Making a `Model` of a checkpoint, or of a caller's own transformers model."""

import hashlib
import itertools
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from cftokens.backends.cores import sharing_cores
from cftokens.backends.transformers import adapters, arithmetic, hub, quantization, weights
from cftokens.backends.transformers.blocks import layers_and_width
from cftokens.backends.transformers.cpu.tuning import tune
from cftokens.backends.transformers.cuda.checks import best_product
from cftokens.backends.transformers.cuda.fusions import fuse
from cftokens.backends.transformers.model import TransformersModel
from cftokens.backends.transformers.network import Network, context_of, unwrapped
from cftokens.base.errors import InputError, warn
from cftokens.base.keys import key_of
from cftokens.options.names import LoadOptions, ModelName
from cftokens.records.trace import Handle, ModelInfo
from cftokens.text.table import TokenTable


@dataclass(frozen=True)
class Checkpoint:
    """A named model's files. `source` is what `from_pretrained` needs to find them."""

    name: ModelName
    source: dict[str, Any]
    revision: str
    #: If it is an adapter.
    base: "Checkpoint | None" = None

    @property
    def signature(self) -> tuple:
        own = self.name.name, self.revision, self.name.is_folder and hub.signature(self.name.name)
        return own, self.base and self.base.signature

    def content_hash(self) -> str | None:
        own = hub.content_hash(self.name.name) if self.name.is_folder else None
        of_base = self.base and self.base.content_hash()
        return key_of(own, of_base) if of_base else own

    def table(self) -> TokenTable:
        return hub.load_table(self.name, self.source, (self.base.name, self.base.source) if self.base else None)

    def config(self) -> Any:
        model = self.base or self
        with hub.explaining(self.name), hub.quietly():
            return transformers.AutoConfig.from_pretrained(model.name.name, **model.source)

    def context(self) -> int:
        return context_of(self.config().get_text_config())

    def layers_and_width(self) -> tuple[int, int]:
        return layers_and_width(self.config(), self.name.label)

    @sharing_cores()
    def load(self, load: LoadOptions) -> TransformersModel:
        name, table, base = self.name, self.table(), self.base
        if load.backend_options:
            warn(f"--backend-option is for vLLM and llama.cpp. {name.label} runs on transformers, without it.")
        quantization.hush_bitsandbytes()
        if base:
            module, is_exact = self._adapted(base, load)
        else:
            module, is_exact = weights.load_weights(name, load, self.source)
        core = unwrapped(module)
        core.config.return_dict = core.config.get_text_config().return_dict = True
        product = best_product(core, name) if is_exact else arithmetic.widened
        bits, threshold = quantization.quantization_of(core.config)
        by_token = bits == "8bit" and name.outliers == "token"
        if by_token:
            threshold = threshold if name.threshold is None else name.threshold
            quantization.find_outliers_by_token(core, threshold or 0, product)
        if is_exact:
            arithmetic.widen(module, product)
            quantization.widen_4bit(core)
            _loop_over_experts(core, name)
        network = Network(module)
        info = replace(
            _describe(network, table, name.label, name.name, self.revision),
            int8_threshold=threshold,
            arithmetic=product.__name__ if is_exact else name.arithmetic and "stock",
            int8_outliers="token" if by_token else None,
            base=f"{base.name.name}@{base.revision}" if base else None,
            keep=name.keep,
        )
        step = tune(network, info)
        fuse(core, info)
        return TransformersModel(network, table, info, step)

    def _adapted(self, base: "Checkpoint", load: LoadOptions) -> tuple[Any, bool]:
        name = replace(self.name, name=base.name.name, revision=base.name.revision)
        narrow = not adapters.replaces_layers(self.name, self.source)
        module, is_exact = weights.load_weights(name, load, base.source, narrow)
        return adapters.apply(self.name, self.source, module, is_exact), is_exact


class Borrowed:
    """Callers' own models, which are used as they are and never altered, nor kept alive."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[Any, tuple[Handle, TokenTable, Any]] = weakref.WeakKeyDictionary()
        self._handles = itertools.count()
        self._in_use: weakref.WeakValueDictionary[tuple, TransformersModel] = weakref.WeakValueDictionary()

    def model(self, module: Any, tokenizer: Any) -> TransformersModel:
        core = unwrapped(module)
        if not hasattr(core, "can_generate") or not core.can_generate():
            raise InputError(f"A {type(core).__name__} cannot generate. Load it with AutoModelForCausalLM.")
        if tokenizer is None:
            raise InputError("A transformers model needs its tokenizer. Pass `tokenizer=`, or the two as a pair.")
        stop_ids = core.generation_config.eos_token_id
        state = (id(tokenizer), len(tokenizer), tokenizer.eos_token_id, repr(stop_ids))
        if module not in self._known or self._known[module][2] != state:
            self._known[module] = (
                Handle(next(self._handles)),
                TokenTable(tokenizer, stop_ids, core.config.is_encoder_decoder),
                state,
            )
        handle, table, _ = self._known[module]
        network, name = Network(module), core.name_or_path or type(core).__name__
        info = replace(_describe(network, table, name, name, _sample(module)), in_memory=True, handle=handle)
        return self._in_use.setdefault((handle, info), TransformersModel(network, table, info))  # arms share a batch

    def find(self, info: ModelInfo) -> TransformersModel:
        for module, (handle, table, _) in list(self._known.items()):
            if handle == info.handle or (info.handle is None and _sample(module) == info.revision):
                return self.model(module, table.tokenizer)
        raise InputError(
            f"The trace came from a model passed in as an object ({info.label}), which may have been edited."
            " Give that model again, with `model=` or --model."
        )


def _loop_over_experts(core: Any, name: ModelName) -> None:
    """A grouped product would widen all of a mixture's experts. A loop reads only those that are chosen."""
    stacked = {
        path: weight
        for path, weight in core.named_parameters()
        if isinstance(weight, arithmetic.Narrow) and weight.dim() == 3
    }
    if stacked:
        core.set_experts_implementation("eager")
    if any("expert" in path and weight.device.type == "cuda" for path, weight in stacked.items()):
        warn(
            f"In the default arithmetic, {name.label} runs its experts one by one, which is slow on a GPU."
            f" {name.label}:bf16 is faster, but its tokens can change with the batch."
        )


def _describe(network: Network, table: TokenTable, label: str, name: str, revision: str) -> ModelInfo:
    bits, threshold = quantization.quantization_of(network.config)
    quantization.hush_bitsandbytes()
    dtype = str(network.dtype).removeprefix("torch.")
    return ModelInfo(label, name, revision, dtype, bits, threshold, network.device.type, table.fingerprint)


def _sample(module: Any) -> str:
    """A revision for weights in memory: a hash of samples from each tensor."""
    flat = [tensor.detach().flatten() for tensor in module.parameters() if not tensor.is_meta]
    samples = [tensor[:: len(tensor) // 509 + 1].float().to(flat[0].device) for tensor in flat]
    return hashlib.blake2b(torch.cat(samples).cpu().numpy().tobytes(), digest_size=8).hexdigest()
