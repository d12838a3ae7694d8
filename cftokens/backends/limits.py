"""What a backend cannot do, which is refused before any work. docs/backends.md has the table."""

from collections.abc import Collection

from cftokens.base.errors import InputError
from cftokens.options.names import LLAMA_CPP, VLLM
from cftokens.options.settings import Settings


def check_settings(backend: str | None, settings: Settings, is_observed: bool = False) -> None:
    lacking = {
        (LLAMA_CPP, "--draft", "Drop it: a pass of several tokens would change its logits"): settings.draft,
        (VLLM, "--draft", "Give it a --backend-option speculative_config=... instead"): settings.draft,
        (VLLM, f"--decoder {settings.decoder}", "Use the model without :vllm"): settings.decoder != "plain",
        (VLLM, f"--coupling {settings.coupling}", "Use --coupling step"): settings.coupling != "step",
        (VLLM, "--observed", "Use the model without :vllm"): is_observed,
        (VLLM, "constrained replies", "Use the model without :vllm"): settings.constraint,
    }
    for (name, option, remedy), is_asked in lacking.items():
        if name == backend and is_asked:
            raise InputError(f"The backend {backend} cannot do {option}. {remedy}.")


def check_steering(backend: str | None, layers: Collection[int]) -> None:
    if backend == VLLM:
        raise InputError("The backend vllm cannot do --steer. Use the model without :vllm, or as a GGUF file.")
    if backend == LLAMA_CPP and 0 in layers:
        raise InputError(
            "The backend llama.cpp cannot steer layer 0. Use vectors without direction.0, or transformers."
        )


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(f'{what} is not installed. In the folder of cftokens, run: pip install ".[{extra}]"')
