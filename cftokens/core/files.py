"""Reading and writing whole files, so that nothing is lost and failures are explained."""

import os
import re
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from cftokens.core.errors import Error, InputError, warn

PathLike = str | os.PathLike[str]

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


def opened(path: PathLike) -> BinaryIO:
    try:
        return Path(path).open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def read_bytes(path: PathLike) -> bytes:
    with opened(path) as file:
        return file.read()


def decode(data: bytes, name: PathLike) -> str:
    """Text as editors and spreadsheets save it: UTF-8, UTF-16 or Windows-1252."""
    import chardet

    # chardet takes a short text with a control character for binary data, and names no encoding.
    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"] or "utf-8-sig"
    try:
        text = data.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{name} is not a text file. Save it as UTF-8.")
    if "1252" in encoding and (found := re.search(r"[^\0-\x7f]", text)):
        start, number = text.rfind("\n", 0, found.start()) + 1, text.count("\n", 0, found.start()) + 1
        line = text[max(start, found.start() - 40) : found.end() + 40].partition("\n")[0]
        warn(
            f"{name} is not UTF-8, and was read as Windows-1252. Line {number} then has {line!r}."
            " If that is wrong, save the file as UTF-8."
        )
    return text


def read_text(path: PathLike) -> str:
    return decode(read_bytes(path), path)


def read_json(path: PathLike) -> Any:
    try:
        return orjson.loads(read_text(path))
    except orjson.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Mend or replace the file."
        ) from None


def check_writable(path: PathLike) -> None:
    """Refuse a hopeless output path now, rather than after the work is done."""
    target = Path(path)
    folder = next(parent for parent in target.absolute().parents if parent.exists())
    if target.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    if not folder.is_dir() or not os.access(target if target.exists() else folder, os.W_OK):
        raise InputError(f"Cannot write {path}: {folder} is not a writable folder. Choose another path.")


def write_atomically(path: PathLike, content: bytes | Iterable[bytes], draft: Path | None = None) -> None:
    """Afterwards the file holds either all of its old content or all of the new, and has the mode that it had."""
    target, chunks = Path(path), [content] if isinstance(content, bytes) else content
    if target.exists() and not target.is_file():  # a pipe or a device must not be replaced
        check_writable(target)
        target.write_bytes(b"".join(chunks))
        return
    target = target.resolve()
    draft = draft or target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}. Free some space or choose another path.") from None
