"""Finding a named model's files, and saying why when they cannot be had."""

import contextlib
import functools
import glob
import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub import errors as hub_errors

from cftokens.base import files
from cftokens.base.errors import Error, InputError, brief
from cftokens.base.hashes import hash_of_files
from cftokens.options.names import ALIASES, DEFAULT_MODEL, LoadOptions, ModelName
from cftokens.text.table import TokenTable

_HUB_SECONDS = 30
ADAPTER = "adapter_config.json"
_CONFIGS = ("config.json", ADAPTER)
_WEIGHTS = ("*.safetensors", "*.bin", "config.json")
_ALL_FILES: tuple[str, ...] = (
    *_WEIGHTS,
    "*config.json",
    "*token*",
    "vocab.*",
    "merges.txt",
    "*.model",
    "chat_template.*",
)
_ALL_FILES += ("*.index.json", "*.py")


def locate(name: ModelName, load: LoadOptions) -> dict[str, Any]:
    """Arguments for `from_pretrained`, with a Hub model pinned to one commit."""
    source = {"cache_dir": load.cache_dir, "trust_remote_code": load.trust_remote_code}
    if name.is_folder:
        if not Path(name.name).is_dir():
            raise InputError(f"The model folder {name.name} is gone. Name the model's new place.")
        return source
    for needed in _CONFIGS:
        try:
            path = huggingface_hub.hf_hub_download(name.name, needed, revision=name.revision, cache_dir=load.cache_dir)
            return source | {"revision": Path(path).parent.name}
        except hub_errors.EntryNotFoundError as error:  # the repository is there, or else the Hub is not
            failure = error
        except Exception as error:
            raise _explain(name, error) from None
    if isinstance(failure, hub_errors.LocalEntryNotFoundError):
        raise _explain(name, failure)
    raise InputError(f"{name.name} has no config.json, so it is no transformers model or adapter. Name one that is.")


def is_downloaded(name: ModelName, load: LoadOptions) -> bool:
    """Whether some of its weights are on this machine."""
    if name.is_folder:
        return True
    cached = (huggingface_hub.try_to_load_from_cache(name.name, one, load.cache_dir, name.revision) for one in _CONFIGS)
    folders = [Path(path).parent for path in cached if isinstance(path, str)]
    return any(any(folder.glob(pattern)) for folder in folders for pattern in ("*.safetensors", "*.bin"))


def check_reachable(name: ModelName) -> None:
    """When the Hub does not answer, a download takes whichever commit was seen last. That may not be today's."""
    is_pinned = re.fullmatch(r"[\da-f]{40}", name.revision or "")
    if name.is_folder or is_pinned or huggingface_hub.constants.HF_HUB_OFFLINE:
        return
    repository = name.name.partition(":")[0]
    try:
        huggingface_hub.model_info(repository, revision=name.revision, timeout=_HUB_SECONDS)
    except Exception as error:
        raise InputError(
            f"A gate needs today's commit of {repository}, and the Hub did not give it ({brief(error)})."
            " Check the name and the network. To use the downloaded copy, set HF_HUB_OFFLINE=1."
        ) from None


def _file(name: ModelName, file: str, source: dict[str, Any]) -> str | None:
    where = {"cache_dir": source["cache_dir"], "revision": source.get("revision")}
    lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return transformers.utils.cached_file(name.name, file, **where, **lenient)


def adapter_config(name: ModelName, source: dict[str, Any]) -> dict[str, Any] | None:
    """If the name is that of a PEFT adapter, which has no config.json."""
    path = None if _file(name, "config.json", source) else _file(name, ADAPTER, source)
    return files.read_json(path) if path else None


def adapter_weights_file(name: ModelName, source: dict[str, Any]) -> str | None:
    return _file(name, "adapter_model.safetensors", source) or _file(name, "adapter_model.bin", source)


def has_tokenizer(name: ModelName, source: dict[str, Any]) -> bool:
    return bool(_file(name, "tokenizer_config.json", source))


def weight_files(name: ModelName, source: dict[str, Any]) -> list[str]:
    for whole in ("model.safetensors", "pytorch_model.bin"):
        if path := _file(name, whole, source):
            return [path]
        if index := _file(name, f"{whole}.index.json", source):
            where = {"cache_dir": source["cache_dir"], "revision": source.get("revision")}
            return transformers.utils.hub.get_checkpoint_shard_files(name.name, index, **where)[0]
    return []


