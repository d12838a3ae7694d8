"""Whether two models are so alike that a part of one can stand in for that part of the other."""

from typing import Any

from cftokens.backends.transformers.model import TransformersModel
from cftokens.base.errors import InputError

#: The fields of a config in which the two models must agree, and what a message calls them.
_SHAPE = {
    "model_type": "architecture",
    "num_hidden_layers": "number of layers",
    "hidden_size": "width",
    "intermediate_size": "feed-forward width",
    "num_attention_heads": "number of attention heads",
    "num_key_value_heads": "number of key-value heads",
    "head_dim": "width of an attention head",
}
_ONE_SHAPE = "Give two models of one shape, such as a model and its quantization or its fine-tune"
_ONE_WAY = "Load both in the same way"

Labels = tuple[str, str]


def check_shapes(labels: Labels, first_config: Any, second_config: Any) -> None:
    """This much can be told before any weights are read."""
    first, second = first_config.get_text_config(), second_config.get_text_config()
    for field, words in _SHAPE.items():
        _check(labels, words, _field(first, field), _field(second, field), _ONE_SHAPE)


def check_alike(first: TransformersModel, second: TransformersModel) -> None:
    labels = first.info.label, second.info.label
    check_shapes(labels, first.network.config, second.network.config)
    _check(labels, "number of token ids", first.columns.width, second.columns.width, _ONE_SHAPE)
    # A fine-tune may have other stop tokens, or give a use to special ones. Those have no text.
    for token, piece in first.table.pieces.items():
        other = second.table.pieces.get(token)
        if piece and other and piece != other:
            _check(labels, f"text of token {token}", piece, other, "Give two models with one tokenizer")
    _check(labels, "dtype", first.info.dtype, second.info.dtype, _ONE_WAY)
    _check(labels, "device", first.network.device, second.network.device, _ONE_WAY)
    _check(labels, "attention implementation", _attention(first), _attention(second), _ONE_WAY)


def _field(config: Any, name: str) -> Any:
    """`getattr` raises an error for a field that can vary by layer, as in Gemma 4."""
    return vars(config).get(config.attribute_map.get(name, name))


def _attention(model: TransformersModel) -> str:
    """Ours takes the same masks as sdpa."""
    name = str(model.network.config._attn_implementation)
    return "sdpa" if name.startswith("cftokens") else name


def _check(labels: Labels, what: str, first: Any, second: Any, remedy: str) -> None:
    if first != second:
        difference = f"the {what} differs ({second} and {first})"
        raise InputError(f"A part of {labels[1]} cannot be put into {labels[0]}: {difference}. {remedy}.")
