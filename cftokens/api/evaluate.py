"""Is B better than A? Run both on shared noise, keep the runs, and score them."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any, Unpack

import orjson

from cftokens.api._dry_run import with_dry_run
from cftokens.api.keywords import EvaluateKeywords
from cftokens.backends.pool import ModelLike
from cftokens.base import files
from cftokens.base.errors import InputError, Interrupted, Note, warn
from cftokens.base.option import check_path
from cftokens.base.outputs import refuse_replacing, refuse_study_file
from cftokens.engine.session import session
from cftokens.evaluation.arms import Arms, Models, plan_arms
from cftokens.evaluation.breakdown import Breakdown, Metrics
from cftokens.evaluation.dry_run import limits_for, preview_study
from cftokens.evaluation.gates import GateOptions
from cftokens.evaluation.history import add_to_history
from cftokens.evaluation.plan import StudyPlan
from cftokens.evaluation.results import Evaluation
from cftokens.evaluation.sequential import rounds_for, run_rounds
from cftokens.evaluation.study import Study
from cftokens.options.names import LoadOptions
from cftokens.options.settings import BATCH_SIZE
from cftokens.report.evaluation import outline
from cftokens.report.markdown import to_markdown
from cftokens.report.phrases import share
from cftokens.report.plot import error_plot
from cftokens.report.sheet import csv_bytes
from cftokens.runs.dry_run import DryRun
from cftokens.runs.shards import Shard
from cftokens.scoring.grader import Function, Grader

SAMPLES = 10


@with_dry_run
def evaluate(
    prompts: files.PathLike | Iterable[Any],
    models: Models | None = None,
    *,
    output: files.PathLike,
    arms: Arms | None = None,
    scorer: Function | None = None,
    judge: Function | None = None,
    judge_model: ModelLike = None,
    rubric: str | None = None,
    metric: Metrics | None = None,
    by: str | None = None,
    markdown: files.PathLike | None = None,
    samples: int = SAMPLES,
    batch_size: int = BATCH_SIZE,
    no_cross: bool = False,
    prune: bool = False,
    rescore: bool = False,
    dry_run: bool = False,
    progress: bool = False,
    **options: Unpack[EvaluateKeywords],
) -> Evaluation | DryRun:
    """Compare arms, with one model in memory at a time. The folder `output` keeps the rows of unchanged arms.

    `models` are names, loaded models or (model, tokenizer) pairs, or a dict that gives them labels. A `to_` option
    makes a second arm of one model. `arms` gives any number, as {label: {"model": ..., **options}} or a TOML file.

    With no scorer and no judge, the arms are ranked by their KL divergence from the first.

    `metric` is one further figure or a list of them, and `by` a column for each of whose values they are repeated.
    `markdown` names a file for a summary.

    With `sequential=True`, Ctrl-C raises `Interrupted`, whose `result` is that of the last finished round.
    `dry_run` stores nothing, and returns how the prompts were read and a forecast of the time.
    """
    gates = GateOptions(**GateOptions.among(options))
    without_scorer = "kl" if judge is None and judge_model is None else "judge"
    ranked_by = without_scorer if scorer is None else "scorer"
    if ranked_by == "kl" and gates.margin is not None:
        raise InputError("--margin is about a difference in score. Add a --scorer, or use --max-kl.")
    if judge is not None and judge_model is not None:
        raise InputError("--judge and --judge-model both judge the pairs. Use one of them.")
    if scorer is None and gates.max_drop is not None:
        raise InputError("--max-drop limits a drop in score. Add a --scorer, or use --max-kl.")
    if scorer is None and gates.score_range is not None:
        raise InputError("--score-range gives a scorer's range. Add a --scorer, or drop it.")
    if no_cross and gates.max_kl is not None:
        raise InputError("--max-kl needs the passes that --no-cross skips. Drop one of them.")
    arm_options = {name: value for name, value in options.items() if name not in GateOptions.declared()}
    plan = StudyPlan(
        arms=plan_arms(models, arms, arm_options),
        folder=check_path(output, "output"),
        samples=samples,
        gates=gates,
        batch_size=batch_size,
        cross_scores=not no_cross,
        prune=prune,
        progress=progress,
        ranked_by=ranked_by,
        markdown=markdown,
    )
    refuse_replacing(plan.outputs, [arms, scorer, judge, judge_model, metric, models])
    judge_load = LoadOptions(**LoadOptions.among(options)).without_variant()
    grader = Grader(scorer or "length", judge, judge_model, session.pool, judge_load, rescore, rubric, gates.has_gates)
    breakdown = Breakdown(by, metric, scorer, grader.for_scorer)
    if markdown is not None:
        files.check_writable(markdown)
        refuse_study_file(markdown, plan.folder)
    if dry_run:
        if gates.sequential:
            warn("--sequential may stop early. The rows and the time of this dry run are the most it can take.", Note)
        return preview_study(session, prompts, plan, grader, breakdown)

    study = Study(session, prompts, plan, grader)
    breakdown.check(study.runs[0].plan.items, study.whole.samples)
    _warn_if_too_small(study)
    study.set_aside_stale_rows()
    with closing(study):
        if gates.sequential:
            rounds = rounds_for(study.runs, study.clusters, breakdown.fewest_samples)
            with session.pool.keeping_what_fits():
                evaluation, selection = run_rounds(study, rounds, gates, progress)
        else:
            selection = study.whole
            study.extend(selection)
            evaluation = gates.decided(study.summarise(selection))
    evaluation = breakdown.added_to(evaluation, study, selection)
    grader.tell_reuse()
    _warn_of_cut_outputs(evaluation)
    for arm, run in zip(plan.arms, study.runs, strict=True):
        run.plan.warn_of_failures(arm.label)
    evaluation = _with_history(study, evaluation)
    _write_results(study, evaluation)
    if evaluation.stopped == "interrupted":
        raise Interrupted(None, evaluation)
    study.finish()
    return evaluation


def _warn_if_too_small(study: Study) -> None:
    """It comes before any text is made. The study goes on, since it may still show that an arm is worse."""
    limit = study.plan.gates.max_drop
    if limit is None:
        return
    smallest = limits_for(study.plan, study.clusters).smallest
    if limit < smallest:
        warn(
            f"On so few prompts, a gate needs a --max-drop of {smallest:.2g} or more to pass. Add prompts, or raise it."
        )


def _warn_of_cut_outputs(evaluation: Evaluation) -> None:
    shares = [f"{share(model.truncated)} for {model.name}" for model in evaluation.models if model.truncated]
    if shares:
        scored = " The means score them as they stand." if evaluation.ranked_by == "scorer" else ""
        warn(f"Outputs were cut off: {', '.join(shares)}.{scored} --max-new-tokens sets the limit.")


def _with_history(study: Study, evaluation: Evaluation) -> Evaluation:
    """Of several workers, the first writes the line."""
    if evaluation.stopped == "interrupted" or Shard.of(None).index:
        return evaluation
    with study.lock:
        return replace(evaluation, history=add_to_history(study.plan.folder / "history.jsonl", evaluation.entry()))


def _write_results(study: Study, evaluation: Evaluation) -> None:
    folder, markdown = study.plan.folder, study.plan.markdown
    assert evaluation.table
    sheet = csv_bytes(evaluation.table.header(), evaluation.table.rows())
    with study.lock:
        files.write_atomically(folder / "eval.json", orjson.dumps(evaluation.to_dict(), option=orjson.OPT_INDENT_2))
        files.write_atomically(folder / "scores.csv", sheet)
        files.write_atomically(folder / "error.png", error_plot(evaluation, "png"))
        if markdown is not None:
            files.write_atomically(markdown, to_markdown(outline(evaluation)).encode())
