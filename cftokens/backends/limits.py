"""What a backend cannot do, which is refused before any work. docs/models.md has the table."""

from collections.abc import Collection

from cftokens.base.errors import InputError
from cftokens.options.names import LLAMA_CPP, SERVER, VLLM
from cftokens.options.settings import SERVER_NOISE, Settings
from cftokens.records.trace import ModelInfo


def check_settings(backend: str | None, settings: Settings, is_observed: bool = False) -> None:
    is_step = settings.coupling in ("step", SERVER_NOISE)
    lacking = {
        (LLAMA_CPP, "--draft", "Drop it: a pass of several tokens would change its logits"): settings.draft,
        (VLLM, "--draft", "Give it a --backend-option speculative_config=... instead"): settings.draft,
        (VLLM, f"--decoder {settings.decoder}", "Use the model without :vllm"): settings.decoder != "plain",
        (VLLM, f"--coupling {settings.coupling}", "Use --coupling step"): not is_step,
        (VLLM, "--observed", "Use the model without :vllm"): is_observed,
        (VLLM, "constrained replies", "Use the model without :vllm"): settings.constraint,
        (VLLM, "--top-logprobs", "Use the model without :vllm"): settings.top_logprobs,
        (SERVER, "--draft", "Give the draft to the server itself"): settings.draft,
        (SERVER, f"--decoder {settings.decoder}", "Use a local model"): settings.decoder != "plain",
        (SERVER, f"--coupling {settings.coupling}", "Use --coupling step"): not is_step,
        (SERVER, "--observed", "Use a local model"): is_observed,
    }
    for (name, option, remedy), is_asked in lacking.items():
        if name == backend and is_asked:
            raise InputError(f"The backend {backend} cannot do {option}. {remedy}.")


def check_server_settings(info: ModelInfo, settings: Settings, is_edited: bool = False) -> None:
    """What only some servers can do."""
    if info.noise == "tokens" and settings.repetition_penalty != 1:
        raise InputError(
            f"--repetition-penalty scales a model's logits, and {info.label} gives only probabilities."
            " Use --presence-penalty, or --coupling server."
        )
    lacking = {"--pattern": settings.pattern, "--one-of": settings.one_of, "an edit of its text": is_edited}
    for what, is_asked in lacking.items():
        if info.hides_tokens and is_asked:
            raise InputError(
                f"{info.label} gives whole replies, so it cannot do {what}. Use a local model, or llama-server with"
                " our noise."
            )


def check_steering(backend: str | None, layers: Collection[int]) -> None:
    if backend == SERVER:
        raise InputError("A server cannot do --steer. Use the model's own files.")
    if backend == VLLM:
        raise InputError("The backend vllm cannot do --steer. Use the model without :vllm, or as a GGUF file.")
    if backend == LLAMA_CPP and 0 in layers:
        raise InputError(
            "The backend llama.cpp cannot steer layer 0. Use vectors without direction.0, or transformers."
        )


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(f'{what} is not installed. In the folder of cftokens, run: pip install ".[{extra}]"')
