"""What can go wrong. Every message names the cause and the remedy."""

import warnings
from typing import Any


class Error(Exception):
    """The work failed."""


class InputError(Error, ValueError):
    """An argument, an option or a file is not usable."""


class OutOfMemory(Error):
    """The work may yet fit in smaller batches."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a generation. `trace` holds the text so far, and `result` what `explain` had found."""

    def __init__(self, trace: Any, result: Any = None) -> None:
        super().__init__()
        self.trace, self.result = trace, result
        #: Where several texts were under way, all of them.
        self.traces = [trace]


class Notice(UserWarning):
    """The work goes on, but the result may not be what was meant."""


class Note(Notice):
    """What was inferred, so that it can be checked."""


def warn(message: str, kind: type[Notice] = Notice) -> None:
    warnings.warn(message, kind, stacklevel=2)


def brief(error: BaseException) -> str:
    """The first line of another library's error, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(". ") if lines else type(error).__name__
