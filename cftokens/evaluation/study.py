"""A study: the arms' runs in one folder, their scores, and what these say."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, compress

import filelock
import numpy as np

from cftokens.base.errors import InputError
from cftokens.base.option import check_count
from cftokens.datasets.prompts import Source
from cftokens.engine.session import Session
from cftokens.evaluation.arm_runs import are_twins, arm_runs, is_greedy
from cftokens.evaluation.cross_arms import PromptArm
from cftokens.evaluation.cross_scoring import cross_score
from cftokens.evaluation.doubts import doubts_of, have_template_alone
from cftokens.evaluation.groups import clusters_of
from cftokens.evaluation.intervals import ALPHA, Scale
from cftokens.evaluation.judging import cases_to_judge, verdicts_of
from cftokens.evaluation.outcomes import Outcomes
from cftokens.evaluation.plan import StudyPlan
from cftokens.evaluation.program_arms import ProgramArm
from cftokens.evaluation.results import Evaluation
from cftokens.evaluation.selection import Selection
from cftokens.evaluation.summary import summarise
from cftokens.evaluation.valid_calls import count_valid_calls
from cftokens.options.settings import SERVER_NOISE
from cftokens.records.changes import changes_of
from cftokens.records.comparison import check_same_prompt
from cftokens.records.episode import Episode
from cftokens.records.episode_changes import episode_changes
from cftokens.records.record import Record
from cftokens.records.trace import Trace
from cftokens.runs.opening import PromptRun
from cftokens.runs.program_plan import ProgramPlan
from cftokens.runs.prompt_plan import PromptPlan
from cftokens.runs.run import fill
from cftokens.runs.shards import WHOLE, Shard
from cftokens.scoring.grader import Grader
from cftokens.scoring.ledger import Ledger
from cftokens.scoring.reuse import end_attempt
from cftokens.scoring.scorers import looks_for_answer, stops_reading
from cftokens.scoring.verdicts import Case


class Study:
    """Making one checks the folder and the prompts. What the folder holds is not made again, unless it is stale."""

    def __init__(self, session: Session, prompts: Source, plan: StudyPlan, grader: Grader) -> None:
        self.plan = plan
        self._grader = grader
        self._outcomes: dict[Selection, Outcomes] = {}
        check_count(plan.batch_size, "batch_size")
        self._arms = arm_runs(session, prompts, plan)
        self.runs = [arm.run for arm in self._arms]
        baseline = self.runs[0].plan
        self.clusters = clusters_of(baseline.items, plan.gates.cluster)
        #: Every prompt, and every sample.
        self.whole = Selection(range(len(baseline.items)), baseline.samples)
        #: Of several workers, the first to come scores the rows, and the others find that done.
        self.lock = filelock.FileLock(plan.folder / ".lock")
        grader.check(baseline.items)
        # A mistyped last model, or a prompt that it cannot take, should not wait for the first one's night of work.
        for run in self.runs:
            if run.file.done < run.plan.size:
                run.plan.check_prompts(shows_first=run.plan is baseline and (plan.progress or bool(baseline.notes)))

    def set_aside_stale_rows(self) -> None:
        """It is the first thing that writes to the folder, and comes before any row is made."""
        for arm in self._arms:
            arm.set_aside_old_rows()

    def close(self) -> None:
        """No more rows will be made."""
        for run in self.runs:
            if isinstance(run.plan, ProgramPlan):
                run.plan.program.close()

    def finish(self) -> None:
        """The next command is no resume of this one."""
        with self.lock:
            end_attempt(self._kept_answers())
        for arm in self._arms:
            arm.attempt.end()

    def extend(self, selection: Selection) -> None:
        """Make the rows that these prompts and samples lack, with one model in memory at a time."""
        for runs in self._runs_by_model():
            # One of several workers does its own share, and then helps with whatever is left.
            for shard in dict.fromkeys((Shard.of(None), WHOLE)):
                missing = [(run, run.missing(selection.positions(run), shard)) for run in runs]
                fill(missing, self.plan.batch_size, runs[0].plan.label, self.plan.progress)
            for run in runs:
                run.finish()
        self._check_same_prompts(selection)

    def summarise(self, selection: Selection, alpha: float = ALPHA) -> Evaluation:
        """Score these rows, which `extend` has made, and compare the arms on them."""
        outcomes = self.outcomes(selection)
        coupling = SERVER_NOISE if SERVER_NOISE in outcomes.couplings else outcomes.couplings[0]
        evaluation = summarise(outcomes, self._grader.scorer_name, coupling, alpha)
        return self._with_changes(evaluation, selection)

    def outcomes(self, selection: Selection) -> Outcomes:
        if selection not in self._outcomes:
            self._outcomes[selection] = self._measured(selection)
        return self._outcomes[selection]

    def _measured(self, selection: Selection) -> Outcomes:
        plan = self.plan
        scores = self.scores(selection, self._grader)
        self._check_range(scores, selection)
        texts = np.empty(scores.shape, dtype=object)
        replies = np.empty(scores.shape, dtype=object)
        cut_off = np.empty(scores.shape, dtype=bool)
        lengths = np.empty(scores.shape)
        tool_calls = np.empty((*scores.shape, 2))
        uncalled = np.ones(scores.shape[1:], dtype=bool)
        for arm, prompt, sample in np.ndindex(scores.shape):
            row = selection.row(self.runs[arm], prompt, sample)
            texts[arm, prompt, sample] = row.text
            replies[arm, prompt, sample] = None if row.reply == row.text else row.reply
            cut_off[arm, prompt, sample] = row.is_cut_off
            lengths[arm, prompt, sample] = row.tokens
            tool_calls[arm, prompt, sample] = count_valid_calls(row)
            uncalled[prompt, sample] &= not row.calls
        with self.lock:
            likelihoods = {}
            if plan.cross_scores:
                kind = ProgramArm if self._runs_program else PromptArm
                arms = [kind(run, selection) for run in self.runs]
                likelihoods = cross_score(arms, Ledger(plan.folder / "logprobs.jsonl"), plan.progress)
            cases = partial(cases_to_judge, self.runs, selection)
            judge = self._grader.judge(cases, self._kept_answers(), plan.progress)
        failed = self._failed(selection)
        pairs = list(combinations(range(len(self.runs)), 2))
        return Outcomes(
            names=[arm.label for arm in plan.arms],
            items=selection.items(self.runs[0]),
            texts=texts,
            replies=replies,
            scores=scores,
            scale=Scale(scores, plan.gates.score_range),
            cut_off=cut_off,
            doubts=doubts_of(self.runs, selection, partial(stops_reading, self._grader.built_in_name)),
            clusters=self.clusters.drawn(selection.prompts),
            limit=max(run.plan.limit for run in self.runs),
            have_template_alone=have_template_alone(self.runs),
            failed=failed if self._runs_program else None,
            uncalled=uncalled,
            finds_answers=looks_for_answer(self._grader.scorer_name) or bool(failed.any()),
            likelihoods=likelihoods,
            verdicts=verdicts_of(judge, self.runs, selection) if judge else {},
            ranked_by=plan.ranked_by,
            lengths=lengths,
            tool_calls=tool_calls,
            couplings=[selection.row(run).model.coupling_for(run.plan.settings.coupling) for run in self.runs],
            greedy=frozenset(arm for arm, run in enumerate(self.runs) if is_greedy(run.plan)),
            twins=frozenset((a, b) for a, b in pairs if are_twins(self.runs[a].plan, self.runs[b].plan)),
        )

    def scores(self, selection: Selection, grader: Grader) -> np.ndarray:
        """[arms, prompts, samples], with NaN where an output has no answer. No scorer sees that of a failed program."""
        is_scored = ~self._failed(selection)

        def cases() -> Iterator[Case]:
            return compress(self.texts_to_score(selection), is_scored.flat)

        scores = np.full(is_scored.shape, np.nan)
        with self.lock:
            scores[is_scored] = np.array(grader.scores(cases, self._kept_answers()), dtype=float)
        return scores

    def _check_range(self, scores: np.ndarray, selection: Selection) -> None:
        low, high = self.plan.gates.score_range or (-np.inf, np.inf)
        for arm, prompt, sample in np.argwhere((scores < low) | (scores > high)):
            raise InputError(
                f"A text for the prompt {selection.items(self.runs[0])[prompt].id!r} scored"
                f" {scores[arm, prompt, sample]:g}, which is outside --score-range {low:g} {high:g}."
                " Mend the range or the scorer. The texts are kept."
            )

    @property
    def _runs_program(self) -> bool:
        return isinstance(self.runs[0].plan, ProgramPlan)

    def _failed(self, selection: Selection) -> np.ndarray:
        """[arms, prompts, samples]: where a program failed."""
        failed = np.zeros((len(self.runs), len(selection.prompts), selection.samples), dtype=bool)
        if self._runs_program:
            for arm, prompt, sample in np.ndindex(failed.shape):
                failed[arm, prompt, sample] = bool(selection.row(self.runs[arm], prompt, sample).failure)
        return failed

    def _kept_answers(self) -> Ledger:
        """It is read anew under the lock, since another worker may have added to it."""
        return Ledger(self.plan.folder / "verdicts.jsonl")

    def _runs_by_model(self) -> list[list[PromptRun]]:
        groups: list[list[PromptRun]] = []
        for run in self.runs:
            group = next((group for group in groups if run.plan.shares_model(group[0].plan)), None)
            if group is None:
                groups.append([run])
            else:
                group.append(run)
        return groups

    def _check_same_prompts(self, selection: Selection) -> None:
        if self._runs_program:
            return
        first, *others = (selection.row(run).calls[-1] for run in self.runs)
        for other in others:
            if first.prompt == other.prompt and first.model.vocabulary == other.model.vocabulary:
                labels = first.model.label, other.model.label
                check_same_prompt(labels, (first.prompt_token_ids, other.prompt_token_ids))

    def texts_to_score(self, selection: Selection) -> Iterator[Case]:
        """Every arm's scorer gets the first arm's record, so one text has one score."""
        for run in self.runs:
            for prompt, item in enumerate(selection.items(self.runs[0])):
                for row in selection.rows(run, prompt):
                    yield replace(item, reply=row.reply), (row.text,)

    def _with_changes(self, evaluation: Evaluation, selection: Selection) -> Evaluation:
        """Add how each arm differs from the first."""
        rows = [selection.row(run) for run in self.runs]
        models = []
        for model, row, run in zip(evaluation.models, rows, self.runs, strict=True):
            described = replace(
                model,
                changes=_changes(rows[0], row, self.runs[0].plan, run.plan),
                first_trace=row.whole().calls[0] if row.calls else None,
                seed=run.plan.settings.seed,
                revision=row.model.content_hash or row.model.revision,
                program=shlex.join(row.episode.program.command) if row.episode else None,
            )
            models.append(described)
        return replace(evaluation, models=tuple(models))


def _changes(before: Record, after: Record, first: PromptPlan, second: PromptPlan) -> tuple[str, ...]:
    """A row's seed is none that the user gave, and a row may have been made under another limit than today's."""

    def episode(row: Record, plan: PromptPlan) -> Episode:
        whole = row.whole()
        assert isinstance(whole, Episode) and isinstance(plan, ProgramPlan)
        return replace(whole, overrides=replace(plan.overrides(0, 0), seed=0))

    def first_turn(row: Record, plan: PromptPlan) -> Trace:
        turn = row.whole().calls[0]
        return replace(turn, settings=replace(turn.settings, max_new_tokens=plan.limit))

    if before.episode:
        return episode_changes(episode(before, first), episode(after, second))
    return changes_of(first_turn(before, first), first_turn(after, second))
