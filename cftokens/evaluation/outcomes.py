"""All that a study has measured, from which its figures are worked out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from cftokens.datasets.items import Item
from cftokens.evaluation.clusters import Clusters
from cftokens.evaluation.estimators import Likelihoods
from cftokens.evaluation.intervals import Scale
from cftokens.evaluation.ranking import ArmPair
from cftokens.options.settings import SERVER_NOISE


@dataclass(frozen=True)
class Outcomes:
    """The arrays are [arms, prompts, samples]."""

    names: Sequence[str]
    items: Sequence[Item]
    texts: np.ndarray
    #: NaN where an output holds no answer, or its program failed.
    scores: np.ndarray
    #: That of the whole study, also where these are only a group's outcomes.
    scale: Scale
    cut_off: np.ndarray
    #: Why a row is no fair measurement, as a `Doubt`. None where it is one.
    doubts: np.ndarray
    clusters: Clusters
    #: Each text without its thinking. None where that is the whole text, or where only the text can tell.
    replies: np.ndarray | None = None
    #: Of a program's episodes: those in which it failed.
    failed: np.ndarray | None = None
    #: [prompts, samples]: where the program made no call in any arm.
    uncalled: np.ndarray | None = None
    #: Whether the scorer can tell that an output holds no answer.
    finds_answers: bool = False
    #: For each arm after the first: what cross-scoring against the first found, or why it was not done.
    likelihoods: Mapping[int, Likelihoods | str] = field(default_factory=dict)
    #: For each pair, [prompts, samples]: 1 where the judge prefers the second arm, -1 the first, and 0 for a tie.
    verdicts: Mapping[ArmPair, np.ndarray] = field(default_factory=dict)
    #: What ranks follow: scorer, judge or kl.
    ranked_by: str = "scorer"
    #: How many tokens each row has. NaN where that is not known.
    lengths: np.ndarray | None = None
    #: [arms, prompts, samples, 2]: how many of a row's tool calls are valid, and how many it has.
    tool_calls: np.ndarray | None = None
    #: Each arm's. It is empty where all have the same one of ours.
    couplings: Sequence[str] = ()
    #: The arms that always write the same text for a prompt.
    greedy: frozenset[int] = frozenset()
    #: The pairs of arms that have the same model, prompts and settings, apart from the seed.
    twins: frozenset[ArmPair] = frozenset()
    #: The --max-new-tokens under which every row is as it was.
    limit: int | None = None
    #: The arms whose prompts went through a chat template, where the first arm's model has none.
    have_template_alone: frozenset[int] = frozenset()

    @cached_property
    def filled_scores(self) -> np.ndarray:
        return self.scale.filled(self.scores)

    @cached_property
    def unknown(self) -> np.ndarray:
        return self.doubts.astype(bool)

    @property
    def judge_ranks(self) -> bool:
        return self.ranked_by == "judge"

    def shares_noise(self, arms: ArmPair) -> bool:
        couplings = {self.couplings[arm] for arm in arms if self.couplings}
        return len(couplings) <= 1 and SERVER_NOISE not in couplings

    def has_copies(self, arms: ArmPair) -> bool:
        return self.greedy.issuperset(arms)

    def of_prompts(self, prompts: list[int]) -> Self:
        likelihoods = {
            arm: found if isinstance(found, str) else found.of_prompts(prompts)
            for arm, found in self.likelihoods.items()
        }
        return replace(
            self,
            items=[self.items[prompt] for prompt in prompts],
            texts=self.texts[:, prompts],
            scores=self.scores[:, prompts],
            cut_off=self.cut_off[:, prompts],
            doubts=self.doubts[:, prompts],
            clusters=Clusters.of(self.clusters.labels[prompts]),
            replies=None if self.replies is None else self.replies[:, prompts],
            failed=None if self.failed is None else self.failed[:, prompts],
            uncalled=None if self.uncalled is None else self.uncalled[prompts],
            lengths=None if self.lengths is None else self.lengths[:, prompts],
            tool_calls=None if self.tool_calls is None else self.tool_calls[:, prompts],
            likelihoods=likelihoods,
            verdicts={pair: verdicts[prompts] for pair, verdicts in self.verdicts.items()},
        )
