"""The error rate of a gate holds over all the rounds of a sequential study."""

from itertools import pairwise

import numpy as np
import pytest
from evaluation.simulations import DAMAGES, DROP, LIMIT, drawn

from cftokens.evaluation import estimators, rounds
from cftokens.evaluation.gates import GateOptions
from cftokens.evaluation.intervals import ALPHA, Estimate
from cftokens.evaluation.rounds import planned_rounds


def sizes(*plan):
    return [(len(round.selection.prompts), round.selection.samples) for round in planned_rounds(*plan)]


def test_the_prompts_double_and_then_the_samples():
    assert sizes(range(100), 0, 1, 10) == [(32, 1), (64, 1), (100, 1), (100, 2), (100, 4), (100, 8), (100, 10)]
    assert sizes(range(64), 0, 3, 7) == [(32, 3), (64, 3), (64, 6), (64, 7)]
    assert sizes(range(5), 0, 1, 1) == [(5, 1)]


def test_each_round_holds_the_one_before_and_all_share_one_chance_of_error():
    chance = np.random.default_rng(0)
    for prompts, samples, seed in chance.integers(1, [600, 20, 1000], (30, 3)).tolist():
        planned = planned_rounds(range(prompts), seed, 1, samples)
        chosen = [set(round.selection.prompts) for round in planned]
        assert all(earlier <= later for earlier, later in pairwise(chosen))
        assert planned[-1].rows == prompts * samples
        assert sum(round.alpha for round in planned) == pytest.approx(ALPHA)


def test_the_order_comes_from_the_seed_and_the_ids():
    def first_ids(ids, seed):
        return {ids[number] for number in planned_rounds(ids, seed, 1, 1)[0].selection.prompts}

    ids = list(range(500))
    assert first_ids(ids, 1) == first_ids(ids[::-1], 1) != first_ids(ids, 2)


def ever_passes(a, b, weights, limit, plans, fixed):
    """The shares of studies that pass after some round, paired and cross-scored. Each study has its own plan."""
    passed = np.zeros((2, len(a)), dtype=bool)
    studies = np.arange(len(a))[:, None]
    for same_round in zip(*plans, strict=True):
        round = same_round[0]
        prompts = np.array([list(own.selection.prompts) for own in same_round])
        so_far = (..., studies, prompts, slice(round.selection.samples))
        is_fixed = GateOptions(fixed_prompts=fixed).is_fixed(round.has_every_prompt)
        for kind, values in enumerate((b[so_far] - a[so_far], estimators.blend(a[so_far], b[so_far], weights[so_far]))):
            estimate = Estimate.of(values, span=1)
            passed[kind] |= estimate.mean - estimate.margin(round.alpha, is_fixed) >= -limit
    return passed.mean(axis=1)


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("fixed", [False, True])
def test_a_drop_just_over_the_limit_passes_in_some_round_at_most_one_time_in_twenty(damage, fixed):
    chance = np.random.default_rng(0)
    for prompts, samples, studies in ((5, 10, 500), (150, 10, 150), (1000, 2, 100)):
        p, q = damage(chance, (studies, prompts, 1))
        limit = (p - q).mean(axis=(1, 2)) - 0.0005 if fixed else LIMIT
        plans = [planned_rounds(range(prompts), 0, 1, samples)] * studies
        assert ever_passes(*drawn(chance, p, q, samples), limit, plans, fixed).max() <= 0.05, prompts


def passes_on_a_sorted_file(fixed, prompts=600, studies=150):
    """The file goes from easy to hard, and the second arm fails on the hardest prompts. Each study has its seed."""
    p = np.tile(np.linspace(1, 0.8, prompts)[:, None], (studies, 1, 1))
    is_broken = np.cumsum(p[:, ::-1], axis=1)[:, ::-1] <= DROP * prompts + 1
    q = np.where(is_broken, 0, p)
    assert LIMIT < (p - q).mean() < LIMIT + 0.003
    plans = [planned_rounds(range(prompts), seed, 1, 4) for seed in range(studies)]
    return ever_passes(*drawn(np.random.default_rng(0), p, q, 4), LIMIT, plans, fixed).max()


@pytest.mark.parametrize("fixed", [False, True])
def test_a_file_that_is_sorted_by_difficulty_does_not_fool_it(fixed):
    assert passes_on_a_sorted_file(fixed) <= 0.05


def test_without_the_shuffle_it_would(monkeypatch):
    monkeypatch.setattr(rounds, "_shuffled", lambda ids, seed: list(ids))
    assert passes_on_a_sorted_file(fixed=False, studies=20) > 0.9
