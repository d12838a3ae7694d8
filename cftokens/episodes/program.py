"""A user's program, before it runs: whether it can be started, and which files it is made of."""

import os
import shlex
import shutil
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from cftokens.base.errors import Error, InputError
from cftokens.base.hashes import file_hash
from cftokens.base.keys import key_of
from cftokens.episodes.folder import TooLarge, WorkingFolder
from cftokens.episodes.masking import Masks
from cftokens.episodes.packages import outside_hashes
from cftokens.options.names import LoadOptions
from cftokens.options.program import ProgramOptions
from cftokens.records.episode import ProgramInfo
from cftokens.server.listening import check_installed
from cftokens.server.upstream import upstream_at

if TYPE_CHECKING:
    from cftokens.backends.remote.connection import Connection

_SHELL_WORDS = ("|", "||", "&&", ";", "&", "<", ">", ">>", "2>", "2>&1")
_SHELLS = ("sh", "bash", "dash", "zsh")
#: What stands before a file that a shell command writes. The last is that of `tee -a`.
_BEFORE_OUTPUTS = (">", ">>", "&>", "&>>", "tee", "-a")


@dataclass(frozen=True)
class Program:
    """One that the caller named, and that can be run."""

    #: What an episode says of it.
    info: ProgramInfo
    #: The command as it is run, with any secrets.
    words: tuple[str, ...]
    #: The hashes of the files that the command names, and of all others that the program may depend on.
    named: dict[str, str]
    others: dict[str, str]
    #: What each execution gets a copy of. None under --in-place.
    folder: WorkingFolder | None
    upstream: "Connection | None"

    def close(self) -> None:
        """Call it after the command's last execution."""
        if self.folder:
            self.folder.close()

    def check_unchanged(self) -> None:
        """A copy does not hold everything, and all executions of one command must be of one program."""
        if self.folder is None:
            return
        self.folder.check_links()
        for name, known in self.named.items():
            if _is_outside_copies(name) and not (Path(name).is_file() and file_hash(Path(name)) == known):
                raise Error(
                    f"{name}, which --program names, changed while the program ran. Run the command again."
                    " If the program itself writes to it, add --in-place."
                )


def describe(options: ProgramOptions, folder: WorkingFolder, load: LoadOptions) -> Program:
    """Refuse a program that cannot start, before any model is loaded."""
    check_installed("A program's private server", "serve")
    words, upstream = options.words, upstream_at(options.upstream, load)
    if isinstance(options.program, str):
        _refuse_shell_syntax(options.program, words)
    if shutil.which(words[0]) is None:
        if os.path.isfile(words[0]):  # noqa: PTH113
            raise InputError(f"--program: {words[0]} is not executable. Name what runs it, as in python {words[0]}.")
        raise InputError(f"--program: there is no command {words[0]!r}. Check its name, or give its whole path.")

    named = {name: file_hash(Path(name)) for name in _named_files(words)}
    try:
        others = folder.hashes | outside_hashes(words[0], named, folder.path)
    except TooLarge:
        if not options.in_place:
            raise
        others = {}
    command = tuple(map(Masks(command=words).masked, words))
    folder_hash = key_of(others) if others else None
    info = ProgramInfo(command, named | others, options.max_calls, options.program_timeout, folder_hash)
    if options.in_place:
        return Program(info, words, named, others, None, upstream)
    # In a copy, ../agent.py would lead nowhere.
    words = tuple(str(Path(word).absolute()) if word in named and word.startswith("..") else word for word in words)
    return Program(info, words, named, others, folder, upstream)


def _is_outside_copies(name: str) -> bool:
    return Path(name).is_absolute() or name.startswith("..")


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
