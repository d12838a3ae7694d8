"""Adding steering vectors to the outputs of a transformers model's layers."""

import contextlib
from functools import partial
from typing import Any

import torch

from cftokens.backends.protocol import Directions
from cftokens.backends.transformers.blocks import blocks_of
from cftokens.backends.transformers.network import Network
from cftokens.base.errors import InputError


class SteeredNetwork:
    """It stands in for a `Network`. Its hooks are there only during its own passes, so the weights can be shared."""

    def __init__(self, network: Network, directions: Directions, label: str) -> None:
        if hasattr(network.module, "_orig_mod"):
            raise InputError(f"{label} is compiled, so it would ignore --steer. Pass the model without torch.compile.")
        self._network = network
        _, self._blocks = blocks_of(network.core, label)
        self._directions = {layer: direction.to(network.device) for layer, direction in directions.items()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    def forward(self, cache: Any, **inputs: Any) -> tuple[torch.Tensor, Any]:
        with contextlib.ExitStack() as hooks:
            for layer, direction in self._directions.items():
                hooks.enter_context(self._blocks[layer].register_forward_hook(partial(_add, direction)))
            return self._network.forward(cache, **inputs)


def _add(direction: torch.Tensor, block: Any, inputs: Any, output: Any) -> Any:
    """Some layers return their hidden states as the first of several things."""
    is_alone = isinstance(output, torch.Tensor)
    hidden = output if is_alone else output[0]
    if hidden.shape[-1] != len(direction):
        raise InputError(
            f"This model's layers pass on several streams, {hidden.shape[-1]} wide in all, so a vector of the width"
            f" {len(direction)} cannot be added to them. Drop --steer."
        )
    steered = hidden + direction.to(hidden)
    return steered if is_alone else (steered, *output[1:])
