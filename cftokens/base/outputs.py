"""The files that commands write: none may replace an input, and none is part of a user's program."""

import contextlib
import fnmatch
import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from cftokens.base import home
from cftokens.base.errors import InputError
from cftokens.base.files import PathLike

#: What an evaluation writes into its folder, beside the folder `runs`.
STUDY_FILES = ("eval.json", "scores.csv", "error.png", "logprobs.jsonl", "verdicts.jsonl", "history.jsonl")

_BESIDE_RUNS = (".*.lock", ".*.tmp", ".*.cftokens", ".*.unfinished", "*.pruned")
_PAGE_MARK = b'<meta name="generator" content="cftokens">'
_RESULT_MARKS = (b'"finish_reason":', b'"ranked_by":')
_OPENING = 2**20  # bytes
_LONGEST_NAME = 4096
#: In a model's folder, these are the model.
_MODEL_SUFFIXES = (".safetensors", ".bin", ".gguf", ".model", ".jinja", "config.json", "index.json", "tokenizer.json")


def refuse_replacing(outputs: Iterable[object], inputs: Iterable[object]) -> None:
    """`inputs` are the values of a command's arguments and options, any of which may name files."""
    sources = _paths_in(inputs)
    for output in outputs:
        if not (isinstance(output, str | os.PathLike) and os.path.isfile(output)):  # noqa: PTH113
            continue
        path = Path(output).resolve()
        is_of_model = path.parent in sources and path.name.endswith(_MODEL_SUFFIXES)
        if path in sources or is_of_model or _is_standard_input(path):
            raise InputError(f"Writing {output} would destroy an input. Choose another output.")


def refuse_study_file(output: PathLike, folder: Path) -> None:
    path, folder = Path(output).resolve(), folder.resolve()
    if path.is_relative_to(folder / "runs") or (path.parent == folder and path.name in STUDY_FILES):
        raise InputError(f"{output} is one of the study's own files. Choose another.")


def _paths_in(values: Iterable[object]) -> set[Path]:
    """Every path that these values could mean."""
    names = {name for value in values for text in _texts(value) for name in _names(text)}
    return {Path(os.path.realpath(os.path.expanduser(name))) for name in names if name}  # noqa: PTH111


def is_our_output(path: Path) -> bool:
    """Whether cftokens wrote this file: a study's result, a trace, an episode, a run or a page."""
    if path.name in (*STUDY_FILES, ".lock") and any(path.parent.glob("runs/.*.jsonl.lock")):
        return True
    if any(fnmatch.fnmatch(path.name, pattern) for pattern in _BESIDE_RUNS):
        return True
    if path.suffix not in (".json", ".jsonl", ".html"):
        return False
    with path.open("rb") as file:
        opening = file.read(_OPENING)
    if path.suffix == ".html":
        return _PAGE_MARK in opening
    return opening.lstrip(b"{ \n").startswith(b'"format":') and any(mark in opening for mark in _RESULT_MARKS)


def _texts(value: object, depth: int = 2) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield os.fspath(value)
    elif isinstance(value, Mapping | list | tuple) and depth:
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(part, depth - 1)


def _names(text: str) -> Iterator[str]:
    """Such as the FILE in ngram:FILE, FILE:function, FILE#ROW, MODEL:4bit, and "python FILE --config=FILE"."""
    if len(text) > _LONGEST_NAME or "\0" in text:
        return
    yield from (text, *text.split(":"), text.partition("#")[0])
    if ":" in text:
        yield text.partition(":")[0].replace(".", "/") + ".py"
    with contextlib.suppress(ValueError):
        for word in shlex.split(text):
            yield word.rpartition("=")[2]
    with contextlib.suppress(InputError, OSError):
        yield str(home.locate(text))


def _is_standard_input(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno()))
    return False
