"""Each estimator's mean over every possible study of a toy model must be the figure that it stands for."""

import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest

from cftokens.base.errors import InputError, Notice
from cftokens.evaluation.metrics import SampleMetric, majority

#: The toy's answers with their chances. "7" is right, and None is a text without an answer.
TOY = {"7": 0.35, "8": 0.3, "9": 0.15, None: 0.2}


def vote(answers, score_of):
    counts = Counter(answer for answer in answers if answer is not None)
    winners = [answer for answer, count in counts.items() if count == max(counts.values())]
    return sum(map(score_of, winners)) / len(winners) if winners else 0


def expectation(samples, figure):
    draws = itertools.product(TOY, repeat=samples)
    return sum(math.prod(TOY[answer] for answer in answers) * figure(answers) for answers in draws)


def value_of(name, answers):
    answers = np.array([[answers]], dtype=object)
    return SampleMetric.named(name).values((answers == "7").astype(float), answers).item()


@pytest.mark.parametrize("k", [1, 2, 3, 4])
def test_the_estimators_are_unbiased(k):
    truths = {
        f"pass@{k}": 1 - 0.65**k,
        f"pass^{k}": 0.35**k,
        f"maj@{k}": expectation(k, lambda answers: vote(answers, lambda answer: answer == "7")),
    }
    for name, truth in truths.items():
        assert expectation(4, lambda answers, name=name: value_of(name, answers)) == pytest.approx(truth)

    # The usual shortcut, which puts the share of right samples into the formula, fails this.
    shortcut = expectation(4, lambda answers: (answers.count("7") / 4) ** k)
    assert k == 1 or shortcut != pytest.approx(truths[f"pass^{k}"], abs=0.01)


def test_a_majority_is_the_mean_of_the_votes_of_every_subset():
    chance = random.Random(0)
    for _ in range(60):
        score_of = {"a": 1, "b": chance.choice([0, 1]), "c": 0, "d": 0, "e": 0, None: 0}
        answers = chance.choices(list(score_of), [chance.random() ** 2 for _ in score_of], k=chance.randint(1, 9))
        k = chance.randint(1, len(answers))
        votes = [vote(subset, score_of.get) for subset in itertools.combinations(answers, k)]
        assert majority(answers, [score_of[one] for one in answers], k) == pytest.approx(np.mean(votes), abs=1e-12)


def test_a_majority_of_very_many_samples_is_exact():
    """All answers differ, so every vote is a tie of 100. The right answer is in half of them."""
    answers = list(map(str, range(200)))
    assert majority(answers, [1] + [0] * 199, 100) == pytest.approx(1 / 200)


def test_a_partial_score_does_not_pass():
    scores = np.array([[[0.9, 1, 0, 0]]])
    with pytest.warns(Notice, match="right if it scores 1 or more"):
        assert SampleMetric.named("PASS@2").values(scores, scores).item() == 0.5


@pytest.mark.parametrize("name", ["pass@k", "pass@0", "maj@", "pass^-1", "pass@1,4", "pass@1.5"])
def test_k_is_one_whole_number(name):
    with pytest.raises(InputError, match="needs one number of samples"):
        SampleMetric.named(name)
