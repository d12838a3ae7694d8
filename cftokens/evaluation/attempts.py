"""Whether a server's stored rows are those of a study that was interrupted a short while ago.

Nothing shows that the model behind a URL is still the same. So a gate goes by no other rows of it.
"""

import time
from collections.abc import Sequence
from pathlib import Path

from cftokens.base import files

RESUME_SECONDS = 3600


class Attempt:
    def __init__(self, run: Path, all_runs: Sequence[Path]) -> None:
        """`run` is the file of one arm, and `all_runs` are those of the whole study."""
        self._mark = run.with_name(f".{run.name}.unfinished")
        last_row = max((path.stat().st_mtime for path in all_runs if path.exists()), default=0)
        self.can_resume = self._mark.exists() and time.time() - last_row <= RESUME_SECONDS

    def begin(self) -> None:
        """The arm has no rows yet."""
        files.write_atomically(self._mark, b"")

    def end(self) -> None:
        self._mark.unlink(missing_ok=True)
