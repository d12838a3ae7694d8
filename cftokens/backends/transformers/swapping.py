"""Putting one part of a second model into a first, for as long as some texts are read."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from cftokens.backends.protocol import Model, Text
from cftokens.backends.transformers.alike import check_alike
from cftokens.backends.transformers.arithmetic import stored
from cftokens.backends.transformers.blocks import blocks_of
from cftokens.backends.transformers.model import TransformersModel
from cftokens.backends.transformers.quantization import bits_of
from cftokens.backends.transformers.recording import Recording, forward_replaced

EMBEDDINGS, HEAD, STEERING = "embeddings", "head", "steering"

#: What bitsandbytes stores for a weight. In 4 bits, each 64 weights share a scale of 4 bytes.
_QUANTIZED_BYTES = {4: 0.5 + 4 / 64, 8: 1.0}


@dataclass(frozen=True)
class Part:
    layer: int | None
    module: str | None
    #: The paths of its modules, which are the same in both models.
    paths: tuple[str, ...]
    #: How many layers come before it, and so do not change.
    layers_before: int
    #: Whether the second model's steering vector for this layer comes with it.
    steers: bool = False
    #: Whether it is known to be the same in both models, so that there is nothing to measure.
    is_same: bool = False


class ModelPair:
    """Two models of one shape. Neither is changed for longer than a `with` block."""

    def __init__(self, first: Model, second: Model) -> None:
        assert isinstance(first, TransformersModel)
        assert isinstance(second, TransformersModel)
        check_alike(first, second)
        self.first = first.by_modules()
        self.second = second.by_modules()
        self._path, self._blocks = blocks_of(first.network.core, first.info.label)
        self.layers = len(self._blocks)
        self._can_skip = first.network.rewinds and self._skipping_changes_nothing()

    def parts(self, by_module: bool) -> list[Part]:
        """In the order in which they compute."""
        before, after = self._outer_modules()
        parts = [Part(None, EMBEDDINGS, before, 0)]
        steered_layers = self.first.directions.keys() | self.second.directions.keys()
        for layer in range(self.layers):
            block = f"{self._path}.{layer}"
            if not by_module:
                parts.append(Part(layer, None, (block,), layer, steers=layer in steered_layers))
                continue
            for path in self._smallest_modules(block):
                name = path.removeprefix(block).removeprefix(".")
                parts.append(Part(layer, name or None, (path,), layer))
            if layer in steered_layers:
                parts.append(Part(layer, STEERING, (), layer, steers=True))
        parts.append(Part(None, HEAD, after, self.layers))
        return [replace(part, is_same=self._is_same(part)) for part in parts]

    @contextlib.contextmanager
    def recording(self) -> Iterator[Recording]:
        """Notes what the first model's layers give while it reads some texts."""
        recording = Recording(self._blocks)
        with recording.taking() if self._can_skip else contextlib.nullcontext():
            yield recording

    @contextlib.contextmanager
    def swapped(self, part: Part, recording: Recording) -> Iterator[Model]:
        """The first model with this part of the second. It must read the very texts that were recorded."""
        with contextlib.ExitStack() as stack:
            if self._can_skip:
                stack.enter_context(recording.replaying(part.layers_before))
            for path in part.paths:
                stack.enter_context(self._module_swapped(path))
            yield self._with_second_steering(part.layer) if part.steers else self.first

    def bytes_to_keep(self, layer: int) -> int:
        """How much larger the second model's weights are if this layer is left unquantized."""
        embeddings = self.second.network.core.get_input_embeddings()  # they are never quantized
        wide_bytes = stored(embeddings.weight).element_size()
        added = 0.0
        for module in self.second.network.core.get_submodule(f"{self._path}.{layer}").modules():
            if bits := bits_of(module):
                weights = module.in_features * module.out_features
                added += weights * (wide_bytes - _QUANTIZED_BYTES[bits])
        return round(added)

    def _is_same(self, part: Part) -> bool:
        cores = self.first.network.core, self.second.network.core
        pairs = ([core.get_submodule(path) for core in cores] for path in part.paths)
        return not part.steers and all(_are_same(own, other) for own, other in pairs)

    def _with_second_steering(self, layer: int | None) -> Model:
        directions = {at: one for at, one in self.first.directions.items() if at != layer}
        directions |= {at: one for at, one in self.second.directions.items() if at == layer}
        return (self.first.unsteered or self.first).steered(directions)

    @contextlib.contextmanager
    def _module_swapped(self, path: str) -> Iterator[None]:
        parent_path, _, name = path.rpartition(".")
        parent = self.first.network.core.get_submodule(parent_path)
        own = parent._modules[name]
        other = self.second.network.core.get_submodule(path)
        parent._modules[name] = other
        try:
            yield
        finally:
            parent._modules[name] = own

    def _smallest_modules(self, path: str) -> Iterator[str]:
        """The paths of the modules under `path` that hold weights and cannot be taken apart any further."""
        own = self.first.network.core.get_submodule(path)
        other = self.second.network.core.get_submodule(path)
        holds_weights = any(tensor is not None for tensor in (*own._parameters.values(), *own._buffers.values()))
        # An adapter wraps a linear layer in a module with children of its own.
        is_adapted = hasattr(own, "base_layer") or hasattr(other, "base_layer")
        holds_the_layers = not path or self._path.startswith(f"{path}.")
        if not holds_the_layers and (holds_weights or is_adapted or own._modules.keys() != other._modules.keys()):
            yield path
            return
        for name, _ in own.named_children():
            child = f"{path}.{name}".removeprefix(".")
            if child != self._path and name in other._modules:
                yield from self._smallest_modules(child)

    def _outer_modules(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The modules that run before the layers, and those that run after them. One pass shows which are which."""
        called: list[str] = []

        def noting(path: str, forward: Callable[..., Any]) -> Callable[..., Any]:
            def noted(*arguments: Any, **keywords: Any) -> Any:
                called.append(path)
                return forward(*arguments, **keywords)

            return noted

        first_block = f"{self._path}.0"
        with contextlib.ExitStack() as stack:
            for path in (*self._smallest_modules(""), first_block):
                module = self.first.network.core.get_submodule(path)
                stack.enter_context(forward_replaced(module, noting(path, module.forward)))
            self._probe()
        paths = list(dict.fromkeys(called))
        middle = paths.index(first_block)
        return tuple(paths[:middle]), tuple(paths[middle + 1 :])

    def _skipping_changes_nothing(self) -> bool:
        """It does in a few families, whose layers hand each other more than their outputs and the cache."""
        recording = Recording(self._blocks)
        with recording.taking():
            expected = self._probe()
        try:
            with recording.replaying(self.layers - 1):
                return torch.equal(self._probe(), expected)
        except (LookupError, TypeError, RuntimeError):  # the last layer looked for what another would have left for it
            return False

    @torch.inference_mode()
    def _probe(self) -> torch.Tensor:
        """Two passes, so that the second one reads the cache."""
        batch = self.first.batch()
        batch.logits({0: Text([0, 1, 2], [])})
        return batch.logits({0: Text([0, 1, 2], [3])})


def _are_same(own: nn.Module, other: nn.Module) -> bool:
    """False when in doubt. Only a plain module with no parts, such as a norm or the embeddings, can be compared."""
    if own is other:
        return True
    if not (_is_plain(own) and _is_plain(other)) or repr(own) != repr(other):
        return False
    ours = [stored(tensor) for tensor in (*own.parameters(), *own.buffers())]
    theirs = [stored(tensor) for tensor in (*other.parameters(), *other.buffers())]
    return len(ours) == len(theirs) and all(map(_are_equal, ours, theirs))


def _is_plain(module: nn.Module) -> bool:
    return not (module._modules or module._forward_hooks or module._forward_pre_hooks or hasattr(module, "_hf_hook"))


def _are_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A quantized weight has its scales elsewhere."""
    return a.is_floating_point() and (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)
