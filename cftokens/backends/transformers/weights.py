"""Loading weights: in which width, how quantized, and with a word about whatever the load drops or changes."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from cftokens.backends.out_of_memory import explaining_memory, release_memory
from cftokens.backends.transformers import arithmetic, devices, hub, quantization
from cftokens.base.errors import InputError, warn
from cftokens.options.names import QUANTIZATIONS, LoadOptions, ModelName

_BYTES = {"4bit": 0.6, "8bit": 1.1}
# Parts of a checkpoint that writing text does not use: other senses, heads for speculation, old buffers.
_UNUSED = ("vision", "visual", "audio", "projector", "mtp", "inv_freq", "masked_bias", "attn.bias", "position_ids")


def load_weights(name: ModelName, load: LoadOptions, source: dict[str, Any], narrow: bool = True) -> tuple[Any, bool]:
    """The model, and whether it is meant for the default arithmetic. Then its matrices may be narrow."""
    place, smaller = devices.placement(load.device), f"Try {name.name}:4bit, or a smaller model such as smol."
    on_cpu = place["device_map"] == "cpu"
    with hub.explaining(name), explaining_memory(smaller), hub.quietly():
        config = transformers.AutoConfig.from_pretrained(name.name, **source)
        kind, already = _model_class(config), quantization.quantization_of(config)[0]
        # Other quantizers bring kernels of their own, which take 16 bits.
        is_exact = name.is_exact and already in (None, *QUANTIZATIONS)
        own = getattr(config, "dtype", None) or getattr(config.get_text_config(), "dtype", None) or torch.float32
        dtype = getattr(torch, name.dtype) if name.dtype else torch.float32 if is_exact or on_cpu else own
        options = quantization.quantization_options(name, config, dtype)
        width, wider_sizes = _stored_width(name, source) if is_exact and narrow else (None, set())
        if not already:
            with torch.device("meta"):
                skeleton = kind.from_config(config, trust_remote_code=load.trust_remote_code)
            if name.quantization and name.arithmetic:  # a trace that names no arithmetic was not checked then
                quantization.check_experts(name, skeleton)
            if name.keep:
                options["quantization_config"].llm_int8_skip_modules = quantization.modules_to_keep(name, skeleton)
            needed = skeleton.num_parameters() * _BYTES.get(name.quantization or "", (width or dtype).itemsize)
            if on_cpu:
                devices.check_fits(name.label, needed, smaller)
            elif devices.would_offload(place, needed):
                width = None  # accelerate brings offloaded weights back as they were loaded
        with arithmetic.narrowing(width, wider_sizes), _passing_on_warnings(name):
            model, report = kind.from_pretrained(
                name.name, dtype=dtype, output_loading_info=True, **place, **options, **source
            )
    offloaded = set(getattr(model, "hf_device_map", {}).values()) & {"cpu", "disk"} if not on_cpu else set()
    if offloaded and width:  # it only just missed, or memory was taken meanwhile
        del model, report
        release_memory()
        return load_weights(name, load, source, narrow=False)
    if offloaded:
        warn(f"{name.label} does not fit the GPUs, so part of it is offloaded, which is slow. {smaller}")
    _check_report(name, report)
    return model.eval().requires_grad_(False), is_exact


def is_used(key: str) -> bool:
    """Whether a weight of this name may take part in writing text."""
    return not any(part in key for part in _UNUSED)


def _model_class(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    only_with_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return transformers.AutoModelForImageTextToText if only_with_images else transformers.AutoModelForCausalLM


def _stored_width(name: ModelName, source: dict[str, Any]) -> tuple[torch.dtype | None, set[int]]:
    """The 16-bit dtype of most matrices, and the sizes of the others. A config can be wrong, so the files are read."""
    tensors = [
        tensor
        for path in hub.weight_files(name, source)
        for tensor in transformers.modeling_utils.load_state_dict(path, map_location="meta").values()
        if tensor.is_floating_point() and tensor.dim() > 1
    ]
    totals: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        totals[tensor.dtype] += tensor.numel()
    width = max(totals, key=totals.__getitem__, default=None)
    if width not in (torch.bfloat16, torch.float16):
        return None, set()
    return width, {tensor.numel() for tensor in tensors if tensor.dtype != width}


def _check_report(name: ModelName, report: dict[str, Any]) -> None:
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name.label} lacks {len(missing)} weights, such as {missing[0]}. Name a whole language model."
        )
    dropped = sorted(key for key in report["unexpected_keys"] if is_used(key))
    if scale := next((key for key in dropped if "weight_scale" in key), None):
        raise quantization.unknown_quantizer(name, f"it has {scale}")
    if dropped:
        warn(f"{name.label} has {len(dropped)} weights that its architecture does not use, such as {dropped[0]}.")


@contextlib.contextmanager
def _passing_on_warnings(name: ModelName) -> Iterator[None]:
    """A quantizer that cannot run on this machine says so in its log, and dequantizes."""

    def pass_on(record: logging.LogRecord) -> bool:
        warn(f"Loading {name.label}: {record.getMessage()}")
        return False

    logger, handler = logging.getLogger("transformers.quantizers"), logging.Handler()
    handler.addFilter(pass_on)
    before = logger.level, logger.propagate
    logger.setLevel(logging.WARNING)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]