def load_table(name: ModelName, source: dict[str, Any], base: tuple[ModelName, dict] | None = None) -> TokenTable:
    """A model's tokens, from its tokenizer and its stop ids. No weights are read. An adapter has a `base`."""
    model, where = base or (name, source)
    with explaining(name), quietly():
        name, source = (name, source) if base and has_tokenizer(name, source) else (model, where)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name.name, mistral_format=False, **source)
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise InputError(f"{name.label} has no tokenizer files. Save its tokenizer beside the weights.")
        if not tokenizer.chat_template and (path := _file(name, "chat_template.json", source)):  # a processor's
            tokenizer.chat_template = files.read_json(path)["chat_template"]
        configs = []
        for kind in (transformers.GenerationConfig, transformers.AutoConfig):
            with contextlib.suppress(OSError, ValueError):
                configs.append(kind.from_pretrained(model.name, **where))
    stop_ids = getattr(configs[0], "eos_token_id", None) if configs else None
    return TokenTable(tokenizer, stop_ids, any(getattr(config, "is_encoder_decoder", False) for config in configs))


def signature(folder: str, patterns: Sequence[str] = _ALL_FILES) -> tuple:
    """What changes when one of a model's files does."""
    found = ((path, path.stat()) for path in sorted({path for one in patterns for path in Path(folder).glob(one)}))
    return tuple((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in found)


def file_fingerprint(path: str) -> str:
    return _fingerprint(signature(str(Path(path).parent), [glob.escape(Path(path).name)]))


def folder_fingerprint(folder: str) -> str:
    """A revision for local weights: a hash of samples from all through each file."""
    return _fingerprint(signature(folder, _WEIGHTS if Path(folder, "config.json").exists() else (*_WEIGHTS, ADAPTER)))


def content_hash(folder: str) -> str:
    """Of the weights, the config, the tokenizer and any code."""
    return hash_of_files(path for path, *_ in signature(folder) if path.is_file())


@functools.lru_cache(64)
def _fingerprint(listing: tuple) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for path, size, *_ in listing:
        with path.open("rb") as file:
            for at in range(0, size, max(4096, size // 1024)):
                file.seek(at)
                digest.update(file.read(4096))
    return digest.hexdigest()


def same_model(repository: str, commits: Sequence[str], load: LoadOptions) -> bool:
    """Whether commits are known to hold the same weights, config and tokenizer: from the cache, or else the Hub."""

    def cached(commit: str) -> object:
        config = huggingface_hub.try_to_load_from_cache(repository, "config.json", load.cache_dir, commit)
        return content_hash(str(Path(config).parent)) if isinstance(config, str) else commit

    def listed(commit: str) -> object:
        tree = huggingface_hub.list_repo_tree(repository, revision=commit)
        return frozenset((file.path, file.blob_id) for file in tree if any(map(Path(file.path).match, _ALL_FILES)))

    try:
        return len(set(map(cached, commits))) == 1 or len(set(map(listed, commits))) == 1
    except Exception:  # whatever keeps the Hub from answering
        return False


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keep transformers' notes and loading bars from the user, and leave its settings as they were."""
    logs = transformers.utils.logging
    verbosity, hook = logs.get_verbosity(), logs.set_tqdm_hook(_no_bar)
    logs.set_verbosity_error()
    try:
        yield
    finally:
        logs.set_verbosity(verbosity)
        logs.set_tqdm_hook(hook)


def _no_bar(factory: Any, args: tuple, options: dict[str, Any]) -> Any:
    return factory(*args, **options | {"disable": True})


@contextlib.contextmanager
def explaining(name: ModelName) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # loaders raise anything at all on a damaged file
        raise _explain(name, error) from None


def _explain(name: ModelName, error: BaseException) -> Error:
    causes = [error]
    while len(causes) < 8 and (cause := causes[-1].__cause__):
        causes.append(cause)
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}

    def caused_by(*kinds: type) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    access = (
        f"request access at https://huggingface.co/{name.name} and log in with `hf auth login`,"
        f" or use an open model such as {DEFAULT_MODEL}"
    )
    if caused_by(hub_errors.GatedRepoError):
        return InputError(f"{name.name} is gated: {access}.")
    if caused_by(hub_errors.RevisionNotFoundError):
        return InputError(f"{name.name} has no revision {name.revision}. Check the name after the @.")
    if caused_by(hub_errors.HFValidationError) and Path(name.name, ADAPTER).is_file():
        return InputError(f"The adapter {name.label} lacks adapter_model.safetensors. Put that beside its config.")
    if caused_by(hub_errors.HFValidationError):
        return InputError(f"{name.name!r} is no folder, Hub id or alias ({', '.join(ALIASES)}). Check the name.")
    if statuses & {401, 403, 404}:
        return InputError(
            f"Cannot get the model {name.name}: it is unknown, private or gated. Check the name (the aliases"
            f" are {', '.join(ALIASES)}). If it is right, {access}."
        )
    if caused_by(hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled, ConnectionError):
        return Error(
            f"{name.name} is not downloaded, and the Hugging Face Hub cannot be reached."
            " Check the network, or name a local folder."
        )
    if "trust_remote_code" in str(error):
        return InputError(f"{name.label} runs code of its own. If you trust that, add --trust-remote-code.")
    return Error(f"Cannot load {name.label}: {brief(error)}. Check that it is a whole transformers language model.")
