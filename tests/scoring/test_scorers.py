import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest

import cftokens
from cftokens.base.errors import Error, InputError
from cftokens.datasets.items import Item
from cftokens.scoring.scorers import make_judge, make_scorer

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
    record = {
        "topic": "logic",
        "id": "q1",
        "prompt": "Why?",
        "answer": "because",
        "columns": {"topic": "logic"},
        "reply": "text",
    }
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


CASES = [json.loads(line) for line in (Path(__file__).parents[1] / "fixtures/scorers.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["output"][:30])
def test_outputs_are_read_as_a_person_reads_them(case):
    assert cftokens.scorer(case["scorer"])(case["output"], {"answer": case["answer"]}) == case["right"]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Answer: 3 boxes of 8 make 24.", 24),
        ("Answer: She has 9 eggs.\nShe earns 9 * 2 = 18.", 18),
        ("Answer: 16 - 3 = 13 eggs.\nSo she earns 26.", 26),
        ("5 + 7 = 12\n**Answer:** 12 apples in 3 bags", 12),
        ("Answer: 42\n\nThat is 6 times 7.", 42),
        ("The answer is 5 + 2 = 7.", 7),
        ("The answer is 5. No, wait: the answer is 6, as 2 checks show.", 6),
        ("The answer is not 5. It is 8.", 8),
        ("The final answer is:\n$1,250 for 2 days", 1250),
        ("#### 1. Add them\n3 + 4 = 7", 7),
        ("#### Step 2\n3 + 4 = 7", 7),
        ("Question: Bo has 5 and buys 2.\nHe has 7.\n\nQ: Al has 9.", 7),
        ("The answer is 4 in each.\nSo 4 * 3 = <<4*3=12>>12\nA: 12", 12),
        ("\\boxed{x = -3}", -3),
        ("\\boxed{2\\frac{1}{4}}", "9/4"),
        ("\\boxed{\\dfrac{1}{2}}", 0.5),
        ("\\boxed{\\$1\\,200}", 1200),
        ("\\boxed{90^\\circ}", 90),
        ("\\boxed{50\\%}", 50),
        ("about ¾ of it", 0.75),
        ("It is 25 cm².", 25),
        ("It is 2^5", 32),
        ("3.2 × 10⁻³", 0.0032),
        ("So x_1 = 4, for H_2", 4),
        ("答案是４２，共3步。", 42),
        ("คำตอบคือ-5", -5),
        ("\\boxed{2\\sqrt{3}}", "2 \\sqrt 3"),
        ("It is 9", "Add them. So $\\boxed{9}$ for 2."),
        ("[THINK]It is 4.[/THINK]5", 5),
        ("Let's break it down.\n\n**Problem:** Jo has 16 eggs.\n\n**Solution:** 16 - 7 = 9.", 9),
        ("Given: 16 eggs\nQuestion: how many are left?\nThe answer is 9.\nQuestion: Bo has 5.\nThe answer is 5.", 9),
        ("9 * 2 = 18\n#### 18\n\nTom has 2 apples and buys 2. How many has he?\n\n2 + 2 = 4\n#### 4", 18),
        ("The answer is 5.\n\nWait, is that right? No: the answer is 6.", 6),
        ("Answer:\n\nCalculate the eggs: 16 - 7 = 9.", 9),
        ("**Answer:** Let us see.\n\nHow many are left?\n16 - 7 = 9", 9),
        ("Answer: She has 16 eggs at first.\n\nCalculate the rest: 16 - 7 = 9", 9),
        ("Answer: 9\n\nHow many has Bo?\nAnswer: 4", 9),
        ("It is 7.\nUser: And 3 more?", 7),
        ("It is 7. Question: And 3 more?", 7),
        ("Answer: She makes $18.\n\nExplanation: she has 16 eggs and uses 7.", 18),
        ("Answer: 18 dollars (9 eggs at $2)", 18),
        ("Answer: $18 per day at the market.\nShe sells 9 eggs.", 18),
        ("The final answer is:\n\n\\[\n18\n\\]\n\nThis holds for all 7 days.", 18),
        ('{"answer": 18, "confidence": 0.9}', 18),
        ("<answer>18</answer>\nThat took 2 steps.", 18),
        ("The answer is found by adding 3 and 15, which gives 18.", 18),
    ],
)
def test_number_finds_what_is_declared(text, answer):
    assert score("number", text, answer) == 1
    assert score("number", text, 99) == 0


@pytest.mark.parametrize(("text", "answer"), [("It is 7π.", 7), ("It is \\sqrt{5}.", 5), ("<think>It is 5", 5)])
def test_a_part_of_an_answer_or_of_a_thought_is_no_answer(text, answer):
    assert score("number", text, answer) == 0


@pytest.mark.parametrize(
    "text",
    [
        "Answer: I think B",
        "The correct option is **B**. A is too small.",
        "A is wrong. B is correct, and C is odd.",
        "I would choose B over A here.",
        "\\boxed{\\text{(B)}}",
        "A. Wood\nB. Iron\nC. Clay\nSo it is B.",
        "The answer is B, and A is a trap.",
        "答案是B，不是A",
        "正解はBです",
        "B. Paris. Neither A nor C is correct.",
        "B. Paris\n\nThe other choice is A, which is wrong.",
        "Correct option: B. Option A is wrong",
        "The correct answer to this multiple choice question is B. Option A is wrong.",
        '{"answer": "B", "why": "A is wrong"}',
        "B\n\nWhich is a metal?\nA. Iron\nB. Wood\nAnswer: A",
        "At 20°C it is B",
    ],
)
def test_choice_finds_what_is_declared(text):
    assert [letter for letter in "ABCDI" if score("choice", text, letter)] == ["B"]


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [
        ("So $\\boxed{\\frac{\\sqrt{2}}{2}}$ in 2 steps.", "\\frac{1}{\\sqrt{2}}", 1),
        ("\\boxed{5}", "\\sqrt{5}", 0),
        ("\\boxed{(x+1)^2}\n\nProblem: \\boxed{3}", "It is $\\boxed{x^2+2x+1}$.", 1),
        ("The answer is $0.5$.", "\\frac12", 1),
        ("No idea.", "1", 0),
        ("#### Step 1: Add\n3 + 15 = 18\nThe answer is 18.", "18", 1),
        ("So $\\boxed{18}$.\n\nFind $x$ if $2x = 8$.\n\n$\\boxed{4}$", "18", 1),
    ],
)
def test_math_compares_expressions(text, answer, right):
    assert score("math", text, answer) == right


def test_no_text_breaks_a_scorer():
    chance = random.Random(0)
    pieces = [
        "\\boxed{",
        "}",
        "\\frac",
        "{",
        "0",
        "12",
        ".",
        "/",
        "^",
        "-",
        "e",
        "####",
        "Answer:",
        " ",
        "\n",
        "A",
        "½",
        "²",
    ]
    texts = ["".join(chance.choices(pieces, k=12)) for _ in range(1500)] + ["9" * 9000, "\\boxed{" * 900, "1 " * 9000]
    assert {score(name, text, answer) for text in texts for name, answer in (("number", 12), ("choice", "A"))} == {0, 1}
