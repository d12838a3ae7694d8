"""Calling a transformers model: what its forward pass is named, takes and can do."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from cftokens.backends.cores import fit_threads
from cftokens.backends.out_of_memory import explaining_memory
from cftokens.backends.transformers import attention
from cftokens.backends.transformers.cache import attention_windows, on_device
from cftokens.backends.transformers.precision import full_float32
from cftokens.base.errors import InputError

# Their decoders see relative positions only, so left padding moves nothing.
_RELATIVE = ("t5", "mt5", "umt5")
_TRAINING_OUTPUTS = ("output_router_logits", "output_attentions", "output_hidden_states")


class Network:
    def __init__(self, module: Any) -> None:
        if any(config.is_prompt_learning for config in getattr(module, "peft_config", {}).values()):
            raise InputError(
                "A prompt-tuned or prefix-tuned adapter puts states before the text that a row cannot carry."
                " Use an adapter that changes weights, such as LoRA."
            )
        self.module = module
        self.core = core = unwrapped(module)
        self.config = core.config
        # An unknown keyword is swallowed silently, so every name is taken from the signature.
        self._takes = set(inspect.signature(core.forward).parameters)
        self.cache_name = next((n for n in ("cache", "past_key_values", "cache_params") if n in self._takes), None)
        self.has_encoder = bool(self.config.is_encoder_decoder)
        self.windows = attention_windows(core) if self.cache_name else None
        self.rewinds = self.windows is not None
        self.has_state = bool(self.cache_name) and not (self.rewinds or self.has_encoder)
        self.window = 0 if self.has_encoder else min(filter(None, self.windows or ()), default=0)
        self.pads = self.config.model_type in _RELATIVE if self.has_encoder else "position_ids" in self._takes

        text = self.config.get_text_config()
        #: Whether rows can move between caches, and so share a prefix, join a batch, and be read in chunks.
        self.merges = self.rewinds and self.pads and not self.has_encoder
        self.counts_padding = bool(getattr(text, "attn_temperature_tuning", False))
        #: The length past which positions are encoded in another way, if there is one.
        self.switch: int = text.floor_scale - 1 if self.counts_padding else 0
        if rope_of(text).get("rope_type") == "longrope":
            self.switch = rope_of(text)["original_max_position_embeddings"]
        #: Outputs that training may have left on. Some break a cached pass.
        self._unwanted = {name: False for name in _TRAINING_OUTPUTS if getattr(text, name, False)}
        starts = (
            (core.generation_config.decoder_start_token_id, self.config.pad_token_id, 0) if self.has_encoder else ()
        )
        self.decoder_start = [token for token in starts if token is not None][:1]
        self.width: int = getattr(core.get_output_embeddings(), "out_features", None) or text.vocab_size
        self.context = context_of(text)
        embeddings = core.get_input_embeddings().weight
        self.device = torch.device("cpu") if embeddings.is_meta else embeddings.device
        self.dtype: torch.dtype = embeddings.dtype
        self.size: int = core.num_parameters()
        #: Set by tuning: whether a pass can give a row's logits the same bits in any batch.
        self.can_be_batch_invariant = False

    @functools.cached_property
    def continues_states(self) -> bool:
        """Whether the model's own cache can take several tokens in a pass. Some take them for a new text."""
        ids, positions = self.tensor([[5, 9, 4, 7, 6]]), self.tensor([[*range(5)]])
        whole, _ = self.forward(None, input_ids=ids, position_ids=positions)
        _, cache = self.forward(None, input_ids=ids[:, :2], position_ids=positions[:, :2])
        try:
            rest, _ = self.forward(cache, input_ids=ids[:, 2:], position_ids=positions[:, 2:])
        except (RuntimeError, ValueError):
            return False
        return rest.shape == whole[:, 2:].shape and bool((rest - whole[:, 2:]).abs().max() < 1e-3)

    def running(self, invariant: bool, lengths: list[int]) -> contextlib.AbstractContextManager:
        """The context of one pass, whose rows have these lengths."""
        fit_threads()
        return attention.describing(invariant, lengths)

    def forward(self, cache: Any, **inputs: Any) -> tuple[torch.Tensor, Any]:
        """Logits and the cache. Inputs that the model does not take are left out."""
        inputs = {name: value for name, value in inputs.items() if name in self._takes}
        if self.cache_name:
            inputs |= {self.cache_name: cache, "use_cache": True}
        with self._inference():
            output = self.module(**inputs, **self._unwanted, return_dict=True)
        # A cache that was passed in has been updated in place.
        return output.logits, output.get(self.cache_name) if cache is None and self.cache_name else cache

    def encode(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        with self._inference(), explaining_memory("Try a shorter prompt."):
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
            with torch.no_grad(), full_float32(), attention.without_cudnn(self.device):
                yield
        finally:
            for module in training:
                module.training = True


def context_of(config: Any) -> int:
    limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    limit, rope = next((limit for limit in limits if limit and limit > 0), 2**31), rope_of(config)
    if rope.get("rope_type") == "yarn":  # model cards say to add it, and to leave the old limit standing
        return max(limit, int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or limit)))
    return limit


def rope_of(config: Any) -> dict[str, Any]:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("full_attention") or rope


def unwrapped(module: Any) -> Any:
    """The transformers model inside a torch.compile or PEFT wrapper."""
    module = getattr(module, "_orig_mod", module)
    return module.get_base_model() if hasattr(module, "get_base_model") else module
