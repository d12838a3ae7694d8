"""What a study says beyond its main figures: further metrics, each group of prompts, and a row for each text."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from cftokens.base.errors import InputError
from cftokens.base.option import check_text
from cftokens.datasets.items import Item
from cftokens.datasets.text_table import TextTable
from cftokens.evaluation.groups import groups_of
from cftokens.evaluation.intervals import Scale
from cftokens.evaluation.metrics import MAJORITY, SampleMetric
from cftokens.evaluation.outcomes import Outcomes
from cftokens.evaluation.results import Evaluation, Group
from cftokens.evaluation.selection import Selection
from cftokens.evaluation.study import Study
from cftokens.evaluation.summary import figures, figures_by_group
from cftokens.scoring.grader import Function, Grader
from cftokens.scoring.scorers import BUILT_IN, answer_extractor, is_built_in, looks_for_answer

Metrics = Function | Sequence[Function]


class Breakdown:
    """Making one checks the options, and imports the user's functions. `check` then holds them against the prompts."""

    def __init__(
        self, by: str | None, metrics: Metrics | None, scorer: Function | None, grader_of: Callable[[Function], Grader]
    ) -> None:
        self._by = None if by is None else check_text(by, "--by")
        self._extract = answer_extractor(scorer)
        self._metrics: dict[str, SampleMetric | Grader] = {}
        given: dict[str, object] = {}
        for spec in _listed(metrics):
            metric = SampleMetric.named(spec)
            if metric:
                self._check_scorer(metric, scorer)
                self._metrics[metric.name] = metric
                continue
            grader = grader_of(_checked_scorer(spec))
            if given.setdefault(grader.scorer_name, spec) != spec:
                raise InputError(f"Two metrics are called {grader.scorer_name}. Give each function a name of its own.")
            self._metrics[grader.scorer_name] = grader

    @property
    def fewest_samples(self) -> int:
        """How many samples of each prompt the metrics need."""
        return max((metric.k for metric in self._metrics.values() if isinstance(metric, SampleMetric)), default=1)

    def check(self, items: Sequence[Item], samples: int) -> None:
        for name, metric in self._metrics.items():
            if isinstance(metric, Grader):
                _check_answers(name, metric, items)
            elif metric.k > samples:
                raise InputError(
                    f"--metric {name} needs {metric.k} samples of each prompt, and --samples is {samples}."
                    " Raise --samples, or lower the metric's number."
                )
        if self._by is not None:
            groups_of(items, self._by)

    def added_to(self, evaluation: Evaluation, study: Study, selection: Selection) -> Evaluation:
        """The intervals are at the evaluation's own level, which a sequential study has raised."""
        outcomes = study.outcomes(selection)
        answers = self._answers(study, selection, outcomes)
        by_metric = {name: self._outcomes_by(name, outcomes, answers, study, selection) for name in self._metrics}

        every_group = self._groups(study, selection)
        groups = {value: prompts for value, prompts in every_group.items() if prompts}

        group_metrics = {name: figures_by_group(own, groups, evaluation.alpha) for name, own in by_metric.items()}
        found_groups = {}
        for value, found in figures_by_group(outcomes, groups, evaluation.alpha).items():
            metrics = {name: own[value] for name, own in group_metrics.items()}
            found_groups[value] = Group(found.prompts, found.models, found.pairs, metrics)
        return replace(
            evaluation,
            by=self._by,
            groups=found_groups,
            planned_prompts=len(study.whole.prompts),
            groups_not_run=tuple(value for value in every_group if value not in groups),
            metrics={name: figures([own], evaluation.alpha)[0] for name, own in by_metric.items()},
            table=_table(outcomes, answers, by_metric),
        )

    def _check_scorer(self, metric: SampleMetric, scorer: Function | None) -> None:
        if scorer is None or scorer == "length":
            raise InputError(f"--metric {metric.name} needs a --scorer that says whether a sample is right. Give one.")
        if metric.kind == MAJORITY and self._extract is None:
            raise InputError(
                f"--metric {metric.name} votes on answers, and this --scorer extracts none."
                " Use exact, choice, number, math, or a regex: with a group (?P<answer>...)."
            )

    def _answers(self, study: Study, selection: Selection, outcomes: Outcomes) -> np.ndarray:
        """[arms, prompts, samples]: what the scorer takes for each text's answer, or None."""
        answers = np.full(outcomes.scores.shape, None, dtype=object)
        if self._extract:
            answers.flat[:] = [self._extract(text, item) for item, (text,) in study.texts_to_score(selection)]
        if outcomes.failed is not None:
            answers[outcomes.failed] = None
        return answers

    def _outcomes_by(
        self, name: str, outcomes: Outcomes, answers: np.ndarray, study: Study, selection: Selection
    ) -> Outcomes:
        """The outcomes with a metric's values in place of the scores."""
        metric = self._metrics[name]
        outcomes = replace(outcomes, verdicts={}, ranked_by="scorer")
        if isinstance(metric, Grader):
            scores = study.scores(selection, metric)
            metric.tell_reuse()
            return replace(outcomes, scores=scores, scale=Scale(scores), finds_answers=looks_for_answer(name))
        values = metric.values(outcomes.filled_scores, answers)[..., None]
        reasons = dict.fromkeys(range(1, len(outcomes.names)), f"{name} is a figure of several texts together")
        return replace(outcomes, scores=values, scale=Scale(values), finds_answers=False, likelihoods=reasons)

    def _groups(self, study: Study, selection: Selection) -> dict[str, list[int]]:
        """Prompts count within the selection, so a group may have none."""
        if self._by is None:
            return {}
        places = {number: place for place, number in enumerate(selection.prompts)}
        groups = groups_of(study.whole.items(study.runs[0]), self._by)
        return {value: [places[number] for number in numbers if number in places] for value, numbers in groups.items()}


