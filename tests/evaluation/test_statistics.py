import numpy as np
import pytest
from scipy.special import expit

from cftokens.evaluation.intervals import Estimate
from cftokens.evaluation.ranking import clear_pairs, ranks
from cftokens.evaluation.statistics import error_curve, variance_ratio

TRIALS = 1000


def normal_study(rng, prompts, samples):
    """The true difference is 0.3 and the true variance ratio is 0.4."""
    level, gain = rng.normal(size=(2, prompts, 1))
    shared, own = rng.normal(size=(2, prompts, samples))
    return level + shared, level + 0.3 + gain + 0.6 * shared + 0.8 * own


def success_rates(rng, prompts):
    level, gain = rng.normal(size=(2, prompts, 1))
    return expit(2 * level), expit(2 * level + 0.3 + 1.5 * gain)


def binary_study(rng, prompts, samples):
    p, q = success_rates(rng, prompts)
    noise = rng.random((prompts, samples))
    return 1.0 * (noise < p), 1.0 * (noise < q)


def binary_truth():
    p, q = success_rates(np.random.default_rng(0), 1_000_000)
    gap = np.abs(q - p)
    return np.mean(q - p), np.mean(gap * (1 - gap)) / np.mean(p * (1 - p) + q * (1 - q))


TRUTH = {normal_study: (0.3, 0.4), binary_study: binary_truth()}
DESIGNS = [(normal_study, 8, 10), (normal_study, 50, 2), (binary_study, 40, 10), (binary_study, 200, 3)]


def studies(study, prompts, samples):
    rng = np.random.default_rng(1)
    return (study(rng, prompts, samples) for _ in range(TRIALS))


def mean_interval(values):
    """The t interval alone. tests/evaluation/test_gates.py is about the guard."""
    estimate = Estimate.of(np.asarray(values, dtype=float), span=0)
    return estimate.mean, estimate.interval()


def coverage(estimates, truth):
    return np.mean([low <= truth <= high for _, (low, high) in estimates])


@pytest.mark.parametrize("design", DESIGNS)
def test_the_interval_covers_the_true_difference(design):
    estimates = (mean_interval(b - a) for a, b in studies(*design))
    assert coverage(estimates, TRUTH[design[0]][0]) == pytest.approx(0.95, abs=0.025)


def test_an_unclustered_interval_does_not():
    estimates = (mean_interval((b - a).reshape(-1, 1)) for a, b in studies(binary_study, 40, 10))
    assert coverage(estimates, TRUTH[binary_study][0]) < 0.85


@pytest.mark.parametrize("design", [*DESIGNS, (normal_study, 1, 20)])
def test_the_interval_covers_the_true_variance_ratio(design):
    estimates = (variance_ratio(a, b) for a, b in studies(*design))
    assert coverage(estimates, TRUTH[design[0]][1]) == pytest.approx(0.95, abs=0.025)


def test_a_model_against_itself_has_a_variance_ratio_of_zero():
    a, _ = normal_study(np.random.default_rng(2), 20, 5)
    assert variance_ratio(a, a) == (0, (0, 0))


def test_pairing_different_samples_gives_a_ratio_of_one():
    a, b = binary_study(np.random.default_rng(3), 2000, 10)
    assert variance_ratio(a, np.roll(b, 1, axis=1))[0] == pytest.approx(1, abs=0.08)


def test_a_single_prompt_uses_its_samples_as_units():
    assert mean_interval([[1, 2, 3]]) == (2, pytest.approx((-0.4841, 4.4841), abs=1e-4))
    assert mean_interval([[5]]) == (5, None)


def test_the_ratio_is_undefined_without_variance_within_prompts():
    assert variance_ratio([[1], [0]], [[0], [0]]) == (None, None)
    assert variance_ratio(np.full((4, 3), 0.1), np.full((4, 3), 0.7)) == (None, None)


def test_one_varying_prompt_gives_a_ratio_but_no_interval():
    assert variance_ratio([[0, 1], [1, 1]], [[1, 0], [1, 1]]) == (2, None)


def test_the_interval_for_fixed_prompts_covers_their_own_difference():
    rng = np.random.default_rng(5)
    p, q = success_rates(rng, 40)
    noise = rng.random((2000, 40, 10))
    estimate = Estimate.of(1.0 * (noise < q) - (noise < p), span=0)
    is_covered = np.abs(estimate.mean - np.mean(q - p)) <= estimate.margin(fixed=True)
    assert is_covered.mean() == pytest.approx(0.95, abs=0.015)


def with_errors(mean):
    """An estimate that lies so many standard errors from 0."""
    return Estimate(mean, prompts=10**6, samples=1, between=10**6, within=10**6, span=0)


@pytest.mark.parametrize(
    ("errors", "clear", "expected_ranks"),
    [
        ((2.3, 2.1, 0), [], [1, 1, 1]),  # each would be clear alone, but three pairs need 2.39
        ((2.5, 2.1, 0), [(0, 1)], [2, 1, 1]),  # the two that are left need 2.24
        ((2.5, 2.3, -2), [(0, 1), (0, 2), (1, 2)], [3, 1, 2]),  # and the last one 1.96
    ],
)
def test_ranks_follow_holms_steps(errors, clear, expected_ranks):
    estimates = dict(zip([(0, 1), (0, 2), (1, 2)], map(with_errors, errors), strict=True))
    assert clear_pairs(estimates, 0.05) == set(clear)
    assert ranks(3, estimates, set(clear)) == expected_ranks


def test_the_error_curve_predicts_the_spread_of_repeated_studies():
    rng = np.random.default_rng(4)
    p, q = success_rates(rng, 100)
    noise = rng.random((100, 200))
    samples, coupled, independent = error_curve(noise < p, noise < q)[3]
    first, second = rng.random((2, 2000, 100, samples))

    def spread(noise_a, noise_b):
        return np.std((noise_b < q).mean(axis=(1, 2)) - (noise_a < p).mean(axis=(1, 2)))

    assert samples == 4
    assert coupled == pytest.approx(spread(first, first), rel=0.06)
    assert independent == pytest.approx(spread(first, second), rel=0.06)
