"""How soon a sequential study stops, and what its rounds cost."""

import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import arithmetic_task
import numpy as np

import cftokens
from cftokens.datasets.items import Item
from cftokens.evaluation.clusters import Clusters
from cftokens.evaluation.evidence import Doubt
from cftokens.evaluation.gates import GateOptions
from cftokens.evaluation.intervals import ALPHA, Scale
from cftokens.evaluation.outcomes import Outcomes
from cftokens.evaluation.results import Evaluation
from cftokens.evaluation.rounds import planned_rounds
from cftokens.evaluation.selection import Selection
from cftokens.evaluation.sequential import run_rounds
from cftokens.evaluation.summary import summarise

PROMPTS, SAMPLES = 1319, 10
TURN_WRONG, TURN_RIGHT, STAY_RIGHT = 0.08, 0.07, 0.6
STUDIES = 400


class SimulatedStudy:
    """Its scores are drawn at once, and no model writes them."""

    def __init__(self, seed: int) -> None:
        self.runs: list[Any] = []
        luck = np.random.default_rng(seed).random((PROMPTS, SAMPLES))
        turns_wrong = luck < TURN_WRONG
        turns_right = ~turns_wrong & (luck < TURN_WRONG + TURN_RIGHT)
        stays_right = luck > 1 - STAY_RIGHT
        self._scores = np.array([stays_right | turns_wrong, stays_right | turns_right], dtype=float)

    def extend(self, selection: Selection) -> None:
        pass

    def summarise(self, selection: Selection, alpha: float = ALPHA) -> Evaluation:
        scores = self._scores[:, list(selection.prompts), : selection.samples]
        return summarise(outcomes_of(scores), "exact", "clock", alpha)


def outcomes_of(scores: np.ndarray, **more: Any) -> Outcomes:
    prompts, shape = range(scores.shape[1]), scores.shape
    items = [Item(number, "") for number in prompts]
    given = {"cut_off": np.zeros(shape, dtype=bool), "doubts": np.full(shape, None), **more}
    return Outcomes(
        ["a", "b"], items, np.full(shape, ""), scores, Scale(scores), clusters=Clusters.of(prompts), **given
    )


def simulated(repeats: int) -> None:
    options = GateOptions(max_drop=0.05, sequential=True)
    shares = []
    passes: Counter[str] = Counter()
    for seed in range(STUDIES):
        study = SimulatedStudy(seed)
        result, _ = run_rounds(study, planned_rounds(range(PROMPTS), seed, 1, SAMPLES), options)
        shares.append(result.prompts * result.samples / (PROMPTS * SAMPLES))
        passes["sequential"] += result.passed
        passes["whole"] += options.decided(study.summarise(Selection(range(PROMPTS), SAMPLES))).passed
    used = f"a median of {statistics.median(shares):.1%} of the rows, and a mean of {statistics.fmean(shares):.1%}"
    print(f"| the whole study | all rows | {passes['whole']} of {STUDIES} pass |")
    print(f"| --sequential | {used} | {passes['sequential']} of {STUDIES} pass |")


def sound_arms(repeats: int) -> None:
    """How often an arm that is as good as the first passes --max-drop 0.05, with one sample and no cross-scoring."""
    gates = GateOptions(max_drop=0.05)
    for changing, looping, has_limit in [(0.05, 0, True), (0.15, 0, True), (0.15, 0.03, True), (0.15, 0.03, False)]:
        shares = []
        for prompts in (164, 500, PROMPTS):
            chance = np.random.default_rng(0)
            studies = (_equal_arms(chance, prompts, changing, looping, has_limit) for _ in range(STUDIES))
            shares.append(statistics.fmean(gates.decided(study).passed for study in studies))
        cells = " | ".join(f"{share:.0%}" for share in shares)
        print(f"| {changing:.0%} of scores change, {looping:.0%} loop, limit set: {has_limit} | {cells} |")


def _equal_arms(
    chance: np.random.Generator, prompts: int, changing: float, looping: float, has_limit: bool
) -> Evaluation:
    """A text that loops is cut off, and has no answer. Each arm loops on its own."""
    luck = chance.random((prompts, 1))
    stays_right = luck > 1 - STAY_RIGHT
    scores = np.array([stays_right | (luck < changing / 2), stays_right | ((changing / 2 <= luck) & (luck < changing))])
    loops = chance.random(scores.shape) < looping
    doubts = np.where(loops & (not has_limit), np.array(Doubt.CUT_OFF), np.array(None))
    return summarise(outcomes_of(np.where(loops, 0.0, scores), cut_off=loops, doubts=doubts), "exact", "clock")


def real(repeats: int, models: tuple[str, str] = ("smol", "smol:8bit")) -> None:
    """It runs once, whatever `repeats` is, since that takes over 20 minutes on two cores."""
    prompts = [{"id": number, **problem} for number, problem in enumerate(arithmetic_task.problems(1000))]
    job: dict[str, Any] = {"models": models, "scorer": "number", "max_new_tokens": 48, "max_drop": 0.05}
    with tempfile.TemporaryDirectory() as scratch:
        cftokens.load("distilgpt2")  # it takes the place of any model in memory, so both sides load their own
        started = time.perf_counter()
        result = cftokens.evaluate(prompts, output=Path(scratch, "rounds"), samples=SAMPLES, sequential=True, **job)
        in_rounds = time.perf_counter() - started

        ids = {row.id for row in cftokens.read_run(next(Path(scratch, "rounds/runs").glob("*.jsonl")))}
        used = [prompt for prompt in prompts if prompt["id"] in ids]
        cftokens.load("distilgpt2")
        started = time.perf_counter()
        cftokens.evaluate(used, output=Path(scratch, "at-once"), samples=result.samples, **job)
        at_once = time.perf_counter() - started
    print(result.gates[0].message, result.stop_message)
    print(f"| the same rows at once | {at_once:.0f} s | 1.00x |")
    print(f"| in rounds | {in_rounds:.0f} s | {in_rounds / at_once:.2f}x |")
