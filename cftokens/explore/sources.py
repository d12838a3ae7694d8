"""What the explorer can open: the stored traces, and the files that were named at its start."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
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

    def search(self, words: str) -> list[Listed]:
        """One more than is listed, if there are more."""
        rows = list(islice((row for row in self._rows() if row.matches(words)), LISTED + 1))
        return rows + cftokens.traces(words, LISTED + 1)

    def open(self, name: str, allowed: AllowedModels) -> str:
        """The id of the branch that a trace is, or now becomes."""
        id, source = name, ""
        if name in self.named or any(name.startswith(f"{run}#") for run in self._runs):
            id = _stored(as_trace(name))
            source = f"Opened from {name}."
        if not tree.has(id):
            tree.link(id, replace(describe(tree.trace(id), allowed), source=source))
        return id

    def _rows(self) -> Iterator[Listed]:
        for run in self._runs:
            with files.opened(run) as file:
                for row in (line_data(line, run) for line in file if line.strip() and not is_torn(line)):
                    try:
                        yield Listed.of_data(row, f"{run}#{row['id']}/{row['sample']}", "", run)
                    except (LookupError, TypeError):
                        raise InputError(f"{run} has a line that is no row of a run. Remove it.") from None


def _stored(trace: Trace) -> str:
    """The id of this trace in the runs folder. It is copied there unless it is there already."""
    for listed in cftokens.traces():
        if (listed.text, listed.model) == (trace.text, trace.model.label):
            with contextlib.suppress(InputError):  # a damaged one is no copy
                if Trace.load(listed.path).to_dict() == trace.to_dict():
                    return listed.id
    path = home.new_path()
    trace.save(path)
    return path.stem
