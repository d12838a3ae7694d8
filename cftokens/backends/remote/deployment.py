"""What is behind a URL: which model, and how much of our noise the server can use."""

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import msgspec

from cftokens.backends.remote.connection import Connection
from cftokens.base.errors import InputError, Rejected
from cftokens.base.keys import key_of
from cftokens.options.names import SERVER, LoadOptions, ModelName
from cftokens.options.urls import key_for
from cftokens.records.trace import NOISE_VERSION, ModelInfo

LLAMA_SERVER, VLLM_SERVER, OLLAMA = "llamacpp", "vllm", "ollama"
_MOST_NAMED = 12


class Listed(msgspec.Struct):
    """An entry of /models. All but the first two fields are some server's own."""

    id: str
    owned_by: str | None = None
    max_model_len: int | None = None
    meta: dict[str, Any] | None = None
    cftokens: dict[str, Any] | None = None


class _Listing(msgspec.Struct):
    data: list[Listed] | None


class _Slot(msgspec.Struct):
    n_ctx: int = 0


class Properties(msgspec.Struct):
    """llama-server's /props."""

    default_generation_settings: _Slot
    total_slots: int
    eos_token: str
    bos_token: str = ""
    chat_template: str = ""
    model_path: str = ""
    build_info: str = ""


@dataclass(frozen=True)
class Deployment:
    """Two are equal if the server says the same of both."""

    name: ModelName
    model: str
    revision: str
    #: As in a trace's `model`.
    noise: str
    #: Which program the server is, as far as it says.
    maker: str | None
    #: In tokens, if the server says.
    context: int | None
    connection: Connection
    listed: Listed = field(compare=False)
    properties: Properties | None = field(compare=False)

    @classmethod
    def find(cls, name: ModelName, load: LoadOptions) -> "Deployment":
        url, _, wanted = name.name.partition("#")
        options = tuple((key, value) for key, value in (load.backend_options or {}).items() if key in _OPTIONS)
        connection = _connection(url, key_for(url, load.api_key_env or {}), msgspec.json.encode(options))
        listed = _listed(connection, wanted)
        maker = _maker(connection, listed)
        properties = _properties(connection, listed) if maker == LLAMA_SERVER else None
        revision, context = listed.id, listed.max_model_len
        if properties:
            revision += "@" + key_of(properties.model_path, listed.meta, properties.chat_template)[:12]
            context = properties.default_generation_settings.n_ctx
        noise = "own" if name.server_samples else _best_noise(connection, listed, properties)
        return cls(name, listed.id, revision, noise, maker, context, connection, listed, properties)

    def info(self, vocabulary: str = "", quantization: str | None = None) -> ModelInfo:
        """No server says how it rounds. Most keep 16 bits at best."""
        return ModelInfo(
            label=self.name.label,
            name=self.name.name,
            revision=self.revision,
            dtype="float16",
            quantization=quantization,
            int8_threshold=None,
            device=SERVER,
            vocabulary=vocabulary,
            arithmetic=self.properties.build_info if self.properties else None,
            backend=SERVER,
            noise=self.noise,
        )


_OPTIONS = ("timeout", "retries")


@functools.lru_cache(16)
def _connection(url: str, key: str | None, options: bytes) -> Connection:
    return Connection(url, key, dict(msgspec.json.decode(options)))


def _listed(connection: Connection, wanted: str) -> Listed:
    """A server may answer to any name with its one model. So a name that it does not list is refused."""
    try:
        listing: Any = connection.greet("/models", _Listing | list[Listed])  # type: ignore[arg-type]
    except Rejected as rejection:
        if wanted:  # some hosted APIs have no list
            return Listed(wanted)
        raise InputError(
            f"The server {connection.url} does not list its models (status {rejection.status}). Check that this is"
            " its base URL, which usually ends in /v1. If so, add #MODEL to it."
        ) from None
    models: list[Listed] = listing if isinstance(listing, list) else listing.data or []
    if len(models) == 1 and not wanted:
        return models[0]
    for spelling in (wanted, f"{wanted}:latest", f"models/{wanted}"):
        for model in models:
            if model.id == spelling:
                return model
    if not models:
        raise InputError(f"The server {connection.url} has no model. Load one there.")
    names = ", ".join(model.id for model in models[:_MOST_NAMED]) + (" and more" if models[_MOST_NAMED:] else "")
    cause = f"has no model {wanted!r}" if wanted else "has several models"
    raise InputError(f"The server {connection.url} {cause}. Add #MODEL to the URL, with one of: {names}.")


def _maker(connection: Connection, listed: Listed) -> str | None:
    """Ollama gives a model's namespace as its owner, and ends every name in a tag."""
    if ":" in listed.id and listed.owned_by not in (LLAMA_SERVER, VLLM_SERVER, "cftokens"):
        with contextlib.suppress(Rejected):
            if "version" in connection.ask(connection.at_root("/api/version"), dict):
                return OLLAMA
    return listed.owned_by


def _properties(connection: Connection, listed: Listed) -> Properties | None:
    """None if a proxy lets only OpenAI's routes through."""
    with contextlib.suppress(Rejected):
        return connection.ask(connection.at_root(f"/props?model={quote(listed.id)}"), Properties)
    return None


def _best_noise(connection: Connection, listed: Listed, properties: Properties | None) -> str:
    if properties and "n_vocab" in (listed.meta or {}):
        return "tokens"
    if listed.cftokens == {"coupling": "step", "noise_version": NOISE_VERSION}:
        return "seed"
    return "seed" if listed.owned_by == VLLM_SERVER and _has_our_processor(connection, listed) else "own"


def _has_our_processor(connection: Connection, listed: Listed) -> bool:
    """It refuses an option that it lacks, and names those that it has. Without it, vLLM writes one token."""
    body = {"model": listed.id, "prompt": "a", "max_tokens": 1, "vllm_xargs": {"cf_probe": 1}}
    try:
        connection.ask("/completions", dict, body)
    except Rejected as rejection:
        return "cf_seed" in rejection.reason
    return False
