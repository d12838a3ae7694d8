"""What can go wrong. Every message names the cause and the remedy."""

import warnings
from collections.abc import Mapping
from typing import Any

from cftokens.base.spelling import as_keyword, spelled


class _Message(Exception):
    """`message` names options by their flags. In Python, it is shown with their keywords."""

    def __init__(self, message: str = "", in_python: Mapping[str, str] | None = None) -> None:
        """`in_python` has the keywords that differ from their flags, such as `prompt` for --to-prompt."""
        super().__init__(message)
        self.message = message
        self._keywords = in_python or {}

    def __str__(self) -> str:
        return spelled(self.message, lambda name, value: as_keyword(self._keywords.get(name, name), value))


class Error(_Message):
    """The work failed."""


class InputError(Error, ValueError):
    """An argument, an option or a file is not usable."""


class Rejected(InputError):
    """A server will not take this request, however often it is sent. `reason` is in the server's own words."""

    def __init__(self, message: str, status: int, reason: str) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason


class Unreachable(Error):
    """A server is down, or keeps failing."""

    #: Whether nothing took the connection at all.
    is_absent = False


class OutOfMemory(Error):
    """The work may yet fit in smaller batches."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a generation. `trace` holds the text so far, and `result` what `explain` had found."""

    def __init__(self, trace: Any, result: Any = None) -> None:
        super().__init__()
        self.trace, self.result = trace, result
        #: Where several texts were under way, all of them.
        self.traces = [trace]


class Notice(_Message, UserWarning):
    """The work goes on, but the result may not be what was meant."""


class Note(Notice):
    """What was inferred, so that it can be checked."""


def warn(message: str, kind: type[Notice] = Notice) -> None:
    warnings.warn(message, kind, stacklevel=2)


def brief(error: BaseException) -> str:
    """The first line of another library's error, to quote inside one of ours."""
    lines = (error.message if isinstance(error, Error) else str(error)).strip().splitlines()
    if lines and lines[0].rstrip().endswith(":"):  # a list follows
        lines = [" ".join(" ".join(lines).split())]
    return lines[0][:300].rstrip(". ") if lines else type(error).__name__
