"""float32 attention in the form that torch's memory-efficient kernel takes.

That kernel wants as many key heads as query heads. Most models have fewer, and flash attention has no float32, so torch
would fall back on its slow implementation, which builds the whole matrix of scores.
"""

import functools
from typing import Any

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward, use_gqa_in_sdpa

from cftokens.backends.transformers.cuda.operators import step_attention

#: The kernel reads a mask whose rows begin at multiples of this. torch would pad any other.
_ALIGNMENT = 16


def attention_modules(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "num_key_value_groups")]


def install(modules: list[Any], has_kernel: bool) -> None:
    _take_over_sdpa()
    for module in modules:
        module.cftokens_attention = functools.partial(attend, has_kernel=has_kernel)


@functools.cache
def _take_over_sdpa() -> None:
    """Some models look for the name `sdpa`, so ours must go by it. Other models get what they got before."""
    usual = transformers.AttentionInterface()["sdpa"]

    def sdpa(module: Any, *arguments: Any, **options: Any) -> Any:
        return getattr(module, "cftokens_attention", usual)(module, *arguments, **options)

    transformers.AttentionInterface.register("sdpa", sdpa)


def attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, has_kernel: bool = False, **options: Any
) -> tuple[Any, None]:
    """query is [rows, heads, tokens, size], and the result [rows, tokens, heads, size]. The kernel is for a step."""
    mask = attention_mask
    rows, heads, tokens, size = query.shape
    key_heads = key.shape[1]
    if mask is not None and mask.dtype == torch.bool:
        mask = _additive(mask, query.dtype)
    treats_heads_alike = options.get("position_bias") is None and (mask is None or mask.shape[1] == 1)
    if tokens == 1 and treats_heads_alike and has_kernel and value.shape[-1] == size:
        added = None if mask is None else mask[:, 0, 0].expand(rows, -1)
        return step_attention(query[:, :, 0], key, value, added, options.get("scaling") or size**-0.5)[:, None], None
    if tokens == 1 and treats_heads_alike:
        # The heads that share a key head pass for its queries, so the cache is neither copied nor read twice.
        query = query.reshape(rows, key_heads, heads // key_heads, size)
        output = scaled_dot_product_attention(query, key, value, mask, scale=options.get("scaling"))
        return output.reshape(rows, 1, heads, -1), None
    if use_gqa_in_sdpa(mask, key, value):  # otherwise transformers repeats the heads by itself
        key = repeat_kv(key, heads // key_heads)
        value = repeat_kv(value, heads // key_heads)
    return sdpa_attention_forward(module, query, key, value, mask, **options)


def _additive(mask: Any, dtype: torch.dtype) -> torch.Tensor:
    """What is added to the scores. torch would make it anew in every layer, so it is kept with the pass's mask."""
    if not hasattr(mask, "additive"):
        length = mask.shape[-1]
        padded_shape = (*mask.shape[:-1], length + -length % _ALIGNMENT)
        padded = torch.full(padded_shape, -torch.inf, dtype=dtype, device=mask.device)
        mask.additive = padded[..., :length].masked_fill_(mask, 0)
    return mask.additive
