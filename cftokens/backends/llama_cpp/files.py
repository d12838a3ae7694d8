"""Finding a GGUF file, and making sure that loading it will not end the process."""

import functools
import glob
import importlib.util
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from cftokens.backends.limits import missing_extra
from cftokens.backends.protocol import Model
from cftokens.backends.transformers import hub
from cftokens.base.errors import InputError
from cftokens.base.hashes import hash_of_files
from cftokens.options.names import LoadOptions, ModelName
from cftokens.text.table import TokenTable

_PART = r"-\d{5}-of-\d{5}"
_DRAFT_WORDS = {"mtp", "draft", "eagle", "eagle3", "dflash"}


@dataclass(frozen=True)
class GgufFile:
    name: ModelName
    path: str
    revision: str

    @staticmethod
    def locate(name: ModelName, load: LoadOptions) -> tuple[str, str]:
        """The path and the revision. A file on the Hub is downloaded."""
        if not name.is_folder:
            _check_installed()
            with hub.explaining(name):
                return _downloaded(name, load)
        if not Path(name.name).is_file():
            raise InputError(f"The model file {name.name} is gone. Name the model's new place.")
        return name.name, hub.file_fingerprint(name.name)

    @property
    def signature(self) -> tuple:
        return self.path, self.revision, self.content_hash()

    def content_hash(self) -> str | None:
        if not self.name.is_folder:
            return None
        path = Path(self.path)
        return hash_of_files(path.parent.glob(re.sub(_PART, "-*-of-*", glob.escape(path.name))))

    def table(self) -> TokenTable:
        return _tokens(self.path, self.signature)[0]

    def context(self) -> int:
        return _tokens(self.path, self.signature)[1]

    def layers_and_width(self) -> tuple[int, int]:
        return self.table().tokenizer.layers_and_width

    def load(self, load: LoadOptions) -> Model:
        table, context = _tokens(self.path, self.signature)
        from cftokens.backends.llama_cpp.model import LlamaModel

        return LlamaModel(self.name, self.path, self.revision, table, context, load)


def _check_installed() -> None:
    if not importlib.util.find_spec("llama_cpp"):
        raise missing_extra("A GGUF file needs llama-cpp-python, which", "gguf")


@functools.lru_cache(4)
def _tokens(path: str, signature: tuple) -> tuple[TokenTable, int]:
    """llama.cpp aborts on some damaged files, so another process tries first."""
    _check_installed()
    command = [sys.executable, "-P", str(Path(__file__).with_name("library.py")), path]
    trial = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    if trial.returncode:
        cause = next((line for line in trial.stderr.splitlines() if line.strip()), "it crashed")[:300].rstrip(". ")
        raise InputError(
            f"llama.cpp cannot load {path} ({cause}). If the file is damaged or cut off, download it again."
            " If its architecture is new, upgrade llama-cpp-python."
        )
    from cftokens.backends.llama_cpp.tokenizer import Tokenizer

    tokenizer = Tokenizer(path)
    return TokenTable(tokenizer, tokenizer.stop_ids, speller=tokenizer), tokenizer.context


def _downloaded(name: ModelName, load: LoadOptions) -> tuple[str, str]:
    repository, _, tag = name.name.rpartition(":")
    where = {"revision": name.revision, "cache_dir": load.cache_dir}
    try:
        listed = huggingface_hub.list_repo_files(repository, revision=name.revision)
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:  # what was downloaded before will do
        try:
            folder = Path(huggingface_hub.snapshot_download(repository, local_files_only=True, **where))
        except OSError:
            raise error from None
        listed = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    files = chosen(listed, tag, repository)
    paths = [huggingface_hub.hf_hub_download(repository, file, **where) for file in files]
    return paths[0], Path(paths[0]).parents[files[0].count("/")].name


def chosen(listed: list[str], tag: str, repository: str) -> list[str]:
    """The file of a type, or its parts in order."""
    files = sorted(file for file in listed if file.lower().endswith(".gguf") and "mmproj" not in file.lower())
    pattern = re.compile(rf"(?i)(?:^|[-._/]){re.escape(tag.removesuffix('.gguf'))}(?:{_PART})?\.gguf$")
    matches = [file for file in files if _is_named_in_full(file, tag)]
    if not matches:
        matches = [file for file in files if pattern.search(file) and not _is_draft(file, repository)]
    models = {re.sub(_PART, "", file) for file in matches}
    if len(models) != 1:
        offered = ", ".join(sorted(models or {re.sub(_PART, "", file) for file in files})[:30]) or "no GGUF file"
        raise InputError(
            f"{repository} has {'several files' if models else 'no file'} for {tag}. It has {offered}."
            f" Name one, as in {repository}:FILE.gguf."
        )
    return matches


def _is_named_in_full(file: str, tag: str) -> bool:
    return tag.lower() == re.sub(_PART, "", file).lower()


def _is_draft(file: str, repository: str) -> bool:
    """Whether it is a small helper for speculative decoding, which lies beside the model under a similar name."""
    words = re.split(r"[-._/]", file.lower())
    if words[0] in _DRAFT_WORDS and words[0] != Path(repository).name.lower().split("-")[0]:
        return True
    # A word that the repository's own name has is part of the model's name.
    return bool(_DRAFT_WORDS.intersection(words).difference(re.split(r"[-._/]", repository.lower())))
