"""A right answer scores 1 and a wrong one 0, or else the file is refused before a model loads."""

import random
from decimal import Decimal

import pytest
import toys
from reading import read_prompts

import cftokens
from cftokens.scoring.scorers import answer_extractor, make_scorer
from cftokens.scoring.trial import try_scorer


def score(scorer, reply, answer):
    return cftokens.scorer(scorer)(reply, {"answer": answer})


def spellings(value):
    digits, exponent = value.scaleb(-value.adjusted()), value.adjusted()
    yield from (f"{value:f}", f"{digits}e{exponent:+03}", rf"{digits} \times 10^{{{exponent}}}")
    yield rf"{digits}\cdot 10^{{{exponent}}}"
    if 3 <= exponent < 12:
        yield f"{value:,f}"
    if -6 < exponent < 0:
        yield r"\frac{{{}}}{{{}}}".format(*value.as_integer_ratio())


@pytest.mark.parametrize("scorer", ["number", "math"])
def test_every_spelling_of_a_number_is_that_number_and_no_other(scorer):
    chance = random.Random(0)
    for _ in range(80):
        digits, exponent = chance.choice([1, -1]) * chance.randrange(101, 990), chance.randrange(-25, 25)
        value = Decimal(digits).scaleb(exponent)
        answer, right = (chance.choice(list(spellings(value))) for _ in range(2))
        wrong = chance.choice(
            list(spellings(chance.choice([Decimal(digits + 1).scaleb(exponent), -value, value * 10])))
        )
        scores = [score(scorer, rf"So it is $\boxed{{{reply}}}$.", answer) for reply in (right, wrong, "0")]
        assert scores == [1, 0, 0], (answer, right, wrong)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("18", ["It is 18.", "$18.00", "3-18", "(18)"], ["180", "118", "18.5", "0.18", "-18", "18,000", "18/5"]),
        ("no", ["No.", "no, never"], ["I know.", "not yet"]),
        ("No", ["No, though yes is tempting.", "Yes? The answer is no."], ["Yes, and no exception applies."]),
        (True, ["Yes, it is.", "No factor exists, so true."], ["No, that is not true.", "It is not true.", "No idea"]),
        ("FALSE", ["No.", "That is not true.", "The answer is no."], ["Yes.", "There is no telling."]),
        ("9 (apples)", ["There are 9.", "9 apples"], ["19 (apples)", "Apples."]),
        ("54\u00a0Mbit/s", ["54 Mbit/s."], ["154 Mbit/s"]),
        ("James I", ["James **I**."], ["James II"]),
        ('"Fix You"', ["“Fix You.”"], ["Fix Me"]),
        ("cat", ["A cat.", "Cats.", "猫 cat"], ["scat"]),
        ("Géo", ["GE\u0301O"], ["Geo"]),
        ('["Paris", "City of Light"]', ["In Paris."], ["In Lyon."]),
    ],
)
def test_contains_finds_the_answer_and_no_longer_one(answer, right, wrong):
    assert [reply for reply in right + wrong if score("contains", reply, answer)] == right


@pytest.mark.parametrize("scorer", ["exact", "contains"])
@pytest.mark.parametrize(
    ("options", "answer", "right", "wrong"),
    [
        ("A. Venus\nB. Mars", "B. Mars", "B", "A"),
        ("1) Venus\n2) Mars", "Mars", "2", "1"),
        ("1. 2\n2. 3", "3", "3", "2"),
    ],
)
def test_the_label_of_an_option_that_the_prompt_lists_counts(scorer, options, answer, right, wrong):
    items = read_prompts([{"prompt": f"Which?\n{options}", "answer": answer}])
    assert [make_scorer(scorer, items)(reply, items[0]) for reply in (right, wrong)] == [1, 0]


@pytest.mark.parametrize("answer", [True, "TRUE", "yes"])
def test_exact_takes_yes_for_true(answer):
    assert [score("exact", reply, answer) for reply in ("Yes", "true", "No", "False", "Yes or no")] == [1, 1, 0, 0, 0]


def test_a_pattern_reads_only_the_reply():
    assert score("regex:Paris", "<think>Paris? No.</think>It is Lyon.", "") == 0
    assert score(r"regex:is (?P<answer>\w+)", "<think>It is Paris.</think>Lyon.", "Paris") == 0


def test_equal_answers_get_one_spelling_so_that_their_votes_count_together():
    (item,) = read_prompts([{"prompt": "?", "answer": "1"}])
    written = [r"\frac{\sqrt{2}}{2}", r"\frac{1}{\sqrt{2}}", r"x=\frac{\sqrt{2}}{2}"]
    assert {answer_extractor("math")(rf"\boxed{{{one}}}", item) for one in written} == {"sqrt(2)/2"}


@pytest.mark.parametrize(
    ("scorer", "answers", "shown"),
    [
        ("contains", ["A", "B"], "1 to the wrong reply"),
        ("contains", ["entailment", "not_entailment"] * 10, "1 to the wrong reply"),
        ("contains", ["Paris; City of Light", "Rome; Roma"], "0 to the right reply"),
        ("exact", ["Paris|paris", "Rome|Roma"], "0 to the right reply"),
        ("contains", ["18 dollars", "3 km"], "0 to the right reply"),
        ("contains", ["Yes. " + "A goat weighs less than a rower does. " * 5] * 2, "0 to the right reply"),
    ],
)
def test_a_scorer_that_misjudges_the_files_own_answers_is_refused(scorer, answers, shown):
    prompts = [{"prompt": f"Question {number}", "answer": answer} for number, answer in enumerate(answers)]
    with pytest.raises(cftokens.InputError, match=f"misjudges.*{shown}"):
        cftokens.evaluate(prompts, [toys.scripted("A"), toys.scripted("B")], scorer=scorer, output="study")


@pytest.mark.parametrize("scorer", ["exact", "contains", "number", "math"])
def test_an_ordinary_file_passes_the_trial(scorer):
    items = read_prompts([{"prompt": f"Question {n}", "answer": n} for n in (1, 10, 100, 18, 180, -18, 0.5, 50, 0)])
    try_scorer(scorer, items)
    assert all(make_scorer(scorer, items)(item.answer_text, item) for item in items)


@pytest.mark.parametrize("answer", [["A", "C"], [0, 2], "A, C", "AC", "['A', 'C']", ["iron", "tin"]])
def test_several_right_options_in_any_form(answer):
    (item,) = read_prompts([{"question": "Metals?", "options": ["iron", "glass", "tin", "wool"], "answer": answer}])
    assert item.letter == "A, C"


def test_an_empty_answer_does_not_hide_the_label():
    (item,) = read_prompts([{"question": "Which?", "options": ["iron", "tin"], "label": "B", "answer": None}])
    assert item.letter == "B"


def test_target_scores_say_which_option_is_right():
    (item,) = read_prompts(
        [{"input": "Could it?", "target_scores": {"No": 0, "Yes": 1}, "target": "Yes. It is light."}]
    )
    assert item.letter == "B" and "A. No\nB. Yes" in item.prompt


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"choices": ["iron", "glass", "tin"], "answer": 2}, "from 0 or from 1"),
        ({"answer": "A", "final_answer": "B"}, "could each be the answer"),
    ],
)
def test_answers_that_cannot_be_known_are_refused_by_whatever_needs_them(record, cause):
    items = read_prompts([{"question": "Which?", **record}])
    for scorer in ("choice", "exact"):
        with pytest.raises(cftokens.InputError, match=cause):
            make_scorer(scorer, items)
    assert make_scorer("length", items)("four", items[0]) == 4