def _listed(metrics: Metrics | None) -> Sequence[Function]:
    if metrics is None:
        return []
    if isinstance(metrics, str) or not isinstance(metrics, Sequence):
        return [metrics]
    return metrics


def _checked_scorer(spec: Function) -> Function:
    if callable(spec) or is_built_in(spec) or ":" in str(spec):
        return spec
    raise InputError(f"There is no metric called {spec!r}. Use pass@K, pass^K, maj@K, {BUILT_IN}module:function.")


def _check_answers(name: str, grader: Grader, items: Sequence[Item]) -> None:
    try:
        grader.check(items)
    except InputError as error:
        raise InputError(f"--metric {name}: {error.message}") from None


def _table(outcomes: Outcomes, answers: np.ndarray, by_metric: dict[str, Outcomes]) -> TextTable:
    """A metric such as pass@K has one value for a prompt, which stands in each of the prompt's rows."""
    shape = outcomes.scores.shape
    places = list(np.ndindex(shape))

    def cells(values: np.ndarray) -> list[object]:
        return np.broadcast_to(values, shape).ravel().tolist()

    columns: dict[str, list] = {
        "model": [outcomes.names[arm] for arm, _, _ in places],
        "id": [outcomes.items[prompt].id for _, prompt, _ in places],
        "sample": [sample for _, _, sample in places],
        "score": cells(outcomes.filled_scores),
        "text": cells(outcomes.texts),
        "extracted_answer": cells(answers),
        "cut_off": cells(outcomes.cut_off),
    }
    if outcomes.failed is not None:
        columns["failed"] = cells(outcomes.failed)
    if outcomes.verdicts:
        columns["judge"] = [float(outcomes.verdicts[0, arm][prompt, n]) if arm else None for arm, prompt, n in places]
    for name, own in by_metric.items():
        columns[f"metric_{name}" if name in columns else name] = cells(own.filled_scores)
    return TextTable(columns, [outcomes.items[prompt] for _, prompt, _ in places])
