"""Which differences between arms are clear, and the ranks that follow from them."""

from collections.abc import Mapping
from typing import TypeVar

from cftokens.evaluation.intervals import Estimate, excludes_zero

#: The numbers of two arms. An estimate for them is of the second minus the first.
ArmPair = tuple[int, int]
K = TypeVar("K")


def clear_pairs(estimates: Mapping[K, Estimate], alpha: float) -> set[K]:
    """Holm's method (1979). The chance that any two equal arms are called different is at most `alpha`.

    The pairs that are not yet clear share alpha evenly. Each pair that becomes clear leaves more for the others.
    """
    unclear = set(estimates)
    while unclear:
        level = alpha / len(unclear)
        found = {pair for pair in unclear if excludes_zero(estimates[pair].interval(level))}
        if not found:
            break
        unclear -= found
    return set(estimates) - unclear


def ranks(arms: int, estimates: Mapping[ArmPair, Estimate], clear: set[ArmPair]) -> list[int]:
    """One plus the number of arms that are clearly better, so arms that are not told apart can share a rank."""
    found = [1] * arms
    for a, b in clear:
        loser = a if estimates[a, b].mean > 0 else b
        found[loser] += 1
    return found
