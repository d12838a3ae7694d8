"""A checkpoint that vLLM is to run."""

import importlib.util
import os

from cftokens.backends.limits import missing_extra
from cftokens.backends.protocol import Model
from cftokens.backends.transformers.loading import Checkpoint
from cftokens.base.errors import InputError
from cftokens.options.names import LoadOptions


class VllmCheckpoint:
    def __init__(self, checkpoint: Checkpoint, load: LoadOptions) -> None:
        self._checkpoint, self._load, name = checkpoint, load, checkpoint.name
        self.revision, self.signature, self.table = checkpoint.revision, checkpoint.signature, checkpoint.table
        self.content_hash = checkpoint.content_hash
        if name.quantization:
            raise InputError(f"The backend vllm cannot do :{name.quantization}. Name a checkpoint that is quantized.")
        if checkpoint.base:
            raise InputError(f"The backend vllm cannot do adapters, such as {name.label}. Merge it into its base.")

    def context(self) -> int:
        self._check()
        limit = (self._load.backend_options or {}).get("max_model_len")
        return limit if isinstance(limit, int) and limit > 0 else self._checkpoint.context()

    def layers_and_width(self) -> tuple[int, int]:
        return self._checkpoint.layers_and_width()

    def load(self, load: LoadOptions) -> Model:
        self._check()
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
        from cftokens.backends.vllm.model import VllmModel

        return VllmModel(self._checkpoint, load)

    def _check(self) -> None:
        if not importlib.util.find_spec("vllm"):
            raise missing_extra(f"{self._checkpoint.name.label} needs vLLM, which", "vllm")
        if self._checkpoint.config().is_encoder_decoder:
            raise InputError("The backend vllm cannot do encoder-decoder models. Use the model without :vllm.")
