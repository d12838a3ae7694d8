"""Which of a step's other tokens to try, and what their scores say of all of them.

With the later noise fixed, a rival's score is no longer random. So likely rivals are enumerated, each once, and only
the rest are sampled. For any number of tries, the weights below give an unbiased mean.
"""

from dataclasses import dataclass

import torch

from cftokens.sampling import noise

_MOST_ENUMERATED = 16
_RACES_AT_ONCE = 16


@dataclass(frozen=True)
class Design:
    #: The enumerated tokens, with their probabilities.
    head: dict[int, float]
    #: Independent draws from the others, and the probability that those hold.
    draws: list[int]
    rest: float

    @property
    def weights(self) -> dict[int, float]:
        weights = dict(self.head)
        for token in self.draws:
            weights[token] = weights.get(token, 0) + self.rest / len(self.draws)
        return weights


@dataclass(frozen=True)
class Rivals:
    """A step's distribution, less the token that was written."""

    likeliest: list[tuple[int, float]]
    #: How many rivals there are.
    count: int
    #: The first finishers of some races. More tries mostly keep the draws of fewer, which have been paid for.
    races: list[list[int]]

    @classmethod
    def of(cls, others: torch.Tensor, seed: int, step: int, tries: int) -> "Rivals":
        count = int(others.count_nonzero())
        places, keys = min(count, _MOST_ENUMERATED + 1), torch.arange(len(others), device=others.device)
        top, rows = (
            (others / others.sum()).topk(places),
            [noise.row_key(seed, f"explain/{n}", step) for n in range(tries)],
        )
        races = [
            race
            for at in range(0, tries, _RACES_AT_ONCE)
            for race in (others / noise.exponentials(rows[at : at + _RACES_AT_ONCE], keys))
            .topk(places)
            .indices.tolist()
        ]
        return cls(list(zip(top.indices.tolist(), top.values.tolist(), strict=True)), count, races)

    def design(self, tries: int) -> Design:
        if self.count <= min(tries, _MOST_ENUMERATED):
            return Design(dict(self.likeliest), [], 0)
        head, rest = dict[int, float](), 1.0
        for token, chance in self.likeliest[: min(tries - 1, _MOST_ENUMERATED)]:
            if 2 * chance * (tries - len(head)) < rest:  # sampling would most likely pass it by
                break
            head[token], rest = chance, max(rest - chance, 0)
        draws = [next(token for token in race if token not in head) for race in self.races[: tries - len(head)]]
        return Design(head, draws, rest)
