"""Is B better than A? Run both on shared noise, keep the runs, and score them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, product
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import orjson

from cftokens.api._progress import fill_with_progress, show_progress
from cftokens.api._session import session
from cftokens.backends.pool import ModelLike, is_name
from cftokens.core import files
from cftokens.core.changes import changes_of
from cftokens.core.comparison import check_same_prompt
from cftokens.core.errors import Error, InputError, Note, warn
from cftokens.core.names import VLLM, LoadOptions
from cftokens.core.prompt import ChatOptions
from cftokens.core.stored import coupling_of_runs
from cftokens.core.trace import parse
from cftokens.datasets.items import FileOptions, Item
from cftokens.evaluation.arms import ArmPlan, Arms, Models, file_names, plan_arms
from cftokens.evaluation.cross_scoring import CrossScorer, obstacle
from cftokens.evaluation.estimators import Likelihoods
from cftokens.evaluation.gates import GateOptions
from cftokens.evaluation.results import EXAMPLES, CutOff, Evaluation, TextOf, summarise
from cftokens.report.phrases import share
from cftokens.report.plot import error_plot
from cftokens.report.sheet import csv_bytes
from cftokens.runs.plan import BATCH_SIZE, Plan, Shard
from cftokens.runs.readings import Reader, runners_for
from cftokens.runs.runner import Runner
from cftokens.scoring import user_functions
from cftokens.scoring.function_identity import identity_of
from cftokens.scoring.ledger import Ledger, key_of
from cftokens.scoring.scorers import (
    BUILT_IN,
    Judge,
    built_in,
    is_built_in,
    looks_for_answer,
    make_judge,
    make_scorer,
)
from cftokens.scoring.verdicts import Case, Verdicts

SAMPLES = 10
#: The coupling that measures best, in docs/couplings.md.
COUPLING = "clock"

Function = str | Callable[..., Any]


def evaluate(
    prompts: files.PathLike | Iterable[Any],
    models: Models | None = None,
    *,
    output: files.PathLike,
    arms: Arms | None = None,
    scorer: Function | None = None,
    judge: Function | None = None,
    judge_model: ModelLike = None,
    samples: int = SAMPLES,
    batch_size: int = BATCH_SIZE,
    no_cross: bool = False,
    prune: bool = False,
    progress: bool = False,
    **options: Any,
) -> Evaluation:
    """Compare arms, with one model in memory at a time. Nothing that the folder `output` holds is made again.

    `models` are names, loaded models or (model, tokenizer) pairs, or a dict that gives them labels. A `to_` option
    makes a second arm of one model. `arms` gives any number, as {label: {"model": ..., **options}} or a TOML file.
    """
    gates = GateOptions.of({name: options.pop(name, None) for name in GateOptions.declared()})
    if scorer is None and judge is None and judge_model is None:
        raise InputError("Give a --scorer, such as exact, contains, choice or number, or give a judge.")
    if judge is not None and judge_model is not None:
        raise InputError("--judge and --judge-model both judge the pairs. Use one of them.")
    if scorer is None and gates.max_drop is not None:
        raise InputError("--max-drop limits a drop in score, and a judge gives none. Add a --scorer.")
    if no_cross and gates.max_kl is not None:
        raise InputError("--max-kl needs the passes that --no-cross skips. Drop one of them.")
    scorer, folder, planned = scorer or "length", Path(output), plan_arms(models, arms, options)
    runners = runners_for(prompts, partial(_runners, planned, samples, folder, batch_size), prune)
    items, load = list(runners[0].plan.items), LoadOptions(**LoadOptions.among(options)).without_variant()
    function = scorer if is_built_in(scorer) else user_functions.load_function(scorer, "scorer", BUILT_IN)
    make_scorer(function, items)
    judging = judge and user_functions.load_function(judge, "judge")
    if is_name(judge_model):
        session.pool.checkpoint(load.name(str(judge_model)), load)
    _generate(runners, progress)

    def text_of(model: int, prompt: int, sample: int) -> str:
        return runners[model].file.row(prompt * samples + sample)["text"]

    # Of several workers, the first to come does this, and the others find it done.
    with filelock.FileLock(folder / ".lock"):
        ledger, shape = Ledger(folder / "verdicts.jsonl"), (len(runners), len(items), samples)
        scores = _scores(function, ledger, runners)
        likelihoods = _cross_score(runners, folder, progress) if not no_cross else None
        cases = _pairs_of_texts(items, text_of, shape)
        verdicts = _judge(judging, judge_model, load, ledger, cases, progress)
        name = scorer if isinstance(scorer, str) else getattr(scorer, "__name__", type(scorer).__name__)
        labels, coupling = [arm.label for arm in planned], runners[0].plan.settings.coupling
        evaluation = summarise(
            labels,
            items,
            np.nan_to_num(scores),
            text_of,
            scorer=name,
            coupling=coupling,
            judge=verdicts,
            likelihoods=likelihoods,
        )
        evaluation = replace(_with_shortfalls(evaluation, runners, scores), gates=gates.gates(evaluation))
        _write(folder, evaluation, runners[0].plan, np.nan_to_num(scores), text_of)
    return evaluation


def _runners(arms: list[ArmPlan], samples: int, folder: Path, size: int, read: Reader, prune: bool) -> list[Runner]:
    names, runners = file_names(arm.label + arm.tag for arm in arms), list[Runner]()
    for number, (arm, name) in enumerate(zip(arms, names, strict=True), 1):
        path, numbered = folder / "runs" / f"{name}.jsonl", folder / "runs" / f"model-{number}.jsonl"
        if not isinstance(arm.model, str) and not path.exists() and numbered.exists() and numbered.stem not in names:
            path = numbered  # as release 1 named the run of a model object
        options = dict(arm.options)
        if not options.get("coupling") and options.get("accept") != "rejection":
            stored = coupling_of_runs([path, *sorted(folder.glob("runs/*.jsonl"))])
            options["coupling"] = stored or arms[0].options.get("coupling") or _usual_coupling(arms)
        setup = session.setup(options, ChatOptions, FileOptions)
        plan = Plan(read(options), samples, setup.settings, options)
        if runners and [item.id for item in plan.items] != [item.id for item in runners[0].plan.items]:
            raise InputError(f"The arm {arm.label!r} reads other prompts than the first. Give them the same columns.")
        plan.date = runners[0].plan.date if runners and not path.exists() else None
        runners.append(Runner(session, plan, arm.model, setup, path, size, prune))
    for runner, other in product(runners, runners):
        runner.follow(other)
    if len({runner.plan.settings.coupling for runner in runners}) > 1:
        warn("The arms have different couplings, so they do not share their noise.")
    runners[0].is_baseline = True
    return runners


def _usual_coupling(arms: list[ArmPlan]) -> str:
    if all(session.pool.backend(arm.model, LoadOptions(**LoadOptions.among(arm.options))) != VLLM for arm in arms):
        return COUPLING
    warn(f"vLLM has no {COUPLING} coupling, so every arm uses step.", Note)
    return "step"


def _generate(runners: list[Runner], progress: bool) -> None:
    # A mistyped last model, or a prompt that it cannot take, should not wait for the first one's night of work.
    for runner in runners:
        if runner.file.done < runner.plan.rows:
            runner.check_prompts(shows_first=runner is runners[0] and (progress or bool(runner.plan.notes)))
    waiting = list(runners)
    while waiting:
        group = [runner for runner in waiting if runner.shares_model(waiting[0])]
        waiting = [runner for runner in waiting if runner not in group]
        # One of several workers does its own share, and then helps with whatever is left.
        for shard in dict.fromkeys((Shard.of(None), Shard())):
            fill_with_progress(group, shard, progress)
    a, *others = (runner.file.row(0) for runner in runners)
    for b in others:
        if a["prompt"] == b["prompt"] and a["model"]["vocabulary"] == b["model"]["vocabulary"]:
            check_same_prompt(
                (a["model"]["label"], b["model"]["label"]), (a["prompt_token_ids"], b["prompt_token_ids"])
            )


def _scores(scorer: Function, ledger: Ledger, runners: list[Runner]) -> np.ndarray:
    """NaN where an output has no answer. Every arm's scorer gets the first arm's record, so one text has one score."""
    plan = runners[0].plan

    def cases() -> Iterator[Case]:
        for runner, slot in product(runners, range(plan.rows)):
            row = runner.file.row(slot)
            yield replace(plan.items[slot // plan.samples], reply=row.get("reply")), (row["text"],)

    if check := built_in(scorer):
        scores = [check(text, item) for item, (text,) in cases()]
    else:
        kept = Verdicts(ledger, identity_of(scorer))
        kept.ask_function(make_scorer(scorer, []), cases())
        scores = [kept(item, *texts) for item, texts in cases()]
    return np.array(scores, dtype=float).reshape(len(runners), -1, plan.samples)


def _cross_score(runners: list[Runner], folder: Path, progress: bool) -> dict[int, Likelihoods | str]:
    first, cross = runners[0], CrossScorer(Ledger(folder / "logprobs.jsonl"), runners[0])
    reasons = {runner: obstacle(first, runner) for runner in runners[1:]}
    for reader in reversed(runners):  # the last one's model is still in memory
        able = [runner for runner, reason in reasons.items() if not reason]
        writers = able if reader is first else [first] * (reader in able)
        try:
            if total := sum(1 for _ in cross.missing(reader, writers)) if writers else 0:
                arm = reader.arm()
                counts = cross.read(arm, cross.missing(reader, writers))
                show_progress(f"Cross-scoring with {arm.model.info.label}", total, counts, progress)
                del arm, counts
        except Error as error:
            reasons |= dict.fromkeys(able if reader is first else [reader], f"a model cannot score the texts: {error}")
            warn(f"Cross-scoring is left out. {error}")
    return {number: reasons[runner] or cross.likelihoods(runner) for number, runner in enumerate(runners[1:], 1)}


def _pairs_of_texts(items: list[Item], text_of: TextOf, shape: tuple[int, int, int]) -> Callable[[], Iterator[Case]]:
    def cases() -> Iterator[Case]:
        for prompt, sample in np.ndindex(shape[1:]):
            texts = [text_of(model, prompt, sample) for model in range(shape[0])]
            yield from ((items[prompt], pair) for pair in combinations(texts, 2) if pair[0] != pair[1])

    return cases


def _judge(
    function: Any, model: ModelLike, load: LoadOptions, ledger: Ledger, cases: Callable[[], Iterator[Case]], shown: bool
) -> Judge | None:
    """Without a judge, the last one's verdicts stand, if they cover all pairs."""
    identity = ledger["judge"] if "judge" in ledger else None  # noqa: SIM401
    if function:
        identity = identity_of(function)
    elif model is not None:
        identity = key_of(session.pool.identity(model, load))
    if identity is None:
        return None
    if "judge" not in ledger or ledger["judge"] != identity:
        ledger["judge"] = identity
    verdicts = Verdicts(ledger, identity)
    if total := sum(1 for _ in verdicts.missing(cases())):
        if function:
            verdicts.ask_function(make_judge(function), cases())
        elif model is not None:
            show_progress("Judging", total, verdicts.ask_model(session.pool.get(model, load), cases()), shown)
        else:
            warn(f"The verdicts are kept, but {total:,} pairs have none. Name the judge again to have them reported.")
            return None
    return lambda a, b, item: int(verdicts(item, a, b))


