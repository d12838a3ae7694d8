"""Which answer the built-in scorers read, in a reply and in a file's cell."""

import pytest

from cftokens.base.errors import InputError
from cftokens.datasets.items import Item
from cftokens.scoring.scorers import answer_extractor, make_scorer


def score(spec, text, answer):
    item = Item(0, "?", answer)
    return make_scorer(spec, [item])(text, item)


@pytest.mark.parametrize("scorer", ["number", "math"])
@pytest.mark.parametrize("cell", ["#DIV/0!", "Err:502", "#N/A", "#NAME?", "#¡DIV/0!", "#ДЕЛ/0!", "Fehler:502"])
def test_a_spreadsheets_error_is_no_value(scorer, cell):
    with pytest.raises(InputError, match="spreadsheet's error"):
        score(scorer, "0", cell)


def test_a_spreadsheets_error_may_be_the_text_that_is_asked_for():
    with pytest.warns(UserWarning, match="looks like a spreadsheet's error"):
        assert score("exact", "#DIV/0!", "#DIV/0!") == 1


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        (r"The roots are $\boxed{4}$ and $\boxed{9}$.", "4, 9", 1),
        (r"The roots are $\boxed{9}$ and $\boxed{4}$.", r"So they are $\boxed{4}$ and $\boxed{9}$.", 1),
        (r"It is $\boxed{4}$ or $\boxed{9}$.", "9", 0),
        (r"The only root is $\boxed{9}$.", r"So the roots are $\boxed{4}$ and $\boxed{9}$.", 0),
        (r"First I get $\boxed{4}$. That forgot the second crate, so I count again and get $\boxed{9}$.", "9", 1),
        ("So $\\boxed{9}$.\n\nThe final answer is $\\boxed{9}$.", "9", 1),
        (r"\boxed{9}", r"It is $\boxed 9$.", 1),
    ],
)
def test_boxes_side_by_side_are_one_answer(reply, answer, right):
    assert score("math", reply, answer) == right


@pytest.mark.parametrize("reply", ["Ｂ", "（Ｂ）", "答案：Ｂ", "Ｂ．鉄", "The answer is 𝐁.", "Ⓑ"])
def test_a_letter_counts_in_any_width_and_style(reply):
    assert [letter for letter in ("A", "B", "Ｂ") if score("choice", reply, letter)] == ["B", "Ｂ"]


@pytest.mark.parametrize(
    "reply",
    [
        "50 kg of CO2",
        "50 litres of H2O.",
        "50 g of C6H12O6",
        r"50 kg of $\text{CO}_2$",
        "50m2",
        "50 units of PM2.5",
        "50 cases of COVID-19",
        "It costs Rs50",
        "2x25=50",
        r"2 \times 25 \approx50",
        "5e1",
    ],
)
def test_the_digits_of_a_name_are_no_number(reply):
    assert score("number", reply, 50) == 1


@pytest.mark.parametrize(
    ("scorer", "replies", "answer"),
    [
        ("number", ["It is $1,200.00", r"\boxed{1200}", "1.2e3"], "1200"),
        ("number", ["3/4", "0.750", "¾"], "0.75"),
        ("number", [r"\frac{2}{6}", "1/3"], "1/3"),
        ("number", ["No idea."], None),
        ("math", [r"\boxed{\frac{1}{2}}", r"The answer is $0.5$."], "0.5"),
        ("choice", ["(b)", "The answer is B."], "B"),
        ("exact", [" Paris\n", "<think>Rome?</think>Paris"], "Paris"),
        (r"regex:<(?P<answer>.+?)>", ["<a> or < b >"], "b"),
    ],
)
def test_equal_answers_are_extracted_as_one_text(scorer, replies, answer):
    assert {answer_extractor(scorer)(reply, Item(0, "?", "A")) for reply in replies} == {answer}


def test_a_number_of_any_size_can_be_extracted():
    assert answer_extractor("number")("9e999^99", Item(0, "?", 1))


@pytest.mark.parametrize("scorer", ["contains", "length", "regex:yes", len])
def test_some_scorers_extract_no_answer(scorer):
    assert answer_extractor(scorer) is None
