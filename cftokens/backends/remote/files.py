"""A server's model, before anything has been asked of it."""

import functools

from cftokens.backends.limits import check_server_settings
from cftokens.backends.protocol import Model
from cftokens.backends.remote.deployment import OLLAMA, Deployment
from cftokens.backends.remote.llama_server import LlamaServerModel
from cftokens.backends.remote.whole_replies import ReplyModel
from cftokens.base.errors import InputError
from cftokens.base.spelling import flag
from cftokens.options.names import LoadOptions, ModelName
from cftokens.options.settings import Settings
from cftokens.text.table import TokenTable


class ServerFiles:
    """Making one asks the server what it has."""

    def __init__(self, name: ModelName, load: LoadOptions) -> None:
        self._deployment = Deployment.find(name, load)
        self.revision = self._deployment.revision
        self.signature = (self._deployment,)

    def check(self, settings: Settings, is_edited: bool) -> None:
        check_server_settings(self._deployment.info(), settings, is_edited)
        for name in ("top_k", "min_p", "repetition_penalty"):
            if self._deployment.maker == OLLAMA and getattr(settings, name) != getattr(Settings, name):
                raise InputError(f"Ollama would ignore {flag(name)}. Drop it, and set it in the model's Modelfile.")

    def content_hash(self) -> None:
        return None

    def table(self) -> TokenTable:
        return _model_of(self._deployment).table

    def context(self) -> int:
        return _model_of(self._deployment).context

    def layers_and_width(self) -> tuple[int, int]:
        raise InputError("A server's layers cannot be reached. Use the model's own files.")

    def load(self, load: LoadOptions) -> Model:
        return _model_of(self._deployment)


@functools.lru_cache(8)
def _model_of(deployment: Deployment) -> Model:
    """It holds no weights, and reading a server's tokens takes a second."""
    return LlamaServerModel(deployment) if deployment.noise == "tokens" else ReplyModel(deployment)
