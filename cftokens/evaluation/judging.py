"""Which of a study's outputs a judge compares, and what it is shown of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from cftokens.datasets.items import Item
from cftokens.evaluation.ranking import ArmPair
from cftokens.evaluation.selection import Selection
from cftokens.runs.readings import PromptRun
from cftokens.runs.rows import StoredRow
from cftokens.scoring.scorers import Judge
from cftokens.scoring.verdicts import Case


def cases_to_judge(runs: Sequence[PromptRun], selection: Selection) -> Iterator[Case]:
    return (case for _, _, case in _comparisons(runs, selection))


def verdicts_of(judge: Judge, runs: Sequence[PromptRun], selection: Selection) -> dict[ArmPair, np.ndarray]:
    """For each pair of arms, [prompts, samples]: 1 where the second arm wins, -1 where it loses, and 0 for a tie."""
    shape = (len(selection.prompts), selection.samples)
    verdicts = {arms: np.zeros(shape) for arms in combinations(range(len(runs)), 2)}
    for arms, place, (item, (text_a, text_b)) in _comparisons(runs, selection):
        verdicts[arms][place] = -judge(text_a, text_b, item)
    return verdicts


def _comparisons(runs: Sequence[PromptRun], selection: Selection) -> Iterator[tuple[ArmPair, tuple[int, int], Case]]:
    """Each has its arms, its prompt and sample, and its case. Identical outputs are left out, since they tie."""
    for prompt, item in enumerate(selection.items(runs[0])):
        for sample in range(selection.samples):
            rows = [selection.row(run, prompt, sample) for run in runs]
            for a, b in combinations(range(len(runs)), 2):
                case = _case(item, rows[a], rows[b])
                if case:
                    yield (a, b), (prompt, sample), case


def _case(item: Item, a: StoredRow, b: StoredRow) -> Case | None:
    if (a.text, a.seen) == (b.text, b.seen):
        return None
    return replace(item, seen=(a.seen, b.seen)), (a.text, b.text)
