"""Quantized layers: which a checkpoint may get, and how they compute so that no row moves another."""

import logging
import re
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING
from transformers.quantizers.base import get_keys_to_not_convert

from cftokens.backends.transformers.arithmetic import Product
from cftokens.backends.transformers.blocks import blocks_of
from cftokens.backends.transformers.layers import Kernel, set_forward
from cftokens.base.errors import InputError
from cftokens.options.names import ModelName

# What bitsandbytes takes for 1 / 127^2 and 1 / 127.
INT8_UNIT, OUTLIER_UNIT = 6.200124e-05, 7.874015718698502e-3


def quantization_of(config: Any) -> tuple[str | None, float | None]:
    """4bit, 8bit or another method's name, and the outlier threshold of 8bit."""
    parts = (config, config.get_text_config())
    found: Any = next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), {})
    found = found if isinstance(found, dict) else found.to_dict()
    if found.get("load_in_8bit"):
        return "8bit", float(found.get("llm_int8_threshold", 6))
    method = found.get("quant_method") or ("an unnamed method" if found else None)
    return "4bit" if found.get("load_in_4bit") else getattr(method, "value", method), None


def quantization_options(name: ModelName, config: Any, dtype: torch.dtype) -> dict[str, Any]:
    already = quantization_of(config)[0]
    if already not in (None, "4bit", "8bit", *AUTO_QUANTIZATION_CONFIG_MAPPING):
        raise unknown_quantizer(name, already)
    if already and name.quantization not in (None, already):
        raise InputError(f"{name.name} is already quantized ({already}). Name it without :{name.quantization}.")
    if already and name.keep:
        raise InputError(
            f"{name.name} is already quantized ({already}), so it has no unquantized layer to keep."
            " Name the checkpoint that it was made from."
        )
    if already or not name.quantization:
        return {}
    if name.quantization == "4bit":
        options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    else:
        options = {"load_in_8bit": True, "llm_int8_threshold": float(6 if name.threshold is None else name.threshold)}
    return {"quantization_config": transformers.BitsAndBytesConfig(**options)}


def modules_to_keep(name: ModelName, skeleton: Any) -> list[str]:
    """Patterns for what stays unquantized: the layers of `keep=`, and whatever transformers leaves out by itself."""
    path, _ = blocks_of(skeleton, name.label)
    return [*get_keys_to_not_convert(skeleton), *(re.escape(f"{path}.{layer}.") for layer in name.keep)]


def unknown_quantizer(name: ModelName, sign: str | None) -> InputError:
    return InputError(
        f"{name.label} is quantized in a way that transformers cannot read ({sign}), so its weights would be wrong."
        " Use the checkpoint that it was made from."
    )


def check_experts(name: ModelName, skeleton: Any) -> None:
    if any(weight.dim() == 3 and "expert" in path for path, weight in skeleton.named_parameters()):
        raise InputError(
            f"bitsandbytes cannot quantize the experts of {name.name}, and they are nearly all of its weights."
            f" Name it without :{name.quantization}, or use a checkpoint that was quantized by its makers."
        )


def bits_of(module: Any) -> int | None:
    """4 or 8 for a quantized layer of bitsandbytes. The adapter that PEFT puts around one has the same class name."""
    if not type(module).__module__.startswith("bitsandbytes"):
        return None
    return {"Linear4bit": 4, "Linear8bitLt": 8}.get(type(module).__name__)


def widen_4bit(model: Any) -> None:
    """4-bit values times their scales do not fit 16 bits, so they are dequantized to float32."""
    for layer in model.modules():
        if bits_of(layer) == 4:
            layer.weight.quant_state.dtype = layer.compute_dtype = torch.float32
            layer.compute_type_is_set = True
            layer.support_avx512bf16_for_cpu = False  # that kernel computes in bf16


def find_outliers_by_token(model: Any, threshold: float, product: Product) -> None:
    for layer in model.modules():
        if bits_of(layer) == 8:
            kernel = int8_kernel(_times(layer.weight.data, product), layer.weight.SCB, layer.bias, threshold)
            set_forward(layer, kernel)


def _times(weight: torch.Tensor, product: Product) -> Kernel:
    return lambda x: product(x, weight)


def int8_kernel(integers: Kernel, scales: torch.Tensor, bias: torch.Tensor | None, threshold: float) -> Kernel:
    """LLM.int8() as bitsandbytes computes it in a pass of one token. `integers` multiplies by the 8-bit weights.

    bitsandbytes takes a column for an outlier if it is one in any token of the pass. Here each token has its own.
    """
    outlier_scales = scales * OUTLIER_UNIT

    def forward(x: torch.Tensor) -> torch.Tensor:
        rounded = x.half().float()
        sizes = rounded.abs()
        largest = sizes.amax(-1, keepdim=True)
        # A CPU can look, and mostly finds none. A GPU would have to be waited for.
        if has_outliers := bool(threshold) and (not x.is_cpu or float(largest.max()) >= threshold):
            is_outlier = sizes >= threshold
            rounded.masked_fill_(is_outlier, 0)
            largest = sizes.masked_fill_(is_outlier, 0).amax(-1, keepdim=True)
        rounded.mul_(127 / largest.clamp_(min=1e-30)).round_()  # a row of zeros stays one
        if has_outliers:
            output, outliers = integers(torch.stack([rounded, x.float() * is_outlier]))
        else:
            output = integers(rounded)  # float32 adds integers exactly, up to 2^24
        output = output.mul_(largest * scales).mul_(INT8_UNIT)
        if bias is not None:
            output.add_(bias)
        return (output.add_(outliers.mul_(outlier_scales)) if has_outliers else output).to(x.dtype)

    return forward


def hush_bitsandbytes() -> None:
    """Its 8-bit layers log one cast each on every pass, and it asks for a bf16 kernel that float32 has no use for."""
    for name in ("bitsandbytes.autograd._functions", "bitsandbytes.backends.cpu.ops"):
        logging.getLogger(name).addFilter(_matters)


def _matters(record: logging.LogRecord) -> bool:
    return not any(words in str(record.msg) for words in ("inputs will be cast", "Failed to load CPU gemm_4bit"))
