"""The options that name a user's program, and those that say which of its calls a counterfactual changes."""

import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cftokens.base.errors import InputError
from cftokens.base.option import Options, check_text, option
from cftokens.base.spelling import flag

#: A command line, or its words.
Command = str | Sequence[str | os.PathLike[str]]

UPSTREAM_HELP = "The base URL of a server that gets the routes that we lack, such as embeddings."

_USUAL_JOBS = 8
_CALLS = (lambda x: 1 <= x <= 10_000, "a whole number from 1 to 10,000")
_JOBS = (lambda x: 1 <= x <= 256, "a whole number from 1 to 256")
_SECONDS = (lambda x: x > 0, "a number of seconds above 0")
_CALL = (lambda x: x >= 0, "the number of a call, counted from 0")


@dataclass(frozen=True)
class ProgramOptions(Options):
    program: Command | None = option(
        None,
        str,
        "A command that calls OpenAI's or Anthropic's API. It really runs each time, with its tools' side effects.",
        varies=True,
    )
    max_calls: int = option(200, int, "End a program that asks for more calls.", range=_CALLS)
    program_timeout: float = option(
        600.0, float, "End a program after so many seconds, not counting waits for the model.", range=_SECONDS
    )
    in_place: bool | None = option(None, bool, "Run the program in the real working folder, and not in a copy.")
    upstream: str | None = option(None, str, UPSTREAM_HELP)
    jobs: int | None = option(None, int, f"How many programs run at once: {_USUAL_JOBS} by default.", "many", _JOBS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.in_place and self.jobs not in (None, 1):
            raise InputError("--in-place runs one program at a time, since all would share one folder. Drop --jobs.")

    @property
    def at_once(self) -> int:
        return 1 if self.in_place else self.jobs or _USUAL_JOBS

    def refuse_jobs(self) -> None:
        if self.jobs is not None:
            raise InputError("--jobs says how many programs run at once, and here there is only one. Drop it.")

    @property
    def words(self) -> tuple[str, ...]:
        """The command is split as a shell would split it, but no shell runs it."""
        if isinstance(self.program, str):
            try:
                words = shlex.split(check_text(self.program, "--program"))
            except ValueError as error:
                raise InputError(f"--program cannot be split into words ({error}). Check its quotes.") from None
        elif isinstance(self.program, list | tuple):
            paths_as_text = [os.fspath(word) if isinstance(word, os.PathLike) else word for word in self.program]
            words = [check_text(word, "Each word of `program`") for word in paths_as_text]
        else:
            raise InputError('Give the program to run, as in --program "python agent.py".')
        if not words:
            raise InputError('--program is empty. Give a command, as in --program "python agent.py".')
        return tuple(words)


@dataclass(frozen=True)
class CallOptions(Options):
    from_call: int | None = option(None, int, "Keep the calls before this one as recorded.", range=_CALL)
    only_call: int | None = option(None, int, "Apply the change to this call alone.", range=_CALL)
    replace_input: tuple[str, str] | None = option(
        None, tuple[str, str], "OLD NEW: edit the messages that the model sees, such as a tool's result."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.from_call is not None and self.only_call is not None:
            raise InputError("--from-call and --only-call both say where the change applies. Use one of them.")
        if self.replace_input is None:
            return
        if not isinstance(self.replace_input, tuple | list) or len(self.replace_input) != 2:
            raise InputError('--replace-input takes the old text and the new, as in ("12 degrees", "30 degrees").')
        check_text(self.replace_input[1], "--replace-input's NEW")
        if not check_text(self.replace_input[0], "--replace-input's OLD"):
            raise InputError("The text to find for --replace-input is empty. Give some words of a message.")

    def calls_among(self, count: int) -> range:
        """The numbers of the recorded calls that the change applies to."""
        name = "from_call" if self.only_call is None else "only_call"
        first = getattr(self, name)
        if first is None:
            return range(count)
        if first >= count:
            raise InputError(f"{flag(name)}: the episode has {count} calls, counted from 0. Choose one of them.")
        return range(first, count if self.only_call is None else first + 1)


def refuse_without_episodes(names: Iterable[str]) -> None:
    """`names` are those of the options that were given."""
    for name in names:
        if name in (*ProgramOptions.declared(), *CallOptions.declared(), "to_program"):
            raise InputError(f"{flag(name)} is for the episodes of a program, and there are none here. Drop it.")
