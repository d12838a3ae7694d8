"""A gate must seldom pass a model that is worse than allowed, however the damage is spread."""

import re

import numpy as np
import pytest
import torch
import toys
from evaluation.simulations import (
    DAMAGES,
    LIMIT,
    REPEATS,
    a_few_break,
    each_five_times,
    opposite_directions,
    wrong_passes,
)
from made_up import evaluation_of

import cftokens
from cftokens.evaluation import estimators
from cftokens.evaluation.gates import GateOptions
from cftokens.evaluation.intervals import Estimate

pytestmark = pytest.mark.filterwarnings("ignore:Outputs were cut off")


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("is_sequential", [False, True])
@pytest.mark.parametrize("repeats", REPEATS)
def test_a_drop_just_over_the_limit_passes_at_most_one_time_in_twenty(damage, is_sequential, repeats):
    sizes = [(prompts, samples) for prompts in (10, 100) for samples in (1, 2, 4, 10)] + [(600, 2)]
    for prompts, samples in sizes:
        shares = wrong_passes(damage, prompts, samples, is_sequential, 400, repeats)
        assert max(shares.values()) <= 0.05, (prompts, samples, shares)


def test_without_the_guard_it_passes_often(monkeypatch):
    monkeypatch.setattr(Estimate, "_share_missed", lambda *_: 0)
    assert wrong_passes(a_few_break, 10, 10, False, 400)[False, False] > 0.3


def test_with_repeated_prompts_taken_as_independent_it_passes_often():
    assert wrong_passes(a_few_break, 100, 1, False, 400, each_five_times, counts_clusters=False)[False, False] > 0.2


def test_with_samples_centred_on_all_the_others_it_passes_often(monkeypatch):
    def centred_on_others(a, b, weights):
        centre = ((a + b) / 2)[..., ::-1]
        return weights[0] * (a - centre) + weights[1] * (b - centre)

    monkeypatch.setattr(estimators, "cross_differences", centred_on_others)
    assert wrong_passes(opposite_directions, 600, 2, False, 400)[True, True] > 0.15


def wrong_kl_passes(prompts, samples, steps, kind):
    """A text is `steps` tokens. Each is one of two, and the arms give the second the chances p and q."""
    chance, shape = np.random.default_rng(0), (1000, prompts, 1)
    p = chance.uniform(0.02, 0.5, shape)
    shift = {
        "even": 0.3 * chance.normal(size=shape),
        "uneven": np.where(chance.random(shape) < 0.1, -2, 0.02),
        "rare token": -5,
        "confident first arm": 9,
    }[kind]
    if kind == "rare token":
        p = np.full(shape, 0.004)
    if kind == "confident first arm":
        p = np.full(shape, 2e-5)
    q = 1 / (1 + (1 - p) / p * np.exp(-shift))
    true_kl = (p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))).mean(axis=(1, 2))
    seconds = chance.binomial(steps, p, (1000, prompts, samples))
    firsts = steps - seconds
    log_ratio = seconds * np.log(p / q) + firsts * np.log((1 - p) / (1 - q))
    control = seconds * (q / p - 1) + firsts * ((1 - q) / (1 - p) - 1)
    tokens = np.full(seconds.shape, steps)
    estimate = estimators.kl_estimate(estimators.Likelihoods(None, log_ratio, control, None, tokens, 0))
    return np.mean(estimate.mean + estimate.margin(fixed=True) < true_kl)


@pytest.mark.parametrize("kind", ["even", "uneven", "rare token", "confident first arm"])
def test_a_kl_just_over_the_limit_seldom_passes(kind):
    sizes = [(prompts, samples, steps) for prompts in (5, 30, 200) for samples in (1, 4) for steps in (2, 20, 200)]
    worst = max(wrong_kl_passes(*size, kind) for size in sizes)
    print(f"{kind}: at most {worst:.1%} of studies pass wrongly")
    assert worst <= 0.05


def test_the_kl_figure_is_sharpened_only_within_its_noise():
    def figure(p, q):
        is_second = np.random.default_rng(0).random((2000, 1)) < p
        ratios = np.where(is_second, q / p, (1 - q) / (1 - p))
        found = estimators.Likelihoods(None, -np.log(ratios), ratios - 1, None, np.ones_like(ratios), 0)
        true_kl = p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))
        return estimators.sharper_kl(found, estimators.kl_estimate(found)) / true_kl

    assert figure(0.3, 0.31) == pytest.approx(1, abs=0.1)
    assert figure(1e-5, 0.24) == pytest.approx(1, abs=0.01)


