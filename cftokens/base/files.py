"""Reading and writing whole files, so that nothing is lost and failures are explained."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from cftokens.base.errors import Error, InputError, warn

PathLike = str | os.PathLike[str]

#: What older editors and spreadsheets write, by Python's name for it. A file that looks like another is refused.
_CODE_PAGES = {"cp1252": "Windows-1252", "cp1251": "Windows-1251", "cp932": "Shift JIS", "shift_jis": "Shift JIS"}


def opened(path: PathLike) -> BinaryIO:
    try:
        return Path(path).open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


_BINARY = {b"PK": "a zip file, such as Inspect's logs and workbooks are", b"PAR1": "a Parquet file", b"GGUF": "a model"}


def read_bytes(path: PathLike) -> bytes:
    with opened(path) as file:
        return file.read()


def decode(data: bytes, name: PathLike) -> str:
    """Text as editors and spreadsheets save it: UTF-8, UTF-16 or one of a few code pages."""
    text: str | None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = _in_code_page(data, name)
    if text is None or "\0" in text:
        if kind := next((kind for start, kind in _BINARY.items() if data.startswith(start)), None):
            raise InputError(f"{name} is {kind}, which cannot be used here. Check that it is the file that you mean.")
        raise InputError(f"{name} is not a text file, or its encoding cannot be told. Save it as UTF-8.")
    return text.replace("\r\n", "\n")


def _in_code_page(data: bytes, name: PathLike) -> str | None:
    """Only what is not Unicode comes here. lm-eval needs chardet 6, which takes some UTF-8 for Windows-1252."""
    import chardet

    guess = chardet.detect(data, max_bytes=len(data) + 1)["encoding"]
    text = data.decode(guess, errors="replace") if guess and b"\0" not in data else ""
    found = re.search(r"[^\0-\x7f]", text)
    # Several code pages may give the same text, and chardet names any one of them.
    encoding = next((one for one in _CODE_PAGES if data.decode(one, errors="replace") == text), None)
    if encoding is None or found is None or "\ufffd" in text:
        return None
    start, number = text.rfind("\n", 0, found.start()) + 1, text.count("\n", 0, found.start()) + 1
    line = text[max(start, found.start() - 40) : found.end() + 40].splitlines()[0]
    warn(
        f"{name} is not UTF-8, and was read as {_CODE_PAGES[encoding]}. Line {number} then has {line!r}."
        " If that is wrong, save the file as UTF-8."
    )
    return text


def read_text(path: PathLike) -> str:
    return decode(read_bytes(path), path)


def read_json(path: PathLike) -> Any:
    text = read_text(path)
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if Path(path).suffix.lower() != ".json" and not text.lstrip().startswith(("{", "[")):
            raise InputError(f"{path} is not a JSON file. Check that it is the file that you mean.") from None
        if "content after document" in error.msg and error.colno == 1:
            raise InputError(f"{path} holds JSON Lines, and one JSON value is needed here. Check the file.") from None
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
