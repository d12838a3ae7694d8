"""Which parts of a model make it differ from another."""

from dataclasses import dataclass

from cftokens.base.results import Viewable


@dataclass(frozen=True)
class LocatedPart:
    """What changes when this one part of the second model is put into the first."""

    #: None for the embeddings and the head.
    layer: int | None
    #: A name inside the layer, such as mlp.down_proj, or embeddings or head. None for a whole layer.
    module: str | None
    #: The mean KL divergence from the first model's next-token distribution, in nats a token.
    kl: float
    #: The share of steps at which the same noise picks another token.
    flip_rate: float


@dataclass(frozen=True)
class Keep:
    """A variant of a quantized model that leaves its most harmful layers unquantized."""

    #: Its name, such as smol:4bit:keep=0+28-31.
    model: str
    layers: tuple[int, ...]
    #: How much larger its weights are than those of the quantized model that was given.
    added_bytes: int


@dataclass(frozen=True)
class Location(Viewable):
    #: The labels of the first model and of the second.
    model: str
    to: str
    #: layer or module.
    by: str
    #: How many of the first model's texts were measured, and how many tokens they have.
    texts: int
    tokens: int
    #: Those of the whole second model.
    kl: float
    flip_rate: float
    #: The largest KL first.
    parts: tuple[LocatedPart, ...]
    #: Only if the second model is the first one's 4-bit or 8-bit variant.
    keep: Keep | None
