"""A user's program, before it runs: whether it can be started, and which files its command names."""

import hashlib
import io
import os
import shlex
import shutil
from itertools import pairwise
from pathlib import Path
from typing import cast

from cftokens.core import files
from cftokens.core.episode import ProgramInfo
from cftokens.core.errors import InputError
from cftokens.core.program_options import ProgramOptions
from cftokens.web.listening import check_installed

_SHELL_WORDS = ("|", "||", "&&", ";", "&", "<", ">", ">>", "2>", "2>&1")
_SHELLS = ("sh", "bash", "dash", "zsh")
#: What stands before a file that a shell command writes. The last is that of `tee -a`.
_BEFORE_OUTPUTS = (">", ">>", "&>", "&>>", "tee", "-a")


def describe(options: ProgramOptions) -> ProgramInfo:
    """Refuse a program that cannot start, before any model is loaded."""
    check_installed("A program's private server", "serve")
    words = options.words
    if isinstance(options.program, str):
        _refuse_shell_syntax(options.program, words)
    if shutil.which(words[0]) is None:
        if os.path.isfile(words[0]):  # noqa: PTH113
            raise InputError(f"--program: {words[0]} is not executable. Name what runs it, as in python {words[0]}.")
        raise InputError(f"--program: there is no command {words[0]!r}. Check its name, or give its whole path.")
    return ProgramInfo(words, hashes_of(words), options.max_calls, options.program_timeout)


def hashes_of(words: tuple[str, ...]) -> dict[str, str]:
    """Of the files that a command names, as they are now."""
    return {name: _hash_of(name) for name in _named_files(words)}


def _refuse_shell_syntax(command: str, words: tuple[str, ...]) -> None:
    """Without a shell, a pipe would be passed on as an argument, and a variable would be taken for the command."""
    found = [word for word in command.split() if word in _SHELL_WORDS and word in words]
    if "=" in words[0] and shutil.which(words[0]) is None:
        found.append(words[0])
    if found:
        raise InputError(f"No shell runs --program, so {found[0]} cannot work. Write --program \"sh -c '...'\".")


def _named_files(words: tuple[str, ...]) -> list[str]:
    """A word may be a file, as may the end of `--config=FILE`, or the module after `python -m`."""
    words = _with_shell_words(words)
    names = [*words, *(word.partition("=")[2] for word in words)]
    for before, word in pairwise(words):
        if before == "-m":
            module = word.replace(".", "/")
            names += [f"{module}.py", f"{module}/__main__.py"]
    # Unlike pathlib, this does not fail on a word that is too long for a file's name.
    return [name for name in dict.fromkeys(names) if os.path.isfile(name)]  # noqa: PTH113


def _with_shell_words(words: tuple[str, ...]) -> tuple[str, ...]:
    """Add the words of the command after `sh -c`, apart from the files that it sends output to."""
    if len(words) < 3 or Path(words[0]).name not in _SHELLS or words[1] != "-c":
        return words
    lexer = shlex.shlex(words[2], posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        inner = list(lexer)
    except ValueError:  # the shell will say what is wrong with it
        return words
    return (*words, *(word for before, word in pairwise(["", *inner]) if before not in _BEFORE_OUTPUTS))


def _hash_of(name: str) -> str:
    with files.opened(name) as file:
        return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()[:24]
