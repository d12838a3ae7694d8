"""Calling a transformers model: what its forward pass is named, takes and can do."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from cftokens.backends.transformers.cache import holds_only_attention, on_device
from cftokens.core.errors import Error, brief

# Their decoders see relative positions only, so left padding moves nothing.
_RELATIVE = ("t5", "mt5", "umt5")


class OutOfMemory(Error):
    pass


@contextlib.contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        signs = ("out of memory", "allocate memory", "not enough memory", "bad_alloc", "alloc_failed")
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not any(
            sign in str(error).lower() for sign in signs
        ):
            raise
        raise OutOfMemory(f"Out of memory ({brief(error)[:80]}). {remedy}") from None


class Network:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.core = core = unwrapped(module)
        self.config = core.config
        # An unknown keyword is swallowed silently, so every name is taken from the signature.
        self._takes = set(inspect.signature(core.forward).parameters)
        self.cache_name = next((n for n in ("cache", "past_key_values", "cache_params") if n in self._takes), None)
        self.has_encoder = bool(self.config.is_encoder_decoder)
        self.rewinds = self.cache_name is not None and holds_only_attention(core)
        self.pads = self.config.model_type in _RELATIVE if self.has_encoder else "position_ids" in self._takes

        text = self.config.get_text_config()
        self.width: int = getattr(core.get_output_embeddings(), "out_features", None) or text.vocab_size
        limits = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        self.context: int = next((limit for limit in limits if limit and limit > 0), 2**31)
        embeddings = core.get_input_embeddings().weight
        self.device = torch.device("cpu") if embeddings.is_meta else embeddings.device
        self.dtype: torch.dtype = embeddings.dtype
        self.size: int = core.num_parameters()
        #: Set by tuning: a context in which a row's logits have the same bits in any batch and any pass.
        self.invariance: Callable[[], contextlib.AbstractContextManager] | None = None
        self.is_invariant = False

    def invariant(self) -> "Network":
        """This network, slower but with logits that do not depend on the batch, if it can be so."""
        network = copy.copy(self)
        network.is_invariant = self.invariance is not None
        return network

    def forward(self, cache: Any, **inputs: Any) -> tuple[torch.Tensor, Any]:
        """Logits and the cache. Inputs that the model does not take are left out."""
        inputs = {name: value for name, value in inputs.items() if name in self._takes}
        if self.cache_name:
            inputs |= {self.cache_name: cache, "use_cache": True}
        mode = self.invariance() if self.invariance and self.is_invariant else contextlib.nullcontext()
        with self._inference(), mode:
            output = self.module(**inputs, return_dict=True)
        # A cache that was passed in has been updated in place.
        return output.logits, output.get(self.cache_name) if cache is None and self.cache_name else cache

    def encode(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        with self._inference():
            return self.core.get_encoder()(input_ids=ids, attention_mask=mask)[0]

    def tensor(self, values: list) -> torch.Tensor:
        return on_device(values, self.device)

    @contextlib.contextmanager
    def _inference(self) -> Iterator[None]:
        """No dropout. A model that was training is training again afterwards."""
        active = self.module.training or self.core.training
        training = [module for module in self.module.modules() if module.training] if active else []
        try:
            for module in training:
                module.training = False
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True


def unwrapped(module: Any) -> Any:
    """The transformers model inside a torch.compile or PEFT wrapper."""
    module = getattr(module, "_orig_mod", module)
    return module.get_base_model() if hasattr(module, "get_base_model") else module
