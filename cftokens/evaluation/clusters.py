"""Prompts that are no independent draws, such as the questions on one passage. Together they count as one."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Clusters:
    #: For each prompt that was run: the number of its cluster.
    labels: np.ndarray
    #: How many prompts each cluster of the whole file has, the largest first.
    sizes: np.ndarray

    @classmethod
    def of(cls, labels: Sequence[int] | np.ndarray) -> Self:
        _, sizes = np.unique(labels, return_counts=True)
        return cls(np.asarray(labels), np.sort(sizes)[::-1])

    @classmethod
    def joining(cls, links: Sequence[Iterable[Hashable]]) -> Self:
        """Prompts that have a link in common are in one cluster, which has the number of its first prompt."""
        leaders = list(range(len(links)))

        def leader_of(prompt: int) -> int:
            while leaders[prompt] != prompt:
                leaders[prompt] = leaders[leaders[prompt]]  # it shortens the way for next time
                prompt = leaders[prompt]
            return prompt

        first_with: dict[Hashable, int] = {}
        for prompt, own in enumerate(links):
            for link in own:
                earlier, later = sorted((leader_of(first_with.setdefault(link, prompt)), leader_of(prompt)))
                leaders[later] = earlier
        return cls.of([leader_of(prompt) for prompt in range(len(links))])

    @cached_property
    def count(self) -> int:
        return len(np.unique(self.labels))

    @cached_property
    def effective_count(self) -> float:
        """So many clusters of equal size would say as much."""
        _, sizes = np.unique(self.labels, return_counts=True)
        return float(sizes.sum() ** 2 / (sizes**2).sum())

    def drawn(self, prompts: Sequence[int]) -> Self:
        """Those of some prompts, which stand for the whole file."""
        return replace(self, labels=self.labels[list(prompts)])

    def variance_of_mean(self, values: np.ndarray) -> np.ndarray:
        """`values` has one for each prompt along its last axis. There must be two clusters or more.

        A large cluster pulls the mean towards itself, and the divisor makes up for that (the estimator CR2).
        """
        order = np.argsort(self.labels, kind="stable")
        _, starts, sizes = np.unique(self.labels[order], return_index=True, return_counts=True)
        shifted = values[..., order] - values[..., :1]  # equal values then give exactly zero
        sums = np.add.reduceat(shifted - shifted.mean(-1, keepdims=True), starts, axis=-1)
        return (sums**2 / (1 - sizes / len(order))).sum(-1) / len(order) ** 2

    def share_of_largest(self, share: float) -> float:
        """The share of the file's prompts that lies in this share of its clusters, if those are the largest."""
        if share >= 1:
            return share
        totals = np.concatenate([[0], np.cumsum(self.sizes)])
        return float(np.interp(share * len(self.sizes), np.arange(len(totals)), totals / totals[-1]))