def gate_of(a, b, limit=LIMIT, fixed=False, **more):
    return GateOptions(max_drop=limit, fixed_prompts=fixed).decided(evaluation_of(a, b, **more)).gates[0]


def asked_for(gate, what):
    return int(re.search(rf"([\d,]+) {what}", gate.message.partition("holds, about")[2])[1].replace(",", ""))


def test_the_gate_asks_for_as_many_prompts_as_it_takes():
    def unchanged(prompts):
        return gate_of(np.ones((prompts, 1)), np.ones((prompts, 1)))

    needed = asked_for(unchanged(10), "such prompts")
    assert (unchanged(needed - 1).outcome, unchanged(needed).outcome) == ("undecided", "passed")


def test_on_fixed_prompts_the_gate_asks_for_as_many_samples_as_it_takes():
    def noisy(samples):
        a = np.tile([1, 0], (20, samples // 2))
        return gate_of(a, 1 - a, limit=0.1, fixed=True)

    needed = asked_for(noisy(4), "samples")
    assert (noisy(needed // 2).outcome, noisy(needed + 2).outcome) == ("undecided", "passed")


@pytest.mark.parametrize(("answered", "outcome"), [(0, "undecided"), (2, "undecided"), (50, "passed")])
def test_a_gate_does_not_pass_when_the_first_arm_hardly_ever_answers(answered, outcome):
    scores = np.full((100, 1), np.nan)
    scores[:answered] = 1
    gate = gate_of(scores, scores, finds_answers=True)
    assert gate.outcome == outcome and ("holds an answer" in gate.message) == (outcome == "undecided")


def test_copies_of_a_greedy_text_narrow_neither_interval():
    def study(samples):
        job = {"scorer": "regex:a", "temperature": 0, "max_new_tokens": 3, "samples": samples, "output": f"e{samples}"}
        logits = torch.randn(5, 5, generator=torch.Generator().manual_seed(0))
        (pair,) = cftokens.evaluate(["a", "b"] * 10, [toys.chain(logits=n * logits) for n in (1, 2)], **job).pairs
        return pair.ci, pair.ci_fixed, pair.cross.ci, pair.cross.ci_fixed

    assert study(1) == study(10)


def test_only_the_same_arm_twice_gets_an_interval_of_no_width():
    job = {"scorer": "regex:a", "max_new_tokens": 3, "samples": 4, "max_drop": 0}
    model = toys.chain()
    logits = model[0].table.weight.clone()
    logits[0] += 1  # after a stop token, so no text shows it
    same = cftokens.evaluate(["a", "b"], [model, model], output="same", **job)
    other = cftokens.evaluate(["a", "b"], [model, toys.chain(logits=logits)], output="other", **job)
    assert same.passed and same.pairs[0].cross.ci == same.pairs[0].ci_fixed == (0, 0)
    assert other.pairs[0].identical == 1 and not other.passed and other.pairs[0].cross.ci_fixed[0] < 0


def test_fixed_prompts_makes_the_gate_go_by_the_other_interval():
    model = toys.chain()
    job = {"scorer": "regex:a", "max_new_tokens": 3, "samples": 100, "max_drop": 0.1, "output": "e"}
    usual = cftokens.evaluate(["a", "b"], model, to_temperature=0.71, **job)
    fixed = cftokens.evaluate(["a", "b"], model, to_temperature=0.71, fixed_prompts=True, **job)
    assert usual.pairs == fixed.pairs and fixed.passed and not usual.passed


def test_a_kl_gate_is_undecided_on_a_few_tokens():
    job = {"scorer": "length", "max_new_tokens": 2, "samples": 1, "max_kl": 0.01, "output": "e"}
    (gate,) = cftokens.evaluate(["a", "b"] * 5, toys.chain(), to_temperature=0.701, **job).gates
    assert gate.outcome == "undecided" and "too few tokens" in gate.message


def test_a_second_scorer_is_refused(cli):
    assert "only once" in cli("eval - --models a b --scorer length --scorer=exact -o e", status=2).err


def test_a_file_on_which_no_gate_can_pass_is_told_before_any_text_is_made(monkeypatch):
    monkeypatch.setattr("cftokens.evaluation.study.fill", lambda *_: 1 / 0)
    prompts = [{"prompt": f"Question {number}", "answer": 1} for number in range(37)]
    models = [toys.scripted("1"), toys.scripted("2")]
    with pytest.warns(UserWarning, match="needs a `?max.drop`? of 0.1 or more"), pytest.raises(ZeroDivisionError):
        cftokens.evaluate(prompts, models, scorer="number", max_drop=0.05, output="study")
