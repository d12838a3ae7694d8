"""A word while a model loads. In a pipe or a log there is no progress bar, and a download can take minutes."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

_FIRST_SECONDS = 5.0
_LATER_SECONDS = 60.0


@contextlib.contextmanager
def announced_if_slow(label: str, downloads: bool) -> Iterator[None]:
    """The lines go to the logger `cftokens` at the level INFO. The command line prints them."""
    logger, finished, started = logging.getLogger("cftokens"), threading.Event(), time.monotonic()

    def announce() -> None:
        if not finished.wait(_FIRST_SECONDS):
            logger.info("Downloading %s." if downloads else "Loading %s.", label)
        while not finished.wait(_LATER_SECONDS):
            logger.info("Still loading %s, after %.0f s.", label, time.monotonic() - started)

    threading.Thread(target=announce, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
