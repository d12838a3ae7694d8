"""A mode in which a row's logits have the same bits whatever else is in the pass.

Two sums depend on a pass's shape: matrix products, for which `kernels` has invariant forms, and
attention. That is done in float64, so that its order is lost in the rounding back to float32.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

ACTIVE = ContextVar("invariant", default=False)

_ATTENTION = "cftokens_float64"


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def is_possible(config: Any) -> bool:
    return has_onednn() and config._attn_implementation == "sdpa" and not config.is_encoder_decoder


@contextlib.contextmanager
def invariant(config: Any) -> Iterator[None]:
    transformers.AttentionInterface.register(_ATTENTION, _attention)
    AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
    before = ACTIVE.set(True)
    try:
        config._attn_implementation = _ATTENTION
        yield
    finally:
        config._attn_implementation = "sdpa"
        ACTIVE.reset(before)


def _attention(module: Any, query: Any, key: Any, value: Any, *more: Any, **options: Any) -> tuple[Any, None]:
    output, _ = sdpa_attention_forward(module, query.double(), key.double(), value.double(), *more, **options)
    return output.to(query.dtype), None
