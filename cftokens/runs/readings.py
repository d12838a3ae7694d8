"""Opening the runs of a file of prompts.

Earlier releases misread some files. A run that one of them began on such a reading goes on with that reading.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from cftokens.core.errors import InputError, Note, warn
from cftokens.datasets.items import FileOptions
from cftokens.datasets.prompts import Prompts, Source, opened, read_prompts
from cftokens.datasets.reading import LATEST
from cftokens.datasets.records import quoted
from cftokens.datasets.unused import REFERENCE
from cftokens.runs.prompt_plan import PromptPlan
from cftokens.runs.run import Run

PromptRun = Run[PromptPlan]


class Reader:
    """Reads one source of prompts. Arms mostly read it alike, so each result is kept."""

    def __init__(self, source: Source, release: int) -> None:
        self._source = source
        self._release = release
        self._known: list[tuple[dict[str, Any], Prompts]] = []

    @property
    def notes(self) -> list[str]:
        """What was inferred, each thing once."""
        return list(dict.fromkeys(note for _, prompts in self._known for note in prompts.notes))

    def read(self, options: Mapping[str, Any]) -> Prompts:
        file_options = FileOptions.among(options)
        for given, prompts in self._known:
            if given == file_options:
                return prompts
        prompts = read_prompts(self._source, self._release, **file_options)
        self._known.append((file_options, prompts))
        return prompts


#: Takes a reader, and whether its runs are to be pruned.
MakeRuns = Callable[[Reader, bool], list[PromptRun]]


def open_runs(source: Source, make: MakeRuns, prune: bool) -> list[PromptRun]:
    """Pruning waits until all the runs have passed their checks."""
    runs = inspect_runs(source, make, prune)
    if any(run.has_stale_rows for run in runs):
        for run in runs:
            run.confirm_model()
        for run in runs:
            run.prune()
    return runs


def inspect_runs(source: Source, make: MakeRuns, prune: bool) -> list[PromptRun]:
    """Check the runs, and say where the reading of the prompts is in doubt. Nothing is written."""
    source = opened(source)
    reader = Reader(source, LATEST)
    try:
        runs = make(reader, prune)
    except InputError as refusal:
        runs = _with_earlier_reading(source, make, refusal, reader.notes)
    for doubt in dict.fromkeys(doubt for run in runs for doubt in run.plan.doubts):
        warn(doubt)
    references = [column.name for column in runs[0].plan.unused_columns if column.kind == REFERENCE]
    if references:
        warn(f"The long text in {quoted(references)} is used neither as the prompt nor as the answer.", Note)
    return runs


def _with_earlier_reading(source: Source, make: MakeRuns, refusal: InputError, notes: list[str]) -> list[PromptRun]:
    """`refusal` is that of today's reading, and `notes` are what that reading inferred."""
    for release in range(LATEST - 1, 0, -1):
        reader = Reader(source, release)
        try:
            with warnings.catch_warnings(action="ignore"):
                runs = make(reader, False)
        except InputError:
            continue
        stored = {reading for run in runs for reading in run.plan.stored_readings}
        # Rows that a later reading made, and that only this one fits, show that the file has changed since.
        if not stored or min(stored) > release or LATEST in stored:
            continue
        new_notes = [note for note in notes if note not in reader.notes]
        if new_notes:
            lacking = f"that {'; '.join(new_notes)}"
        else:
            lacking = f"what today's reading finds. {str(refusal).partition('. Undo')[0]}"
        warn(
            "The stored rows come from an earlier reading of the prompts, and the work goes on with it. It leaves out"
            f" {lacking.rstrip('.')}. For today's reading, choose another output."
        )
        return runs
    raise refusal from None