def _with_shortfalls(evaluation: Evaluation, runners: list[Runner], scores: np.ndarray) -> Evaluation:
    models, examples = [], list[CutOff]()
    rows = (parse(runner.file.row(0), str(runner.file.path)) for runner in runners)
    firsts = [(*row.earlier, row)[0] for row in rows]
    for model, runner, own, first in zip(evaluation.models, runners, scores, firsts, strict=True):
        slots = range(runner.plan.rows)
        cut = [slot for slot in slots if runner.file.row(slot)["finish_reason"] in ("length", "context")]
        examples += (
            CutOff(model.name, row["id"], row["sample"], row["text"]) for row in map(runner.file.row, cut[:EXAMPLES])
        )
        unanswered = float(np.isnan(own).mean()) if looks_for_answer(evaluation.scorer) else None
        changes = changes_of(firsts[0], first)
        models.append(replace(model, truncated=len(cut) / len(slots), unanswered=unanswered, changes=changes))
    if shares := [f"{share(model.truncated)} for {model.name}" for model in models if model.truncated]:
        warn(
            f"Outputs were cut off, and are scored as they stand: {', '.join(shares)}. --max-new-tokens sets the limit."
        )
    return replace(evaluation, models=tuple(models), cut_off=tuple(examples))


def _write(
    folder: Path, evaluation: Evaluation, plan: Plan, scores: np.ndarray, text_of: Callable[[int, int, int], str]
) -> None:
    rows = (
        (evaluation.models[m].name, plan.items[p].id, s, float(scores[m, p, s]), text_of(m, p, s))
        for m, p, s in np.ndindex(scores.shape)
    )
    files.write_atomically(folder / "eval.json", orjson.dumps(evaluation.to_dict(), option=orjson.OPT_INDENT_2))
    files.write_atomically(folder / "scores.csv", csv_bytes(("model", "id", "sample", "score", "text"), rows))
    files.write_atomically(folder / "error.png", error_plot(evaluation, "png"))
