import sys

import numpy as np
import pytest

from cftokens.core.errors import Error, InputError
from cftokens.study.prompts import Item
from cftokens.study.scorers import make_judge, make_scorer

ITEM = Item("q1", "Why?", "because", {"topic": "logic"})


def score(spec, text, answer=None):
    item = Item(0, "?", answer)
    return make_scorer(spec, [item])(text, item)


@pytest.mark.parametrize(
    ("spec", "text", "answer", "expected"),
    [
        ("exact", " Paris\n", "Paris", 1),
        ("exact", "paris", "Paris", 0),
        ("exact", "0", 0.0, 1),
        ("exact", "NYC", ["New York", "NYC"], 1),
        ("contains", "It is PARIS.", "Paris", 1),
        ("contains", "It is Rome.", "Paris", 0),
        ("length", "héllo", None, 5),
        ("regex:^(yes|no): ", "no: never", None, 1),
        ("regex:^(yes|no): ", "maybe", None, 0),
        (r"regex:<(?P<answer>\w+)>", "<a> or rather <b>", "b", 1),
        (r"regex:<(?P<answer>\w+)>", "<a> or rather <b>", "a", 0),
        ("number", "I do not know.", 0, 0),
        ("number", "18, or rather 19", 18, 0),
        ("number", "10000000000000001", 10**16, 0),
        ("choice", "A cat, I think.", "A", 0),
    ],
)
def test_built_in_scorers(spec, text, answer, expected):
    assert score(spec, text, answer) == expected


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("9 * 2 = $18.", "She sells 9 eggs at $2.\n#### 18"),
        ("A profit of $70,000.00!", "70000"),
        ("1234567", "1,234,567"),
        ("\\boxed{1{,}000}", 1000),
        ("It lost -$5", -5),
        ("x = −2.50", "-2.5"),
        ("16-3", 3),
        ("1,2,3", 3),
        ("about .5", 0.5),
        ("so...5", 5),
        ("3/4 of it", 0.75),
        ("0.00001", 1e-05),
        ("**25%**", "25"),
    ],
)
def test_number_reads_the_last_number(text, answer):
    assert score("number", text, answer) == 1
    assert score("number", text, 99) == 0


@pytest.mark.parametrize(
    "text",
    [
        "B",
        "b",
        "(B) Vitamin C",
        "**B**",
        "B. Unlike A and C, it floats.",
        "The answer is B, not C.",
        "Answer: A. No, the answer is (b).",
        "The answer is a metal, so B.",
        "A good guess is B, I think.",
        "\\boxed{B}",
    ],
)
def test_choice_finds_the_chosen_letter(text):
    assert [letter for letter in "ABCDI" if score("choice", text, letter)] == ["B"]


@pytest.mark.parametrize(
    ("spec", "answer", "message"),
    [
        ("exact", None, "Prompt 'bad' has no answer"),
        ("contains", " ", "Prompt 'bad' has no answer"),
        ("regex:(?P<answer>.)", [], "Prompt 'bad' has no answer"),
        ("exact", {"text": "a"}, "Prompt 'bad' .* needs text"),
        ("choice", 2, "Prompt 'bad' .* needs a letter"),
        ("number", "3,5", "Prompt 'bad' .* needs one number"),
        ("regex:(", "a", "not a regular expression"),
        ("regex:", "a", "no pattern"),
        ("exactly", "a", "no scorer called 'exactly'. Use exact, "),
        ("no_such_module:f", "a", "Cannot import no_such_module"),
        ("no/such/file.py:f", "a", "Cannot import no/such/file.py"),
        ("math:pi", "a", "math has no function 'pi'"),
    ],
)
def test_an_unusable_scorer_or_answer_is_refused_up_front(spec, answer, message):
    with pytest.raises(InputError, match=message):
        make_scorer(spec, [Item("good", "?", "A) 1"), Item("bad", "?", answer)])


@pytest.mark.parametrize("spec", ["word_scorer:words", "word_scorer.py:words"])
def test_a_function_is_loaded_from_the_current_folder(spec, tmp_path, monkeypatch):
    (tmp_path / "word_scorer.py").write_text("def words(text, record):\n    return len(text.split())\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert score(spec, "one two three") == 3


def test_a_function_gets_the_record_as_a_plain_dict():
    record = {"topic": "logic", "id": "q1", "prompt": "Why?", "answer": "because", "columns": {"topic": "logic"}}
    assert make_scorer(lambda *given: np.bool_(given == ("text", record)), [ITEM])("text", ITEM) == 1


@pytest.mark.parametrize("value", [None, "1", float("nan"), float("inf"), [1], np.ones(2), 10**400])
def test_a_bad_return_value_names_the_function_and_the_prompt(value):
    def grade(text, record):
        return value

    with pytest.raises(Error, match=r"grade returned .* for prompt 'q1'"):
        make_scorer(grade, [ITEM])("text", ITEM)


def test_an_exception_names_the_function_and_the_prompt():
    def grade(text, record):
        return record["missing"]

    with pytest.raises(Error, match=r"grade failed on prompt 'q1' \(KeyError: 'missing'\)"):
        make_scorer(grade, [ITEM])("text", ITEM)


def test_a_judge_is_reduced_to_its_sign():
    judge = make_judge(lambda a, b, record: (len(a) - len(b)) / 10)
    assert [judge("long", other, ITEM) for other in ("x", "same", "longer")] == [1, 0, -1]


def test_a_judge_may_not_return_a_bool_since_false_would_count_as_a_tie():
    with pytest.raises(Error, match="returned False"):
        make_judge(lambda a, b, record: a > b)("a", "b", ITEM)
