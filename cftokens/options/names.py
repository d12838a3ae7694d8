"""Model names: NAME[@REVISION][:VARIANT], and the aliases and defaults of models.json."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cftokens.base import files
from cftokens.base.errors import InputError, warn
from cftokens.base.option import Options, check_path, option
from cftokens.options.layers import parse_layers, spell_layers
from cftokens.options.urls import checked_url, is_url, key_variables

DEFAULT_MODEL = "smol"
DEFAULT_VOCAB_DIR = "vocab"
#: What vocab/models.json lists, for use outside the repository.
DEFAULT_MODELS = ("smol", "gpt2", "google/flan-t5-small")
ALIASES = {
    "llama": "meta-llama/Llama-3.1-8B-Instruct",
    "mistral": "mistralai/Mistral-7B-Instruct-v0.3",
    "qwen": "Qwen/Qwen2.5-7B-Instruct",
    "smol": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smol-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
}
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
QUANTIZATIONS = ("4bit", "8bit")
KV_CACHES = ("kv8", "kv4")
LLAMA_CPP, VLLM, SERVER = "llama.cpp", "vllm", "server"
_GGUF_TAG = re.compile(r"(?i:(?:UD-)?[IT]?Q\d\w*|MXFP4\w*|F16|F32|.+\.gguf)|BF16")

_BITS = (lambda x: x in (0, 4, 8), "0, 4 or 8")
_THRESHOLD = (lambda x: 0 <= x < 1e6, "0 or more (bitsandbytes uses 6)")


@dataclass(frozen=True)
class LoadOptions(Options):
    """Where models are found and how they are loaded. A trace sets only the threshold and the variant."""

    device: str = option("auto", str, "auto, cpu, cuda, cuda:N or mps.", "device")
    vocab_dir: files.PathLike = option(
        DEFAULT_VOCAB_DIR,
        Path,
        "The folder of models.json and the joint vocabulary.",
        "folders",
        spellings=("--vocab_dir",),
    )
    cache_dir: files.PathLike | None = option(
        None, Path, "The folder for downloads.", "folders", spellings=("--cache_dir",)
    )
    trust_remote_code: bool = option(False, bool, "Let a model run code of its own.", "folders")
    int8_threshold: float | None = option(
        None, float, "8-bit outlier threshold: 6 by default, or 0 for none.", "device", _THRESHOLD
    )
    backend_options: Mapping[str, Any] | None = option(
        None, dict, "For vLLM, llama.cpp or a server, as in tensor_parallel_size=4. May be repeated.", "device"
    )
    api_key_env: Mapping[str, str] | None = option(
        None, list[str], "HOST=VARIABLE: the environment variable that holds a server's key. May be repeated.", "device"
    )
    quantize: int | None = option(None, int, "0, 4 or 8 bits.", "variant", _BITS)
    dtype: str | None = option(None, str, "fp32, bf16 or fp16.", "variant")
    steer: files.PathLike | None = option(
        None, str, "FILE or FILE:SCALE: steering vectors to add to the layers' outputs.", "device", varies=True
    )
    #: Set by --coupling server. No command has this flag.
    server_samples: bool = option(False, bool, "", "internal")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.api_key_env is not None:
            object.__setattr__(self, "api_key_env", key_variables(self.api_key_env))
        if not isinstance(self.backend_options, Mapping | None):
            raise InputError('`backend_options` is a dict, such as {"tensor_parallel_size": 4}.')
        for name in ("vocab_dir", "cache_dir"):
            if getattr(self, name) is not None:
                check_path(getattr(self, name), name)
        if not isinstance(self.steer, str | os.PathLike | None):
            raise InputError(
                f'`steer` names a file, as in "calm.gguf:0.5". It cannot be a {type(self.steer).__name__}.'
            )

    def name(self, text: str) -> "ModelName":
        name = parse_name(with_variant(text, self.quantize, self.dtype), self.vocab_dir)
        server_samples = self.server_samples and name.backend == SERVER
        return replace(name, threshold=self.int8_threshold, server_samples=server_samples)

    def without_variant(self) -> "LoadOptions":
        """For the models that the caller did not name as the one to use, such as a draft."""
        return replace(self, quantize=None, dtype=None, steer=None)


@dataclass(frozen=True)
class ModelName:
    label: str
    #: A Hub id, an absolute folder or a URL.
    name: str
    revision: str | None = None
    dtype: str | None = None
    quantization: str | None = None
    #: Of 8-bit outliers. None is the default.
    threshold: float | None = None
    #: As in a trace's `model`. `new` is exact, unless a dtype is named. So is `split`, without CUDA's own kernel.
    arithmetic: str | None = "new"
    outliers: str | None = "token"
    #: An adapter's base model as NAME@REVISION, if it is not the one that the adapter names.
    base: str | None = None
    #: None is transformers.
    backend: str | None = None
    #: The layers that are left unquantized.
    keep: tuple[int, ...] = ()
    #: kv8 or kv4, if the backend's cache of keys and values is quantized.
    kv_cache: str | None = None
    #: Whether a server is to sample with its own noise, even if it could use ours.
    server_samples: bool = False

    @property
    def is_exact(self) -> bool:
        return self.arithmetic in ("new", "split") and not self.dtype

    @property
    def is_folder(self) -> bool:
        """Whether it is local, which a GGUF file is too."""
        return Path(self.name).is_absolute()

    def changed(self, quantize: int | None, dtype: str | None) -> "ModelName":
        """This model, with --quantize and --dtype in the place of its own variants."""
        if quantize is None and dtype is None:
            return self
        written = _split(self.label)
        own = {long: short for short, long in DTYPES.items()}.get(written.dtype or "")
        bits = quantize if quantize is not None else int((self.quantization or "0")[0])
        label = with_variant(written.name + (f"@{written.revision}" if written.revision else ""), bits, dtype or own)
        if bits and self.keep:
            label += f":keep={spell_layers(self.keep)}"
        if written.backend == VLLM:
            label += ":vllm"
        if self.kv_cache:
            label += f":{self.kv_cache}"
        new = _split(label)
        changed = replace(self, label=label, quantization=new.quantization, keep=new.keep)
        return replace(changed, dtype=new.dtype, arithmetic="new") if dtype else changed


def parse_name(text: str, vocab_dir: files.PathLike = DEFAULT_VOCAB_DIR) -> ModelName:
    aliases = ALIASES | read_models_file(vocab_dir).get("aliases", {})
    given = _split(text)
    target = _split(aliases[given.name]) if given.name in aliases else given
    if target.backend == SERVER:
        if given is not target and given != ModelName(text, text):
            raise InputError(f"{text}: a server has its own variant and revision. Drop what follows the alias.")
        return replace(target, label=text)
    if target.backend == LLAMA_CPP and given is not target and (given.dtype or given.quantization or given.backend):
        _split(f"{target.name}{text.removeprefix(given.name)}")  # it says what is wrong
    name = ModelName(
        label=text,
        name=_locate(target.name, given.name in aliases, vocab_dir),
        revision=given.revision or target.revision,
        dtype=given.dtype or target.dtype,
        quantization=given.quantization or target.quantization,
        backend=given.backend or target.backend,
        keep=given.keep or target.keep,
        kv_cache=given.kv_cache or target.kv_cache,
    )
    _check_edits(name)
    return name


def _check_edits(name: ModelName) -> None:
    if name.keep and name.backend:
        raise InputError(
            f"{name.label}: the backend {name.backend} cannot do keep=, since it reads weights that are quantized"
            " already. Use keep= on transformers, as in smol:4bit:keep=0."
        )
    if name.keep and not name.quantization:
        raise InputError(f"{name.label}: keep= leaves layers out of a quantization. Add :4bit or :8bit to the name.")
    if name.kv_cache and not name.backend:
        raise InputError(
            f"{name.label}: transformers cannot do :{name.kv_cache}. Each engine rounds its cache in its own way, so a"
            " simulation would mislead. Use llama.cpp (FILE.gguf:kv8 or :kv4) or vLLM (NAME:vllm:kv8)."
        )
    if name.kv_cache == "kv4" and name.backend == VLLM:
        raise InputError(f"{name.label}: the backend vllm cannot do :kv4. Use :kv8, or a GGUF file on llama.cpp.")


def is_gone(text: str, folder: str, vocab_dir: files.PathLike) -> bool:
    """Whether `text` stood for a folder that is no longer there, and stands for no other model now."""
    if not Path(folder).is_absolute() or is_folder(folder):
        return False
    try:
        name = parse_name(text, vocab_dir)
    except InputError:
        return True
    return not name.is_folder and folder.endswith(name.name)


def with_variant(name: str, quantize: int | None, dtype: str | None) -> str:
    """`name` with --quantize and --dtype spelled as variants."""
    short = {long: short for short, long in DTYPES.items()}.get(dtype or "", dtype)
    if short not in (None, *DTYPES):
        raise InputError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    given = _split(name)
    if given.backend == SERVER and (quantize or dtype):
        raise InputError(f"--quantize and --dtype cannot change the model of the server {name}. Drop them.")
    if quantize is not None and given.quantization not in (None, f"{quantize}bit"):
        raise InputError(f"--quantize {quantize} contradicts the name {name}. Drop one of them.")
    if short and given.dtype not in (None, DTYPES[short]):
        raise InputError(f"--dtype {dtype} contradicts the name {name}. Drop one of them.")
    name += f":{quantize}bit" if quantize and not given.quantization else ""
    return name + (f":{short}" if short and not given.dtype else "")


def read_models_file(vocab_dir: files.PathLike) -> dict[str, Any]:
    path = Path(vocab_dir, "models.json")
    data = files.read_json(path) if path.exists() else {}
    if isinstance(data, dict):
        models, aliases = data.get("models", []), data.get("aliases", {})
        shaped = isinstance(models, list) and isinstance(aliases, dict)
        if shaped and all(isinstance(name, str) for name in (*models, *aliases.values())):
            for key in data.keys() - {"models", "aliases"}:
                warn(f'{path} has the key "{key}", which is ignored. Its keys are "models" and "aliases".')
            return data
    raise InputError(f'{path} must have the form {{"models": ["NAME"], "aliases": {{"ALIAS": "NAME"}}}}.')


def _split(text: str) -> ModelName:
    """Peel variants and a revision off the end, unless they are part of a folder's name."""
    if is_url(text):
        return ModelName(text, checked_url(text), backend=SERVER)
    name, tag = ModelName(text, text), ""
    while not is_folder(name.name) and (found := re.fullmatch(r"(.+):([^:/\\]*)", name.name)):
        rest, variant = found.groups()
        if variant in DTYPES and not name.dtype:
            name = replace(name, name=rest, dtype=DTYPES[variant])
        elif variant in QUANTIZATIONS and not name.quantization:
            name = replace(name, name=rest, quantization=variant)
        elif variant == VLLM and not name.backend:
            name = replace(name, name=rest, backend=VLLM)
        elif variant in KV_CACHES and not name.kv_cache:
            name = replace(name, name=rest, kv_cache=variant)
        elif variant.startswith("keep=") and not name.keep:
            name = replace(name, name=rest, keep=parse_layers(variant.removeprefix("keep=")))
        elif _GGUF_TAG.fullmatch(variant) and not (tag or is_folder(rest)):
            name, tag = replace(name, name=rest), f":{variant}"
        else:
            known = ", ".join((*QUANTIZATIONS, *DTYPES, VLLM, *KV_CACHES, "keep=LAYERS"))
            known += ", or after a Hub id, a GGUF type such as Q4_K_M"
            raise InputError(f"{text} has an unknown or repeated variant, {variant!r}. Use one of {known}.")
    if "@" in name.name and not (is_folder(name.name) or _is_gguf(name.name)):
        rest, _, revision = name.name.rpartition("@")
        name = replace(name, name=rest, revision=revision)
    if not name.name.strip():
        raise InputError(f"The model's name is empty. Give an alias such as {DEFAULT_MODEL}, a Hub id or a folder.")
    if not (tag or _is_gguf(name.name)):
        return name
    if name.dtype or name.quantization or name.backend:
        raise InputError(f"{text}: a GGUF file has its own quantization, and runs on llama.cpp. Drop the variant.")
    return replace(name, name=name.name + tag, backend=LLAMA_CPP)


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf") and not is_folder(name)


def is_folder(name: str | Path) -> bool:
    try:
        return bool(name) and Path(name).expanduser().is_dir()
    except (OSError, RuntimeError):
        return False


def _locate(name: str, is_alias: bool, vocab_dir: files.PathLike) -> str:
    """An alias may point at a folder from here, from the vocabulary folder or from its parent."""
    bases = (Path(), Path(vocab_dir), Path(vocab_dir).parent) if is_alias else (Path(),)
    for path in (base / name for base in bases):
        if is_folder(path):
            return str(Path(path).expanduser().resolve())
        if _is_gguf(name) and (path := path.expanduser()).is_file():
            return str(path.parent.resolve() / path.name)  # a link's target may have lost the name of its parts
    if _is_gguf(name) and ":" not in name:
        raise InputError(f"There is no model file {name}. Check the path.")
    if name.startswith((".", "~")) or Path(name).is_absolute():
        raise InputError(f"There is no model folder {name}. Check the path.")
    return name
