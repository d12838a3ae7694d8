"""What the explorer can open: the stored traces, and the files that were named at its start."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import cftokens
from cftokens.base import files, home
from cftokens.base.errors import InputError
from cftokens.explore import tree
from cftokens.explore.allowed_models import AllowedModels
from cftokens.explore.branching import describe
from cftokens.records.episode import Episode, holds_episode
from cftokens.records.listing import Listed
from cftokens.records.packing import unpacked
from cftokens.records.stored import as_stored, as_trace, is_run, is_torn, line_data, read_rows
from cftokens.records.trace import ModelInfo, Trace

LISTED = 100


class Sources:
    def __init__(self, names: Sequence[str] = ()) -> None:
        self._runs: list[str] = []
        self._episodes: dict[str, Episode] = {}
        #: The names of single traces.
        self.named: list[str] = []
        #: The models that wrote them all, as far as a run's first row tells.
        self.models: list[ModelInfo] = []
        for name in names:
            if is_run(name):
                self._runs.append(name)
                self.models.append(next(read_rows(name)).model)
                continue
            found = as_stored(name)
            if isinstance(found, Episode):
                self._episodes[name] = found
                self.models += [call.model for call in found.calls]
            else:
                self.named.append(name)
                self.models.append(found.model)

    def search(self, words: str) -> list[Listed]:
        """One more than is listed, if there are more."""
        matching = (one for one in chain(self._calls(), self._rows()) if one.matches(words))
        return list(islice(matching, LISTED + 1)) + cftokens.traces(words, LISTED + 1)

    def open(self, name: str, allowed: AllowedModels) -> str:
        """The id of the branch that a trace is, or now becomes."""
        is_part = any(name.startswith(f"{whole}#") for whole in (*self._runs, *self._episodes))
        is_from_file = is_part or name in self.named
        id = _stored(as_trace(name)) if is_from_file else name
        if not tree.has(id):
            branch = describe(tree.trace(id), allowed)
            tree.link(id, _with_source(branch, name) if is_from_file else branch)
        elif not (known := tree.branch(id)).knows_tokens and (now := describe(tree.trace(id), allowed)).knows_tokens:
            tree.link(id, replace(known, not_text=now.not_text, strips_space=now.strips_space, knows_tokens=True))
        return id

    def _calls(self) -> Iterator[Listed]:
        for name, episode in self._episodes.items():
            for number, call in enumerate(episode.calls):
                yield Listed(f"{name}#{number}", "", call.model.label, call.prompt.question, call.text, (), name)

    def _rows(self) -> Iterator[Listed]:
        """Each row of the runs. For a row that is an episode, each of its calls."""
        for run in self._runs:
            with files.opened(run) as file:
                for line in file:
                    if line.strip() and not is_torn(line):
                        yield from _listed(line_data(line, run), run)


def _listed(row: Any, run: str) -> list[Listed]:
    try:
        name = f"{run}#{row['id']}/{row['sample']}"
        if holds_episode(row):
            return [
                Listed.of_data(call, f"{name}#{number}", "", run) for number, call in enumerate(unpacked(row)["calls"])
            ]
        return [Listed.of_data(row, name, "", run)]
    except (LookupError, TypeError, ValueError):
        raise InputError(f"{run} has a line that is no row of a run. Remove it.") from None


def _with_source(branch: tree.Branch, name: str) -> tree.Branch:
    whole, mark, number = name.rpartition("#")
    is_call = mark and not Path(name).exists() and not is_run(whole)
    if not is_call:
        return replace(branch, source=f"Opened from {name}.")
    source = (
        f"This is call {number} of the episode {whole}. A branch writes this one reply again, and runs no program."
        " To see what the program would have done next, use cftokens counterfactual with --program."
    )
    return replace(branch, label=f"Call {number}: {branch.label}", source=source)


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
