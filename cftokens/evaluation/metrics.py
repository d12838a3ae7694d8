"""Metrics that ask what K samples of a prompt achieve together.

Each is the mean over all ways to choose K of the samples that were drawn, so it is unbiased and uses them all.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cftokens.base.errors import InputError, warn

PASS_AT, PASS_ALL, MAJORITY = "pass@", "pass^", "maj@"
_FORM = re.compile(r"\s*(pass@|pass\^|maj@)(.*?)\s*", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class SampleMetric:
    kind: str
    k: int

    @classmethod
    def named(cls, name: object) -> "SampleMetric | None":
        """None for a name of another form, which may be a scorer's."""
        found = _FORM.fullmatch(name) if isinstance(name, str) else None
        if found is None:
            return None
        kind, k = found[1].lower(), found[2]
        if not re.fullmatch(r"0*[1-9][0-9]{0,8}", k):
            raise InputError(
                f"--metric {name} needs one number of samples, 1 or more, as in {kind}4. Repeat --metric for several."
            )
        return cls(kind, int(k))

    @property
    def name(self) -> str:
        return f"{self.kind}{self.k}"

    @property
    def meaning(self) -> str:
        if self.k == 1:
            return "the mean score of one sample" if self.kind == MAJORITY else "the chance that one sample is right"
        if self.kind == PASS_AT:
            return f"the chance that at least one of {self.k} samples is right"
        if self.kind == PASS_ALL:
            return f"the chance that all of {self.k} samples are right"
        return f"the score of the commonest answer among {self.k} samples"

    def values(self, scores: np.ndarray, answers: np.ndarray) -> np.ndarray:
        """One for each arm and prompt. The arguments are [arms, prompts, samples]."""
        values = np.zeros(scores.shape[:2])
        if self.kind == MAJORITY:
            for place in np.ndindex(values.shape):
                values[place] = majority(answers[place].tolist(), scores[place].tolist(), self.k)
            return values
        if not np.isin(scores, (0, 1)).all():
            warn(f"Some scores are neither 0 nor 1. For {self.name}, a sample is right if it scores 1 or more.")
        estimator: Callable[[int, int, int], float] = pass_at if self.kind == PASS_AT else pass_all
        for place in np.ndindex(values.shape):
            values[place] = estimator(scores.shape[2], int((scores[place] >= 1).sum()), self.k)
        return values


def pass_at(samples: int, right: int, k: int) -> float:
    """The chance that any of k samples is right. Chen et al., arXiv 2107.03374."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def pass_all(samples: int, right: int, k: int) -> float:
    """The chance that all of k samples are right. Yao et al., arXiv 2406.12045."""
    return math.comb(right, k) / math.comb(samples, k)


def majority(answers: Sequence[str | None], scores: Sequence[float], k: int) -> float:
    """The score of the commonest answer among k samples. Wang et al., arXiv 2203.11171.

    Answers that tie share the credit. A sample without an answer does not vote.
    """
    counts = Counter(answer for answer in answers if answer is not None)
    totals: dict[str | None, float] = dict.fromkeys(answers, 0.0)
    for answer, score in zip(answers, scores, strict=True):
        totals[answer] += score
    credit = 0.0
    for answer, count in counts.items():
        if totals[answer]:
            rivals = [votes for other, votes in counts.items() if other != answer]
            credit += totals[answer] / count * _share_of_wins(count, rivals, len(answers), k)
    return min(credit, max(scores))  # rounding must not take it past a score of 1


def _share_of_wins(own: int, rivals: list[int], samples: int, k: int) -> float:
    """How often an answer that `own` samples gave wins among k of them. A tie of t answers is 1/t of a win.

    There are too many ways to choose k samples to try them all. So let each sample be chosen on its own, with the
    chance k / samples. The answers' votes are then independent. Given that they add up to k, every choice of samples is
    equally likely.
    """

    def vote_chances(count: int) -> np.ndarray:
        return _binomial(count, k / samples)

    wins = 0.0
    for votes in range(1, min(own, k) + 1):
        left = k - votes
        close = [count for count in rivals if count >= votes]  # no other sample can keep this answer from winning
        # table[t, v]: the chance that the other samples cast v votes, that t answers tie, and that none is ahead.
        table = np.zeros((min(len(close), left // votes) + 1, left + 1))
        harmless = vote_chances(samples - own - sum(close))[: left + 1]
        table[0, : len(harmless)] = harmless
        for count in close:
            table = _with_rival(table, vote_chances(count), votes)
        wins += vote_chances(own)[votes] * (table[:, left] / np.arange(1, len(table) + 1)).sum()
    return float(wins / vote_chances(samples)[k])


def _with_rival(table: np.ndarray, chances: np.ndarray, votes: int) -> np.ndarray:
    """The table, once another answer has got fewer than `votes` votes, or just as many."""
    width = table.shape[1]
    after = np.zeros_like(table)
    for fewer in range(min(votes, width)):
        after[:, fewer:] += chances[fewer] * table[:, : width - fewer]
    if votes < width:
        after[1:, votes:] += chances[votes] * table[:-1, : width - votes]
    return after


@functools.lru_cache(maxsize=1024)
def _binomial(trials: int, chance: float) -> np.ndarray:
    from scipy.stats import binom  # slow to import, and few commands need it

    return binom.pmf(np.arange(trials + 1), trials, chance)
