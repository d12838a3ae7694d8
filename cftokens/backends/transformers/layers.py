"""What we know of a model's layers, in order to give them kernels of our own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

#: The function that takes the place of a layer's `forward`.
Kernel = Callable[[torch.Tensor], torch.Tensor]

#: In these architectures, each group of siblings is called in its order on one input.
FUSABLE = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text")
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
#: These compute x / sqrt(mean(x^2) + variance_epsilon) * weight.
PLAIN_NORMS = ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm")


def is_stock_code(model: Any) -> bool:
    """Whether the model's code is transformers' own, and did not come with its checkpoint."""
    return type(model).__module__.startswith("transformers.models")


def layer_groups(model: Any, is_wanted: Callable[[nn.Module], bool]) -> list[list[Any]]:
    """The wanted layers. Those of one group are of one kind and read the same input, so one product can serve them."""
    is_fusable = model.config.model_type in FUSABLE and is_stock_code(model)
    groups = []
    for module in model.modules():
        layers = {name: child for name, child in module.named_children() if is_wanted(child)}
        for names in _SIBLINGS:
            if is_fusable and layers.keys() >= set(names) and _are_alike([layers[name] for name in names]):
                groups.append([layers.pop(name) for name in names])
        groups += [[layer] for layer in layers.values()]
    return groups


def _are_alike(layers: list[Any]) -> bool:
    return len({(type(layer), layer.bias is None) for layer in layers}) == 1


def joined_bias(layers: list[Any]) -> torch.Tensor | None:
    return None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])


def share_kernel(layers: list[Any], kernel: Kernel) -> None:
    """`kernel` gives the layers' outputs side by side. The first layer to be called on an input computes them all."""
    if len(layers) == 1:
        set_forward(layers[0], kernel)
        return
    sizes = [layer.out_features for layer in layers]
    held: list[Any] = [None, None]  # an input and its outputs, until the last layer has taken its part

    def part(number: int) -> Kernel:
        def forward(x: torch.Tensor) -> torch.Tensor:
            source, outputs = held
            if source is not x:
                outputs = kernel(x).split_with_sizes(sizes, -1)
            held[:] = (None, None) if number == len(sizes) - 1 else (x, outputs)
            return outputs[number]

        return forward

    for number, layer in enumerate(layers):
        set_forward(layer, part(number))


def set_forward(module: Any, kernel: Kernel) -> None:
    """On several GPUs, `forward` is accelerate's wrapper, which moves the inputs. It has to stay."""
    setattr(module, "_old_forward" if hasattr(module, "_old_forward") else "forward", kernel)
