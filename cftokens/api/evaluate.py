"""Is B better than A? Run both on shared noise, keep the runs, and score them."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from cftokens.api._progress import fill_with_progress
from cftokens.api._session import session
from cftokens.core import files
from cftokens.core.errors import InputError
from cftokens.core.prompt import ChatOptions
from cftokens.core.stored import coupling_of_runs
from cftokens.report.plot import error_plot
from cftokens.report.sheet import csv_bytes
from cftokens.study.plan import BATCH_SIZE, Plan, Shard
from cftokens.study.prompts import FileOptions
from cftokens.study.results import Evaluation, summarise
from cftokens.study.runner import Runner
from cftokens.study.scorers import make_judge, make_scorer

SAMPLES = 10
#: The coupling that measures best, in docs/couplings.md.
COUPLING = "clock"


def evaluate(
    prompts: files.PathLike | Iterable[Any],
    models: Sequence[Any] | dict[str, Any],
    *,
    output: files.PathLike,
    scorer: str | Callable[..., Any] | None = None,
    judge: str | Callable[..., Any] | None = None,
    samples: int = SAMPLES,
    batch_size: int = BATCH_SIZE,
    progress: bool = False,
    **options: Any,
) -> Evaluation:
    """Compare models, one in memory at a time. Rows already in the folder `output` are not generated again.

    `models` are names, loaded models or (model, tokenizer) pairs, or a dict that gives them labels.
    """
    if scorer is None:
        raise InputError("Give a --scorer, such as exact, contains, choice or number. With a --judge, length will do.")
    if not options.get("coupling") and options.get("accept") != "rejection":
        options["coupling"] = coupling_of_runs(sorted(Path(output, "runs").glob("*.jsonl"))) or COUPLING
    setup = session.setup(options, ChatOptions, FileOptions)
    plan = Plan.of(prompts, samples, setup.settings, options)
    items, samples = list(plan.items), plan.samples
    score, judging = make_scorer(scorer, items), make_judge(judge) if judge else None

    labelled, folder = _labelled(models), Path(output)
    paths = [folder / "runs" / f"{name}.jsonl" for name in _distinct(map(_file_name, labelled), "{}-{}")]
    runners = [
        Runner(session, plan, m, setup, path, batch_size) for m, path in zip(labelled.values(), paths, strict=True)
    ]
    for model, runner in zip(labelled.values(), runners, strict=True):
        if isinstance(model, str) and runner.file.done < plan.rows:
            # A mistyped last model should not wait for the first one's night of work.
            session.pool.checkpoint(setup.load.name(model), setup.load)

    def text_of(model: int, prompt: int, sample: int) -> str:
        return runners[model].file.text(prompt * samples + sample)

    scores = np.empty((len(runners), len(items), samples))
    for model, runner in enumerate(runners):
        # One of several workers does its own share, and then helps with whatever is left.
        for shard in dict.fromkeys((Shard.of(None), Shard())):
            fill_with_progress(runner, shard, progress)
        for prompt, sample in np.ndindex(len(items), samples):
            scores[model, prompt, sample] = score(text_of(model, prompt, sample), items[prompt])

    name = scorer if isinstance(scorer, str) else getattr(scorer, "__name__", type(scorer).__name__)
    coupling = plan.settings.coupling
    evaluation = summarise(list(labelled), items, scores, text_of, scorer=name, coupling=coupling, judge=judging)
    _write(folder, evaluation, plan, scores, text_of)
    return evaluation


def _labelled(models: Sequence[Any] | dict[str, Any]) -> dict[str, Any]:
    if isinstance(models, str) or len(models) < 2:
        raise InputError("An evaluation compares models. Give two or more, as in --models smol smol:4bit.")
    if isinstance(models, dict):
        return {str(label): model for label, model in models.items()}
    labels = (model if isinstance(model, str) else f"model {n}" for n, model in enumerate(models, 1))
    return dict(zip(_distinct(labels, "{} ({})"), models, strict=True))


def _distinct(names: Iterable[str], pattern: str) -> list[str]:
    """Names with a number after each repeat. Some file systems ignore case, so this does too."""
    taken: dict[str, str] = {}
    for name in names:
        tries = (name, *(pattern.format(name, number) for number in range(2, len(taken) + 2)))
        free = next(attempt for attempt in tries if attempt.lower() not in taken)
        taken[free.lower()] = free
    return list(taken.values())


def _file_name(label: str) -> str:
    return re.sub(r"[^\w.]+", "-", label).strip("-.")[-120:] or "model"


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
