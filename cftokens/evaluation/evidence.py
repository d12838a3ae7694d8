"""What a gate on the score may rest on. Each doubt counts against a pass, and also against calling an arm worse.

The rows are fresh, since `arm_runs.py` has set aside any that are not. `doubts.py` has marked those that are no fair
measurement, and `clusters.py` those that count as one.
"""

import enum
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from cftokens.evaluation import estimators, wording
from cftokens.evaluation.intervals import Estimate
from cftokens.evaluation.outcomes import Outcomes


class Doubt(enum.Enum):
    """Why a row's score is unknown, and what would mend that."""

    CUT_OFF = (
        "were cut off by the default limit",
        "To make that limit part of the task, and score them as they stand, add --max-new-tokens {limit}."
        " A higher one lets them go on.",
    )
    ENDED_BY_SERVER = (
        "were filtered or cut short by the server",
        "Give the server a longer context, or take out the prompts that it filters.",
    )
    MISSING = ("are missing, or ended in an error", "Make those rows again.")
    PERHAPS_CUT_OFF = (
        "were cut off at what may be the default limit",
        "Make the runs with another --max-new-tokens, which is then part of the task.",
    )
    UNREAD_CALL = (
        "hold a tool call in a form that cftokens cannot read",
        "Use a chat template with one of the forms in docs/conversations.md.",
    )
    NO_CALL = (
        "made no call to the model",
        "Turn off any cache of the program, and have it send its calls to OPENAI_BASE_URL.",
    )
    OTHERS_REPLY = (
        "made fewer calls, and printed a reply that only the first arm's model wrote",
        "Turn off the program's cache.",
    )
    EARLY_FAILURE = (
        "failed before their first call",
        "Mend the program, or what it depends on, and choose another --output.",
    )
    ABANDONED_CALL = (
        "did not wait for a reply of the model",
        "Raise the timeout of the program's client, or lower --jobs.",
    )


@dataclass(frozen=True)
class Evidence:
    """Of one arm against the first."""

    #: The change in score, with every doubt counted against the arm, and in its favour.
    at_worst: Estimate
    at_best: Estimate
    #: How far the first arm's mean lies above the lowest score. No arm can drop further.
    room_to_drop: float
    #: What is in doubt, and what would mend it, in sentences.
    doubts: tuple[str, ...] = ()
    #: What keeps any number of rows from deciding, with its remedy.
    obstacle: str | None = None


def evidence_for(outcomes: Outcomes, arm: int) -> Evidence:
    arms, scale = (0, arm), outcomes.scale
    unknown = outcomes.unknown[list(arms)]
    scores = np.where(unknown, scale.lowest, outcomes.filled_scores[list(arms)])
    failed = np.zeros_like(unknown) if outcomes.failed is None else outcomes.failed[list(arms)] & ~unknown
    found = outcomes.likelihoods.get(arm, "")
    weights = None if isinstance(found, str) else found.weights

    worst, best = bounding_changes(scores, weights, unknown, failed, scale.span(*arms))
    # An outage or a warm cache makes rows equal in both arms. They must not thin out a drop in the others.
    is_blank = failed[0] & failed[1]
    if outcomes.uncalled is not None:
        is_blank |= outcomes.uncalled & ~unknown[0] & ~unknown[1]
    telling = 1 - float(is_blank.mean()) or 1
    at_worst, at_best = (
        scale.difference(changes, arms, outcomes.has_copies(arms), outcomes.clusters)
        for changes in (worst / telling, best)
    )
    at_worst = replace(at_worst, span=at_worst.span / telling)
    if arms in outcomes.twins and (weights is not None or (scores[0] == scores[1]).all()) and not unknown.any():
        at_worst = at_best = at_worst.exactly_zero()
    return Evidence(
        at_worst,
        at_best,
        room_to_drop=float(scores[0].mean() - scale.lowest),
        doubts=(*_unknown_rows(outcomes, arms), *_excess_failures(outcomes.names[0], failed), *_blank_rows(is_blank)),
        obstacle=None if at_worst.is_exact else _obstacle(outcomes, arm),
    )


def bounding_changes(
    scores: np.ndarray, weights: np.ndarray | None, unknown: np.ndarray, failed: np.ndarray, span: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's estimate of the change, at worst and at best. The arguments are [2, prompts, samples].

    Unknown rows have the lowest score, and could have had the highest. That is allowed for after cross-scoring, which
    would cancel it. Both arms may fail now and then, so only the first arm's excess of failures is in doubt.
    """
    a, b = scores
    changes = b - a if weights is None else estimators.blend(a, b, weights)
    first_failed, second_failed = failed.mean(axis=(-2, -1), keepdims=True)
    excess = np.maximum(first_failed - second_failed, 0)
    return changes - span * (unknown[0] + excess), changes + span * unknown[1]


def _unknown_rows(outcomes: Outcomes, arms: tuple[int, int]) -> list[str]:
    counts = {arm: Counter(outcomes.doubts[arm].flat) for arm in arms}
    rows = outcomes.doubts[0].size
    sentences = []
    for doubt in Doubt:
        shares = [f"{counts[arm][doubt]:,} of {outcomes.names[arm]}" for arm in arms if counts[arm][doubt]]
        if shares:
            cause, remedy = doubt.value
            sentences.append(
                f"Of each arm's {rows:,} rows, {' and '.join(shares)} {cause}, so their scores are unknown."
                f" {remedy.format(limit=outcomes.limit)}"
            )
    return sentences


def _excess_failures(first_name: str, failed: np.ndarray) -> list[str]:
    first, second = failed.mean(axis=(1, 2))
    if first <= second:
        return []
    return [
        f"The program failed more often with {first_name} ({wording.percent(first)} against {wording.percent(second)}),"
        " which may hide a drop. Mend the cause, and choose another --output."
    ]


def _blank_rows(is_blank: np.ndarray) -> list[str]:
    if not is_blank.any():
        return []
    return [
        f"In {is_blank.sum():,} of {is_blank.size:,} rows the program failed with both arms, or made no call, so only"
        " the others count. If an outage or a cache is the cause, mend that, and choose another --output."
    ]


def _obstacle(outcomes: Outcomes, arm: int) -> str | None:
    if outcomes.scale.range is None:
        return (
            "the scores do not all lie between 0 and 1, so a score that no text got could be anything."
            " Give the scorer's lowest and highest with --score-range LOW HIGH."
        )
    if arm in outcomes.have_template_alone:
        return (
            f"it has a chat template and {outcomes.names[0]} has none, which may hide a drop. Restore that template."
            " If there never was one, add --raw, or raw = true for that arm in an --arms file."
        )
    return None
