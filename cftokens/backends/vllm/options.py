"""Which of vLLM's options make it another model, and so belong in a trace."""

from collections.abc import Mapping
from typing import Any

# Parallelism, batch sizes and the choice of kernels change only the rounding, so a run may go on with others.
_CHANGE_LOGITS = (
    # the weights
    "quantization",
    "quantization_config",
    "model_weights",
    "ignore_patterns",
    # the architecture
    "hf_overrides",
    "hf_config_path",
    "config_format",
    "code_revision",
    "model_class_overrides",
    "disable_sliding_window",
    "kv_sharing_fast_prefill",
    "swa_bounded_replay",
    # the cache
    "kv_cache_dtype",
    "kv_cache_dtype_skip_layers",
    "mamba_cache_dtype",
    "mamba_ssm_cache_dtype",
    "enable_mamba_cache_stochastic_rounding",
    "mamba_cache_philox_rounds",
    # the logits themselves
    "masked_token_ids",
    "watermark_config",
)


def recorded(given: Mapping[str, Any], has_longrope: bool) -> dict[str, Any] | None:
    names = list(_CHANGE_LOGITS)
    if given.get("load_format") == "dummy":  # random weights
        names.append("load_format")
    if has_longrope:  # vLLM picks the short or the long frequencies by it
        names.append("max_model_len")
    return {name: given[name] for name in names if name in given} or None
