"""What the explorer can open: the stored traces, and the files that were named at its start."""

from collections.abc import Iterator, Sequence
from itertools import islice

import cftokens
from cftokens.core import files, home
from cftokens.core.errors import InputError
from cftokens.core.listing import Listed
from cftokens.core.stored import as_trace, is_run, is_torn, line_data, read_run
from cftokens.core.trace import Trace
from cftokens.explore import tree
from cftokens.explore.allowed_models import AllowedModels
from cftokens.explore.branching import describe

LISTED = 100


class Sources:
    def __init__(self, names: Sequence[str] = ()) -> None:
        self._runs = [name for name in names if is_run(name)]
        #: The single traces among them.
        self.named = [name for name in names if name not in self._runs]
        self.firsts: list[Trace] = [*map(as_trace, self.named), *(next(read_run(run)) for run in self._runs)]
        self._opened: dict[str, str] = {}

    def search(self, words: str) -> list[Listed]:
        """One more than is listed, if there are more."""
        rows = list(islice((row for row in self._rows() if row.matches(words)), LISTED + 1))
        return rows + cftokens.traces(words, LISTED + 1)

    def open(self, name: str, allowed: AllowedModels) -> str:
        """The id of the branch that a trace is, or now becomes. A row of a run is copied."""
        if name in self.named or any(name.startswith(f"{run}#") for run in self._runs):
            path = None if "#" in name else home.locate(name)
            if not (path and path.resolve().parent == home.folder().resolve()):
                return self._copied(name, allowed)
            name = path.stem
        if not tree.has(name):
            tree.link(name, describe(tree.trace(name), allowed))
        return name

    def _copied(self, name: str, allowed: AllowedModels) -> str:
        if self._opened.get(name) not in tree.branches():
            trace = as_trace(name)
            self._opened[name] = tree.add(trace, describe(trace, allowed))
        return self._opened[name]

    def _rows(self) -> Iterator[Listed]:
        for run in self._runs:
            with files.opened(run) as file:
                for row in (line_data(line, run) for line in file if line.strip() and not is_torn(line)):
                    try:
                        yield Listed.of_data(row, f"{run}#{row['id']}/{row['sample']}", "", run)
                    except (LookupError, TypeError):
                        raise InputError(f"{run} has a line that is no row of a run. Remove it.") from None
