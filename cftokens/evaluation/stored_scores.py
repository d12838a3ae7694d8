"""The verdict on two sets of scores that exist already. It has the intervals and the checks of any evaluation."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cftokens.base.errors import InputError
from cftokens.datasets.items import Item
from cftokens.evaluation.evidence import Doubt, evidence_for
from cftokens.evaluation.gates import GateOptions
from cftokens.evaluation.groups import clusters_of, groups_of
from cftokens.evaluation.intervals import ALPHA, Scale
from cftokens.evaluation.outcomes import Outcomes
from cftokens.evaluation.results import Evaluation, Group
from cftokens.evaluation.summary import figures_by_group, summarise
from cftokens.options.settings import SERVER_NOISE

#: A prompt's id, and a sample's number.
Place = tuple[str, int]
_MOST_ROWS = 10**7


class Scored(NamedTuple):
    #: None where the row has none.
    score: float | None
    doubt: Doubt | None = None


@dataclass(frozen=True)
class StoredScores:
    names: tuple[str, str]
    rows: tuple[dict[Place, Scored], dict[Place, Scored]]
    #: By id, each prompt that there should be, and what tells it from the others.
    items: Mapping[str, tuple[Item, Hashable]]
    scorer: str
    #: Rows that both should have, besides those that either has.
    planned: Sequence[Place] = ()
    is_greedy: bool = False
    shares_noise: bool = False

    def evaluation(self, gates: GateOptions, by: str | None) -> Evaluation:
        """The figures are those of the rows that both have scored. For a gate, every other row is in doubt."""
        a, b = ({place for place, row in rows.items() if row.score is not None} for rows in self.rows)
        common = [place for place in self.rows[0] if place in a and place in b]
        if not common:
            raise InputError(
                f"{self.names[0]} and {self.names[1]} have no scored id in common. Compare logs of one task."
            )
        every = list(dict.fromkeys([*self.rows[0], *self.rows[1], *self.planned]))
        whole = self._outcomes(every, gates)
        is_whole = not (whole.doubts == Doubt.MISSING).any()
        shown = whole if is_whole else _without_gaps(self._outcomes(common, gates), whole.scale)
        evaluation = summarise(shown, self.scorer, "step")
        if not is_whole:
            (pair,) = evaluation.pairs
            evaluation = replace(evaluation, pairs=(replace(pair, evidence=evidence_for(whole, 1)),))
        if by is not None:
            found = figures_by_group(shown, groups_of(shown.items, by), ALPHA)
            groups = {value: Group(one.prompts, one.models, one.pairs) for value, one in found.items()}
            evaluation = replace(evaluation, by=by, groups=groups)
        return gates.decided(evaluation)

    def _outcomes(self, places: list[Place], gates: GateOptions) -> Outcomes:
        """Every prompt is taken to have as many samples as the one with the most."""
        samples: dict[str, list[int]] = {}
        for id, sample in places:
            samples.setdefault(id, []).append(sample)
        shape = (2, len(samples), max(map(len, samples.values())))
        if shape[1] * shape[2] > _MOST_ROWS:
            raise InputError(f"That makes over {_MOST_ROWS:,} rows. Give every id the same number of samples.")
        scores, doubts = np.full(shape, np.nan), np.full(shape, Doubt.MISSING, dtype=object)
        for prompt, (id, own) in enumerate(samples.items()):
            for number, sample in enumerate(own):
                for arm, rows in enumerate(self.rows):
                    row = rows.get((id, sample))
                    if row and row.score is not None:
                        scores[arm, prompt, number], doubts[arm, prompt, number] = row
        self._check_range(scores, list(samples), gates)
        items, prompts = zip(*(self.items.get(id) or (Item(id, ""), id) for id in samples), strict=True)
        return Outcomes(
            names=self.names,
            items=items,
            texts=np.full(shape, "", dtype=object),
            scores=scores,
            scale=Scale(scores, gates.score_range),
            cut_off=np.zeros(shape, dtype=bool),
            doubts=doubts,
            clusters=clusters_of(items, gates.cluster, prompts),
            couplings=() if self.shares_noise else (SERVER_NOISE, SERVER_NOISE),
            greedy=frozenset((0, 1) if self.is_greedy else ()),
        )

    def _check_range(self, scores: np.ndarray, ids: list[str], gates: GateOptions) -> None:
        low, high = gates.score_range or (-np.inf, np.inf)
        for arm, prompt, sample in np.argwhere((scores < low) | (scores > high)):
            raise InputError(
                f"{self.names[arm]}: the id {ids[prompt]!r} scored {scores[arm, prompt, sample]:g}, which is outside"
                f" --score-range {low:g} {high:g}. Mend the range."
            )


def _without_gaps(outcomes: Outcomes, scale: Scale) -> Outcomes:
    """Where some prompts have fewer samples than others, each prompt counts once, with its mean."""
    outcomes = replace(outcomes, scale=scale)
    if not np.isnan(outcomes.scores).any():
        return outcomes
    first = np.s_[:, :, :1]
    means = np.nanmean(outcomes.scores, axis=2, keepdims=True)
    return replace(
        outcomes,
        scores=means,
        texts=outcomes.texts[first],
        cut_off=outcomes.cut_off[first],
        doubts=outcomes.doubts[first],
    )
