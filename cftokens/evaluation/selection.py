"""The part of a study's rows that some work is about."""

from dataclasses import dataclass

from cftokens.datasets.items import Item
from cftokens.records.record import Record
from cftokens.runs.opening import PromptRun


@dataclass(frozen=True)
class Selection:
    """Some prompts, by their numbers in the file, and the first so many samples of each. Arrays follow this order."""

    prompts: range | tuple[int, ...]
    samples: int

    def items(self, run: PromptRun) -> list[Item]:
        return [run.plan.items[number] for number in self.prompts]

    def positions(self, run: PromptRun) -> list[int]:
        return [run.plan.position(number, sample) for number in self.prompts for sample in range(self.samples)]

    def row(self, run: PromptRun, prompt: int = 0, sample: int = 0) -> Record:
        """`prompt` counts within the selection."""
        return run.file.row(run.plan.position(self.prompts[prompt], sample))

    def rows(self, run: PromptRun, prompt: int) -> list[Record]:
        return [self.row(run, prompt, sample) for sample in range(self.samples)]
