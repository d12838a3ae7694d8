"""The error rate of a gate holds over all the rounds of a sequential study."""

from itertools import pairwise

import numpy as np
import pytest
from evaluation.simulations import DROP, LIMIT, drawn, each_five_times, passes

from cftokens.evaluation import rounds
from cftokens.evaluation.clusters import Clusters
from cftokens.evaluation.intervals import ALPHA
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


def test_a_cluster_is_drawn_whole():
    labels = each_five_times(1000)
    first, second, *_ = planned_rounds(range(1000), 0, 1, 1, labels)
    assert (len(first.selection.prompts), len(second.selection.prompts)) == (32 * 5, 64 * 5)
    assert len(set(labels[list(first.selection.prompts)])) == 32


def passes_on_a_sorted_file(fixed, prompts=600, studies=150):
    """The file goes from easy to hard, and the second arm fails on the hardest prompts. Each study has its seed."""
    p = np.linspace(1, 0.8, prompts)[None, :, None]
    is_broken = np.cumsum(p[:, ::-1], axis=1)[:, ::-1] <= DROP * prompts + 1
    q = np.where(is_broken, 0, p)
    assert LIMIT < (p - q).mean() < LIMIT + 0.003
    chance, clusters, limits = np.random.default_rng(0), Clusters.of(range(prompts)), {False: LIMIT, True: LIMIT}
    plans = (planned_rounds(range(prompts), seed, 1, 4) for seed in range(studies))
    found = [passes(*drawn(chance, p, q, 4), plan, clusters, limits) for plan in plans]
    return max(np.mean([shares[is_crossed, fixed] for shares in found]) for is_crossed in (False, True))


@pytest.mark.parametrize("fixed", [False, True])
def test_a_file_that_is_sorted_by_difficulty_does_not_fool_it(fixed):
    assert passes_on_a_sorted_file(fixed) <= 0.05


def test_without_the_shuffle_it_would(monkeypatch):
    monkeypatch.setattr(rounds, "_shuffled", lambda ids, seed: list(ids))
    assert passes_on_a_sorted_file(fixed=False, studies=20) > 0.9
