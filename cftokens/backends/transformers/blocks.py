"""Finding the layers of a transformers model. In its code they are mostly called blocks or decoder layers."""

from typing import Any

from torch import nn

from cftokens.base.errors import InputError


def layers_and_width(config: Any, label: str) -> tuple[int, int]:
    if config.is_encoder_decoder:
        raise InputError(
            f"{label} has an encoder and a decoder, so a number does not name one of its layers."
            " Use a decoder-only model."
        )
    text = config.get_text_config()
    return text.num_hidden_layers, text.hidden_size


def blocks_of(core: Any, label: str) -> tuple[str, nn.ModuleList]:
    """The path in `core` of the list of the text model's layers, and that list."""
    count, _ = layers_and_width(core.config, label)
    of_decoder = set(core.get_decoder().modules())  # a model that also sees images has other layers too
    for path, module in core.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == count and module in of_decoder:
            return path, module
    raise InputError(f"{label} does not hold its layers in one list, so they cannot be numbered. Use another model.")
