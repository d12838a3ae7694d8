"""Reading a file of steering vectors, and keeping track of the models that are steered by one."""

import re
import weakref
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch
import torch

from cftokens.backends.limits import check_steering
from cftokens.backends.protocol import Directions, Files, Model
from cftokens.base.errors import InputError, brief
from cftokens.base.files import PathLike
from cftokens.options.layers import check_layers
from cftokens.options.steering import Steering, fingerprint_of

_TENSOR_NAME = re.compile(r"direction\.(0|[1-9][0-9]{0,5})")


@dataclass(frozen=True)
class Vectors:
    """What a steering file holds."""

    steering: Steering
    #: Already multiplied by the scale.
    directions: Directions

    @classmethod
    def read(cls, steering: Steering) -> "Vectors":
        directions = {}
        for name, tensor in _tensors(steering.path).items():
            found = _TENSOR_NAME.fullmatch(name)
            if not found:
                raise InputError(
                    f"{steering.path} has a tensor named {name!r}. A steering file holds only tensors named"
                    " direction.N, where N is a layer's number."
                )
            direction = tensor.float().squeeze()
            if not tensor.is_floating_point() or direction.dim() != 1 or not direction.isfinite().all():
                raise InputError(
                    f"In {steering.path}, {name} is not one vector of finite floating-point numbers:"
                    f" it is {tensor.dtype} of shape {list(tensor.shape)}. Save it as a vector in float32."
                )
            directions[int(found[1])] = direction * steering.scale
        if not directions:
            raise InputError(f"{steering.path} holds no tensor. Save a vector in it under a name like direction.15.")
        return cls(steering, directions)

    def check_fits(self, model: Model | Files, label: str) -> None:
        layers, width = model.layers_and_width()
        path = self.steering.path
        for layer, direction in self.directions.items():
            if len(direction) != width:
                raise InputError(
                    f"In {path}, direction.{layer} has the width {len(direction)}, but the layers of {label} have"
                    f" the width {width}. Use vectors that were made for this model."
                )
        check_layers(self.directions, layers, label, path)


class SteeredModels:
    """A steered model shares its weights with the plain one, so steering it otherwise loads nothing."""

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[tuple, Model] = weakref.WeakValueDictionary()
        self._paths: dict[str, str] = {}  # where each file was last seen, by its fingerprint

    def asked_for(self, given: PathLike | None) -> Steering | None:
        """From the option --steer."""
        steering = Steering.of(given)
        if steering:
            self._paths[steering.fingerprint] = steering.path
        return steering

    def _as_recorded(self, steering: Steering) -> Steering:
        """A trace's steering, once it is certain that the file is still the same."""
        for path in (steering.path, self._paths.get(steering.fingerprint, steering.path)):
            if Path(path).is_file() and fingerprint_of(Path(path)) == steering.fingerprint:
                return replace(steering, path=path)
        if Path(steering.path).is_file():
            raise InputError(
                f"The steering file {steering.path} has changed since the trace was made. Restore it, or give the"
                f" vectors to use with --steer FILE:{steering.scale:g}."
            )
        raise InputError(
            f"The steering file {steering.path} is gone, and the trace was made with it."
            f" Give its new place with --steer FILE:{steering.scale:g}."
        )

    def vectors(self, given: PathLike | None, recorded: Steering | None = None) -> Vectors | None:
        """Those of the option --steer, or if that is not given, those that a trace records."""
        steering = self._as_recorded(recorded) if recorded and given is None else self.asked_for(given)
        return Vectors.read(steering) if steering else None

    def get(self, model: Model, vectors: Vectors | None) -> Model:
        """The model with these vectors, in the place of any that it has. Arms that get the same one share a batch."""
        plain = model.unsteered or model
        if vectors is None:
            return plain
        key = id(plain), vectors.steering, vectors.steering.path
        steered = self._alive.get(key)
        if steered is None:
            check_steering(plain.info.backend, vectors.directions)
            vectors.check_fits(plain, plain.info.label)
            steered = plain.steered(vectors.directions)
            steered.unsteered = plain
            label = plain.info.label + vectors.steering.label_ending
            steered.info = replace(plain.info, label=label, steering=vectors.steering)
            self._alive[key] = steered
        return steered


def _gguf_tensors(path: str) -> dict[str, torch.Tensor]:
    import gguf  # most commands have no use for it

    tensors = gguf.GGUFReader(path).tensors
    return {tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in tensors}


def _tensors(path: str) -> dict[str, torch.Tensor]:
    try:
        data = Path(path).read_bytes()
        if data.startswith(b"GGUF"):
            return _gguf_tensors(path)
        return safetensors.torch.load(data)
    except Exception as error:  # these readers raise anything at all on a damaged file
        raise InputError(
            f"Cannot read {path} as a GGUF or safetensors file ({brief(error)}). Save the vectors in one of those."
        ) from None
