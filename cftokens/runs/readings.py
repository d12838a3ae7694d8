"""Release 1 misread some prompt files. A run that was begun on such a reading goes on with it."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from cftokens.core.errors import InputError, warn
from cftokens.datasets.items import FileOptions
from cftokens.datasets.prompts import Prompts, Source, opened, read_prompts
from cftokens.runs.prompt_plan import PromptPlan
from cftokens.runs.run import Run

PromptRun = Run[PromptPlan]


class Reader:
    """Reads one source of prompts. Arms mostly read it alike, so each result is kept."""

    def __init__(self, source: Source, as_release_1: bool) -> None:
        self._source = source
        self._as_release_1 = as_release_1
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
        prompts = read_prompts(self._source, self._as_release_1, **file_options)
        self._known.append((file_options, prompts))
        return prompts


def open_runs(source: Source, make: Callable[[Reader, bool], list[PromptRun]], prune: bool) -> list[PromptRun]:
    """`make` takes a reader, and whether its runs are to be pruned. That waits until all have passed their checks."""
    source = opened(source)
    reader = Reader(source, as_release_1=False)
    try:
        runs = make(reader, prune)
    except InputError as refusal:
        return _with_earlier_reading(source, make, refusal, reader.notes)
    if any(run.has_stale_rows for run in runs):
        for run in runs:
            run.confirm_model()
        for run in runs:
            run.prune()
    return runs


def _with_earlier_reading(
    source: Source, make: Callable[[Reader, bool], list[PromptRun]], refusal: InputError, notes: list[str]
) -> list[PromptRun]:
    try:
        with warnings.catch_warnings(action="ignore"):
            runs = make(Reader(source, as_release_1=True), False)
    except InputError:
        raise refusal from None
    if not any(run.file.done for run in runs):
        raise refusal
    if notes:
        lacking = f"that {'; '.join(notes)}"
    else:
        lacking = f"what today's reading finds. {str(refusal).partition('. Undo')[0]}"
    warn(
        "The stored rows come from an earlier reading of the prompts, and the work goes on with it. It leaves out"
        f" {lacking.rstrip('.')}. For today's reading, choose another output."
    )
    return runs
