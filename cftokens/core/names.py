"""Model names: NAME[@REVISION][:VARIANT], and the aliases and defaults of models.json."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

from cftokens.core import files
from cftokens.core.errors import InputError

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


class MachineOptions(TypedDict, total=False):
    """The keyword arguments that fill a `Machine`."""

    device: str
    cache_dir: files.PathLike
    vocab_dir: files.PathLike
    trust_remote_code: bool
    int8_threshold: float


@dataclass(frozen=True)
class Machine:
    """Where models are found and how they are loaded. A trace never sets the first four."""

    device: str = "auto"
    cache_dir: files.PathLike | None = None
    vocab_dir: files.PathLike = DEFAULT_VOCAB_DIR
    trust_remote_code: bool = False
    int8_threshold: float | None = None

    def __post_init__(self) -> None:
        threshold = self.int8_threshold
        if threshold is not None and not (isinstance(threshold, int | float) and 0 <= threshold < 1e6):
            raise InputError(f"--int8-threshold must be 0 or more (bitsandbytes uses 6), not {threshold!r}.")

    @classmethod
    def of(cls, options: Any) -> "Machine":
        machine, unknown = cls.split(options)
        if unknown:
            known = ", ".join(cls.__dataclass_fields__)
            raise InputError(f"There is no option {next(iter(unknown))!r} here. Use {known}.")
        return machine

    @classmethod
    def split(cls, options: Any) -> tuple["Machine", dict[str, Any]]:
        """The machine that `options` describe, and the options that are left."""
        ours = cls.__dataclass_fields__
        machine = cls(**{name: value for name, value in options.items() if name in ours and value is not None})
        return machine, {name: value for name, value in options.items() if name not in ours}


@dataclass(frozen=True)
class ModelName:
    label: str
    #: A Hub id or an absolute folder.
    name: str
    revision: str | None = None
    dtype: str | None = None
    quantization: str | None = None

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_absolute()


def parse_name(text: str, vocab_dir: files.PathLike = DEFAULT_VOCAB_DIR) -> ModelName:
    aliases = ALIASES | read_models_file(vocab_dir).get("aliases", {})
    given = _split(text)
    target = _split(aliases[given.name]) if given.name in aliases else given
    return ModelName(
        label=text,
        name=_locate(target.name, given.name in aliases, vocab_dir),
        revision=given.revision or target.revision,
        dtype=given.dtype or target.dtype,
        quantization=given.quantization or target.quantization,
    )


def with_variant(name: str, quantize: int | None, dtype: str | None) -> str:
    """`name` with --quantize and --dtype spelled as variants."""
    if quantize not in (None, 0, 4, 8):
        raise InputError(f"--quantize must be 0, 4 or 8, not {quantize!r}.")
    short = {long: short for short, long in DTYPES.items()}.get(dtype or "", dtype)
    if short not in (None, *DTYPES):
        raise InputError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    given = _split(name)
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
            return data
    raise InputError(f'{path} must have the form {{"models": ["NAME"], "aliases": {{"ALIAS": "NAME"}}}}.')


def _split(text: str) -> ModelName:
    """Peel variants and a revision off the end, unless they are part of a folder's name."""
    name = ModelName(text, text)
    while not _is_folder(name.name) and (found := re.fullmatch(r"(.+):([^:/\\]*)", name.name)):
        rest, variant = found.groups()
        if variant in DTYPES and not name.dtype:
            name = replace(name, name=rest, dtype=DTYPES[variant])
        elif variant in QUANTIZATIONS and not name.quantization:
            name = replace(name, name=rest, quantization=variant)
        else:
            known = ", ".join((*QUANTIZATIONS, *DTYPES))
            raise InputError(f"{text} has an unknown or repeated variant, {variant!r}. Use one of {known}.")
    if "@" in name.name and not _is_folder(name.name):
        rest, _, revision = name.name.rpartition("@")
        name = replace(name, name=rest, revision=revision)
    if not name.name.strip():
        raise InputError(f"The model's name is empty. Give an alias such as {DEFAULT_MODEL}, a Hub id or a folder.")
    return name


def _is_folder(name: str | Path) -> bool:
    try:
        return bool(name) and Path(name).expanduser().is_dir()
    except (OSError, RuntimeError):
        return False


def _locate(name: str, is_alias: bool, vocab_dir: files.PathLike) -> str:
    """An alias may point at a folder from here, from the vocabulary folder or from its parent."""
    bases = (Path(), Path(vocab_dir), Path(vocab_dir).parent) if is_alias else (Path(),)
    for path in (base / name for base in bases):
        if _is_folder(path):
            return str(Path(path).expanduser().resolve())
    if name.startswith((".", "~")) or Path(name).is_absolute():
        raise InputError(f"There is no model folder {name}. Check the path.")
    return name
