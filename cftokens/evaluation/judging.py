"""Which of a study's outputs a judge compares, and what it is shown of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from cftokens.datasets.items import Item
from cftokens.evaluation.ranking import ArmPair
from cftokens.evaluation.selection import Selection
from cftokens.records.record import Record
from cftokens.runs.opening import PromptRun
from cftokens.scoring.scorers import Judge
from cftokens.scoring.verdicts import Case


def cases_to_judge(runs: Sequence[PromptRun], selection: Selection) -> Iterator[Case]:
    for _, _, item, rows in _pairs(runs, selection):
        if case := _case(item, *rows):
            yield case


def verdicts_of(judge: Judge, runs: Sequence[PromptRun], selection: Selection) -> dict[ArmPair, np.ndarray]:
    """For each pair of arms, [prompts, samples]: 1 where the second arm wins, -1 where it loses, and 0 for a tie."""
    shape = (len(selection.prompts), selection.samples)
    verdicts = {arms: np.zeros(shape) for arms in combinations(range(len(runs)), 2)}
    for arms, place, item, (a, b) in _pairs(runs, selection):
        if case := _case(item, a, b):
            shown, (text_a, text_b) = case
            verdicts[arms][place] = -judge(text_a, text_b, shown)
        else:  # a program that failed loses, unless both did
            verdicts[arms][place] = bool(a.failure) - bool(b.failure)
    return verdicts


def _pairs(
    runs: Sequence[PromptRun], selection: Selection
) -> Iterator[tuple[ArmPair, tuple[int, int], Item, tuple[Record, Record]]]:
    """Each has its arms, its prompt and sample, its record, and its two rows."""
    for prompt, item in enumerate(selection.items(runs[0])):
        for sample in range(selection.samples):
            rows = [selection.row(run, prompt, sample) for run in runs]
            for a, b in combinations(range(len(runs)), 2):
                yield (a, b), (prompt, sample), item, (rows[a], rows[b])


def _case(item: Item, a: Record, b: Record) -> Case | None:
    """No judge is needed for identical outputs, which tie, or for the output of a program that failed."""
    if a.failure or b.failure or (a.text, a.seen) == (b.text, b.seen):
        return None
    return replace(item, seen=(a.seen, b.seen)), (a.text, b.text)
