"""What this machine has: its libraries, its backends and its devices."""

import importlib.metadata
import platform

import psutil
import torch

from cftokens.backends.diagnosis import Device
from cftokens.backends.transformers.devices import device_names
from cftokens.base.errors import brief
from cftokens.options.names import LLAMA_CPP, VLLM

_LIBRARIES = ("cftokens", "torch", "triton", "transformers", "tokenizers", "accelerate", "bitsandbytes", "peft")
_BACKEND_PACKAGES = {"transformers": "transformers", LLAMA_CPP: "llama-cpp-python", VLLM: "vllm"}


def versions() -> dict[str, str | None]:
    system = {"system": platform.platform(), "python": platform.python_version()}
    return {**system, **{name: _version(name) for name in _LIBRARIES}, "cuda": torch.version.cuda}


def backends() -> dict[str, str | None]:
    """They are not imported, which for vLLM takes long."""
    return {backend: _version(package) for backend, package in _BACKEND_PACKAGES.items()}


def devices() -> tuple[Device, ...]:
    return tuple(Device(name, _description(name)) for name in device_names())


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _description(name: str) -> str:
    if name == "mps":
        return "Apple's GPU"
    if name == "cpu":
        kind = f"{platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
        return f"{kind}, {psutil.cpu_count()} logical cores, {psutil.virtual_memory().total / 1e9:.0f} GB"
    try:
        gpu = torch.cuda.get_device_properties(name)
    except RuntimeError as error:  # a driver that is too old still lists its GPUs
        return f"cannot be used: {brief(error)}"
    return f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 1e9:.0f} GB"
