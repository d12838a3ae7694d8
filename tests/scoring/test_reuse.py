"""A stored score is used again only if its function would give it again."""

import functools
from pathlib import Path

import pytest
import toys

import cftokens
from cftokens.scoring.function_identity import identity_of

pytestmark = pytest.mark.filterwarnings("ignore::cftokens.base.errors.Notice")


def study(**options):
    prompts = [{"prompt": "a", "answer": 10**20}, {"prompt": "b", "answer": 1}]
    models = {"x": toys.chain(0), "y": toys.chain(1)}
    return cftokens.evaluate(prompts, models, samples=2, max_new_tokens=4, no_cross=True, output="e", **options)


def reads_points(text, record):
    return float(Path("points").read_text())


def test_without_a_version_every_command_scores_again():
    for points in (1, 0.5):
        Path("points").write_text(str(points))
        assert study(scorer=reads_points).models[0].mean == points


def test_a_version_does_not_cover_an_edit_to_the_source_file():
    for points in (1, 0.5):
        source = f"def points(): return {points}\ndef score(text, record): return points()\nscore.version = 1"
        Path("mine.py").write_text(source)
        assert study(scorer="mine.py:score").models[0].mean == points


def test_nor_does_it_cover_the_values_that_a_function_was_made_with():
    class Scorer:
        version = 1

        def __init__(self, word):
            self.word = word

        def __call__(self, text, record):
            return self.word in text

    def closure(word):
        return lambda text, record: word in text

    for make in (Scorer, closure, lambda word: functools.partial(reads_points, word)):
        assert identity_of(make("a")) == identity_of(make("a")) != identity_of(make("b"))


def test_two_functions_on_one_line_do_not_share_scores():
    scorer, judge = (lambda *_: 1), (lambda *_: -1)
    result = study(scorer=scorer, judge=judge, metric=lambda *_: 0.5)
    assert (result.models[0].mean, result.metrics["<lambda>"].models[0].mean) == (1, 0.5)


@pytest.mark.parametrize(("gate", "scored_again"), [({}, 0), ({"max_drop": 0.1}, 2)])
def test_an_interrupted_command_is_resumed_unless_it_is_a_gate(gate, scored_again):
    calls = []

    def scorer(text, record):
        calls.append(text)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return 1

    with pytest.raises(KeyboardInterrupt):
        study(scorer=scorer, **gate)
    study(scorer=scorer, **gate)
    with_resume = len(calls) - 1
    study(scorer=scorer, **gate)
    whole = len(calls) - 1 - with_resume
    assert whole > 2 and with_resume == whole + scored_again


def test_reuse_is_counted_and_rescore_replaces_what_was_stored():
    state = {"sign": 1}
    calls = []

    def scorer(text, record):
        calls.append("score")
        return state["sign"]

    def judge(a, b, record):
        calls.append("verdict")
        return state["sign"]

    scorer.version = judge.version = 1
    first = study(scorer=scorer, judge=judge)
    made = len(calls)
    state["sign"] = -1
    told = f"Reused {calls.count('score')} scores and {calls.count('verdict')} verdicts.* `rescore`"
    with pytest.warns(UserWarning, match=told):
        assert study(scorer=scorer, judge=judge).models[0].mean == 1
    for rescore in (True, False):
        later = study(scorer=scorer, judge=judge, rescore=rescore)
        assert (later.models[0].mean, len(calls)) == (-1, 2 * made)
        assert later.pairs[0].judge.win == first.pairs[0].judge.loss > 0
    with pytest.warns(UserWarning, match="Name their judge again"):
        assert study(scorer=scorer, rescore=True).pairs[0].judge is None
