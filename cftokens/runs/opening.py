"""Opening the runs of a file of prompts."""

from cftokens.base.errors import Note, warn
from cftokens.datasets.prompts import Prompts, Source, opened, read_prompts
from cftokens.datasets.records import quoted
from cftokens.options.prompt_file import FileOptions
from cftokens.runs.prompt_plan import PromptPlan
from cftokens.runs.run import Run

PromptRun = Run[PromptPlan]


class Reader:
    """Reads one source of prompts. Arms mostly read it alike, so each result is kept."""

    def __init__(self, source: Source) -> None:
        self._source = opened(source)
        self._known: list[tuple[FileOptions, Prompts]] = []

    def read(self, file_options: FileOptions) -> Prompts:
        for given, prompts in self._known:
            if given == file_options:
                return prompts
        prompts = read_prompts(self._source, file_options)
        self._known.append((file_options, prompts))
        return prompts


def tell_of_unused(run: PromptRun) -> None:
    names = [column.name for column in run.plan.unused_columns if column.kind]
    if names:
        warn(f"What is in {quoted(names)} is used neither as the prompt nor as the answer.", Note)
