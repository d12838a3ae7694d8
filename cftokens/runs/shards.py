"""One worker's share of a run."""

import os
import re
from dataclasses import dataclass

from cftokens.base.errors import InputError


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    @classmethod
    def of(cls, text: str | None) -> "Shard":
        """This process's share, from `--shard I/N` and from a launcher's environment."""
        found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", "0/1" if text is None else str(text))
        index, count = map(int, found.groups()) if found else (0, 0)
        if not count or index > count:
            raise InputError(f"--shard must be I/N, with I from 0 to N - 1 or from 1 to N, not {text!r}.")
        rank = int(os.environ.get("RANK", 0))
        workers = int(os.environ.get("WORLD_SIZE", 1))
        return cls(index % count + count * rank, count * workers)


#: All of a run, whatever other workers there are.
WHOLE = Shard()
