"""Release 1 misread some prompt files. A run that was begun on such a reading goes on with it."""

import warnings
from collections.abc import Callable
from typing import Any

from cftokens.core.errors import InputError, warn
from cftokens.datasets.items import FileOptions
from cftokens.datasets.prompts import Prompts, Source, opened, read_prompts
from cftokens.runs.runner import Runner

#: From keyword options to the prompts.
Reader = Callable[[dict[str, Any]], Prompts]


def runners_for(source: Source, make: Callable[[Reader, bool], list[Runner]], prune: bool) -> list[Runner]:
    """`make` takes a way to read the prompts, and whether to prune."""
    source, notes = opened(source), list[str]()

    def reader(as_release_1: bool) -> Reader:
        known: list[tuple[dict[str, Any], Prompts]] = []  # arms mostly read alike

        def read(options: dict[str, Any]) -> Prompts:
            own = FileOptions.among(options)
            if not (prompts := next((prompts for given, prompts in known if given == own), None)):
                known.append((own, prompts := read_prompts(source, as_release_1, **own)))
                notes.extend(prompts.notes)
            return prompts

        return read

    try:
        return make(reader(False), prune)
    except InputError as error:
        refusal, now = error, "; ".join(dict.fromkeys(notes))
    try:
        with warnings.catch_warnings(action="ignore"):
            runners = make(reader(True), False)
    except InputError:
        raise refusal from None
    if not any(runner.file.done for runner in runners):
        raise refusal
    lacking = f"that {now}" if now else f"what today's reading finds. {str(refusal).partition('. Undo')[0]}"
    warn(
        "The stored rows come from an earlier reading of the prompts, and the work goes on with it. It leaves out"
        f" {lacking.rstrip('.')}. For today's reading, choose another output."
    )
    return runners
