"""Loading weights: on which device, in which dtype, and how quantized."""

import logging
import os
from typing import Any

import psutil
import torch
import transformers

from cftokens.backends.transformers.hub import explaining, quietly
from cftokens.backends.transformers.network import explaining_memory
from cftokens.core.errors import Error, InputError
from cftokens.core.names import LoadOptions, ModelName


def choose_device(asked: str) -> str:
    """A torch device, or "auto" to spread a model over all GPUs."""
    gpus = torch.cuda.device_count()
    if asked == "auto":
        if gpus and "LOCAL_RANK" in os.environ:  # one of several workers: a GPU each
            return f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}"
        return "auto" if gpus else "mps" if torch.backends.mps.is_available() else "cpu"
    present = ["cpu", *["mps"] * torch.backends.mps.is_available(), *["cuda"] * bool(gpus)]
    present += [f"cuda:{number}" for number in range(gpus)]
    if str(asked) not in present:
        raise InputError(f"There is no device {asked} here. Set --device to one of auto, {', '.join(present)}.")
    return str(asked)


def load_weights(name: ModelName, load: LoadOptions, source: dict[str, Any]) -> Any:
    device = choose_device(load.device)
    smaller = f"Try {name.name}:4bit, or a smaller model such as smol."
    with explaining(name), explaining_memory(smaller), quietly():
        config = transformers.AutoConfig.from_pretrained(name.name, **source)
        kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        # 16-bit logits depend on how the work is batched, and a CPU gains little from them.
        stored = getattr(config, "dtype", None) or torch.float32
        dtype = getattr(torch, name.dtype) if name.dtype else torch.float32 if device == "cpu" else stored
        options = quantization_options(name, load, config, dtype)
        if device == "cpu" and not quantization_of(config)[0]:
            with torch.device("meta"):
                skeleton = kind.from_config(config, trust_remote_code=load.trust_remote_code)
            _check_fits(name, skeleton.num_parameters(), dtype, smaller)
        network, report = kind.from_pretrained(
            name.name, dtype=dtype, device_map=device, output_loading_info=True, **options, **source
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name.label} lacks {len(missing)} weights, such as {missing[0]}. Name a whole language model."
        )
    return network.eval().requires_grad_(False)


def quantization_of(config: Any) -> tuple[str | None, float | None]:
    """4bit, 8bit or another method's name, and the outlier threshold of 8bit."""
    found = getattr(config, "quantization_config", None) or {}
    found = found if isinstance(found, dict) else found.to_dict()
    if found.get("load_in_8bit"):
        return "8bit", float(found.get("llm_int8_threshold", 6))
    method = found.get("quant_method")
    return "4bit" if found.get("load_in_4bit") else getattr(method, "value", method), None


def hush_bitsandbytes() -> None:
    """Its 8-bit layers log one cast each on every pass."""
    logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    return "inputs will be cast" not in str(record.msg)


def quantization_options(name: ModelName, load: LoadOptions, config: Any, dtype: torch.dtype) -> dict[str, Any]:
    already = quantization_of(config)[0]
    if already and name.quantization not in (None, already):
        raise InputError(f"{name.name} is already quantized ({already}). Name it without :{name.quantization}.")
    if already or not name.quantization:
        return {}
    if name.quantization == "4bit":
        options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    else:  # outliers are found over the whole batch, so with them one row would move another
        options = {"load_in_8bit": True, "llm_int8_threshold": float(load.int8_threshold or 0)}
    return {"quantization_config": transformers.BitsAndBytesConfig(**options)}


def _check_fits(name: ModelName, parameters: int, dtype: torch.dtype, remedy: str) -> None:
    """The system kills a process that outgrows memory, and then nobody can say why."""
    needed = parameters * {"4bit": 0.6, "8bit": 1.1}.get(name.quantization or "", dtype.itemsize)
    free = psutil.virtual_memory().available
    if needed > free:
        raise Error(f"{name.label} needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free. {remedy}")
