"""Putting a PEFT adapter on its base model, whole or not at all."""

import re
import warnings
from typing import Any

import torch
import transformers

from cftokens.backends.transformers import hub, weights
from cftokens.base.errors import InputError
from cftokens.options.names import ModelName

#: PEFT saves a resized layer under these names too, and does not load them.
_SPARE_COPIES = (".modules_to_save.weight", ".original_module.weight")


def replaces_layers(name: ModelName, source: dict[str, Any]) -> bool:
    """Whether the adapter brings whole layers. PEFT loads them into copies of the base's, which must not round them."""
    config = hub.adapter_config(name, source) or {}
    return bool(config.get("modules_to_save") or config.get("trainable_token_indices"))


def apply(name: ModelName, source: dict[str, Any], base: Any, is_exact: bool) -> Any:
    """The base model with the adapter on it. `is_exact` says that the model is to compute in float32."""
    import peft

    where = {key: value for key, value in source.items() if key != "trust_remote_code"}
    with hub.explaining(name), hub.quietly():
        size = _vocabulary_size(base, hub.adapter_weights_file(name, source))
        was_resized = _resize_vocabulary(base, size, is_exact)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            adapted = peft.PeftModel.from_pretrained(base, name.name, **where)
    _check_keys(name, caught)
    if was_resized:
        _check_new_tokens(name, adapted)
    return adapted.eval()


def _token_layers(model: Any) -> list[Any]:
    """The layers that have a row for each token."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return [layer for layer in layers if layer is not None]


def _vocabulary_size(base: Any, weights_file: str | None) -> int | None:
    """The number of rows in the adapter's own embeddings, if it holds any."""
    if weights_file is None:
        return None
    layers = _token_layers(base)
    paths = [path for path, module in base.named_modules() if module in layers]
    for key, tensor in transformers.modeling_utils.load_state_dict(weights_file, map_location="meta").items():
        is_whole_weight = key.endswith(".weight") and "lora_" not in key
        if is_whole_weight and any(f".{path}." in key for path in paths):
            return len(tensor)
    return None


@torch.no_grad()
def _resize_vocabulary(base: Any, size: int | None, is_exact: bool) -> bool:
    """Do what the training script did, and say whether anything changed. New rows are NaN until they are loaded."""
    old_size = len(base.get_input_embeddings().weight)
    if size is None or size == old_size:
        return False
    with torch.random.fork_rng(devices=[]):
        base.resize_token_embeddings(size, mean_resizing=False)
    for layer in _token_layers(base):
        if is_exact:
            layer.float()  # the new rows may have been saved in float32
        layer.weight[old_size:] = torch.nan
    return True


def _check_new_tokens(name: ModelName, adapted: Any) -> None:
    for layer in _token_layers(adapted):
        if layer.weight.isnan().any():
            raise InputError(
                f"The adapter {name.label} adds tokens, but lacks their rows of the embeddings or of the output layer."
                " Save it again with save_embedding_layers=True."
            )


def _check_keys(name: ModelName, caught: list[warnings.WarningMessage]) -> None:
    """PEFT only warns of weights that found no place, and then writes the base model's text."""
    for warning in caught:
        message = str(warning.message)
        if "adapter keys" not in message:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
            continue
        keys = re.findall(r"'([^']+\.[^']+)'", message)
        keys = [key for key in keys if weights.is_used(key) and not key.endswith(_SPARE_COPIES)]
        if keys:
            raise InputError(
                f"The adapter {name.label} does not fit its base model: {len(keys)} weights are missing or have no"
                f" place, such as {keys[-1]}. Check base_model_name_or_path in its config. If it was trained inside"
                " another model class, merge it there with merge_and_unload(), and name the merged model."
            )
