import csv
import io
import json

import numpy as np
import pytest
from made_up import evaluation_of as evaluate

from cftokens.evaluation.estimators import Likelihoods
from cftokens.evaluation.results import Example
from cftokens.report.plot import error_plot
from cftokens.report.sheet import csv_bytes

NOISE, OTHER_NOISE = np.random.default_rng(0).random((2, 60, 8))


def test_a_model_ties_with_itself_and_loses_to_a_better_one():
    evaluation = evaluate(NOISE < 0.5, NOISE < 0.5, NOISE < 0.7)
    same, better, _ = evaluation.pairs
    assert [model.rank for model in evaluation.models] == [2, 2, 1]
    assert (same.difference, same.identical, same.most_different) == (0, 1, ())
    assert same.ci == pytest.approx((-0.0615, 0.0615), abs=1e-4)  # 60 prompts agree, but others might not
    assert same.ci_fixed == pytest.approx((-0.0077, 0.0077), abs=1e-4)
    assert (better.a, better.b, len(better.most_different)) == ("a", "c", 5)
    assert 0 < better.ci[0] < 0.2 < better.ci[1]
    assert better.identical == pytest.approx(1 - better.difference)
    assert better.samples_saved == 1 - better.variance_ratio


def test_an_example_shows_the_sample_that_differs_the_same_way_as_the_means():
    [pair] = evaluate([[0, 0, 0], [5, 0, 0], [2, 2, 2]], [[0, 0, 0], [0, 4, 4], [0, 0, 0]]).pairs
    assert pair.most_different == (
        Example("p2", "Prompt 2", 2, 0, 0, "2", "0", "gold 2"),
        Example("p1", "Prompt 1", 5 / 3, 8 / 3, 1, "0", "4", "gold 1"),
    )


def test_the_judge_reports_the_rates_of_b():
    [pair] = evaluate([[0, 0], [1, 1]], [[1, 1], [1, 0]], verdicts={(0, 1): np.array([[1, 1], [0, -1]])}).pairs
    assert (pair.judge.win, pair.judge.tie, pair.judge.loss) == (0.5, 0.25, 0.25)
    assert pair.judge.ci == (-1, 1)


def test_without_a_scorer_the_judge_ranks_the_arms():
    short, long = 10 + NOISE, 90 + NOISE
    evaluation = evaluate(short, long, verdicts={(0, 1): -1.0 * (NOISE < 0.8)}, ranked_by="judge")
    assert [model.rank for model in evaluation.models] == [1, 2]
    assert evaluation.models[0].win_rate == pytest.approx(0.9, abs=0.02)
    assert evaluation.pairs[0].most_different[0].winner == "a"


def test_a_rank_takes_its_direction_from_the_estimate_that_is_clear():
    a = np.tile([1.0, 0], (200, 2))
    b = a.copy()
    b[0, 1] = 1  # one lucky sample puts its mean ahead
    weights = np.stack([np.where(scores, -0.15, 0.15) for scores in (a, b)])
    ones = np.ones(a.shape)
    evaluation = evaluate(a, b, likelihoods={1: Likelihoods(weights, None, None, ones, ones, 0)})
    (pair,) = evaluation.pairs
    assert pair.difference > 0 > pair.cross.ci[1] and pair.clear
    assert [model.rank for model in evaluation.models] == [1, 2]


def test_intervals_of_a_right_or_wrong_score_stay_in_its_range_and_have_a_width():
    evaluation = evaluate([[1, 1], [0, 0], [1, 0]], [[1, 1], [1, 1], [1, 1]], [[0, 0], [0, 0], [0, 0]])
    assert all(0 <= model.ci[0] < model.ci[1] <= 1 for model in evaluation.models)
    assert all(-1 <= pair.ci[0] < pair.ci[1] <= 1 for pair in evaluation.pairs)


def test_twenty_arms_are_plotted_against_the_first():
    evaluation = evaluate(*(NOISE[:4] < n / 21 for n in range(1, 21)), names=map(str, range(20)))
    assert [(pair.a, pair.b) for pair in evaluation.shown_pairs] == [("0", str(n)) for n in range(1, 20)]
    assert len(evaluation.pairs) == 190


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (NOISE < 0.5, NOISE < 0.6, "times as many samples"),
        (NOISE < 0.5, OTHER_NOISE < 0.6, "saved no measurable number"),
        (NOISE < 0.5, np.ones_like(NOISE), "saved no measurable number"),
        (NOISE < 0.5, NOISE > 0.6, "would need only 5"),
        (NOISE, NOISE, "their difference never did"),
        ([[1]], [[0]], "cannot be measured: that takes 2 samples"),
        ([[1, 1]], [[0, 0]], "cannot be measured: too few scores varied"),
        ([[1, 0]], [[0, 0]], "cannot be measured: too few scores varied"),
    ],
)
def test_the_verdict_is_plain_and_the_result_is_strict_json(a, b, words):
    data = evaluate(a, b).to_dict()
    assert words in data["pairs"][0]["verdict"]
    assert data["format"] == 1
    assert json.loads(json.dumps(data, allow_nan=False)) == data


def sheet_rows(header, rows):
    text = csv_bytes(header, rows).decode("utf-8-sig")
    return list(csv.reader(io.StringIO(text, newline=""), quoting=csv.QUOTE_NONNUMERIC))


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+2", "@SUM(A1)", " =1", "\t1", "\r=1", "＝1"])
def test_a_sheet_neutralises_formulas(text):
    assert sheet_rows([text], [[text]]) == [[f"'{text}"], [f"'{text}"]]


def test_a_sheet_keeps_numbers_and_ordinary_text():
    row = [-1, np.float64(-0.5), None, float("nan"), 'café; "a",\n=b']
    assert sheet_rows("abcde", [row])[1] == [-1, -0.5, "", "", 'café; "a",\n=b']
    assert csv_bytes(["a"], []).startswith(b"\xef\xbb\xbf")


def test_a_sheet_shortens_text_that_would_overflow_a_cell():
    assert sheet_rows(["a"], [["🙂" * 20_000]])[1] == ["🙂" * 16_000 + "…"]


def test_the_plot_treats_names_as_plain_text():
    evaluation = evaluate(NOISE < 0.5, NOISE < 0.6, names=["$\\broken{$", "b"])
    svg = error_plot(evaluation, "svg").decode()
    assert all(words in svg for words in ("$\\broken{$", "Shared noise", "Independent runs"))
    assert error_plot(evaluation, "png").startswith(b"\x89PNG")


def test_the_plot_says_why_it_has_no_curve():
    assert b"cannot be measured" in error_plot(evaluate([[1]], [[0]]), "svg")
