"""Nothing that may belong to a prompt is left out in silence."""

import re
import shlex
from pathlib import Path

import orjson
import pytest
from reading import read_prompts

import cftokens

PASSAGE = "The ferry leaves at dawn with nine sheep."
LONG = "The ferry crosses the sound twice a day in summer, and once in winter, unless the wind is from the west. " * 2


@pytest.mark.parametrize("column", ["context", "Passage", "flores_passage", "story"])
@pytest.mark.parametrize("cell", [PASSAGE, [PASSAGE]])
def test_a_passage_goes_before_the_question(column, cell):
    record = {"context_condition": "ambig", column: cell, "question": "How many?"}
    assert read_prompts([record])[0].prompt == f"{PASSAGE}\n\nHow many?"
    assert read_prompts([record], prompt_column="question")[0].prompt == "How many?"
    assert read_prompts([record | {"question": f"{PASSAGE} How many?"}])[0].prompt == f"{PASSAGE} How many?"


@pytest.mark.parametrize(
    "more",
    [
        {"background": PASSAGE},
        {"code": "def ferry(n): return n"},
        {"timetable": LONG},
        {"context": {"lines": [PASSAGE]}},
    ],
)
def test_a_doubtful_column_is_refused_with_two_commands_that_both_work(cli, more):
    Path("task.jsonl").write_bytes(orjson.dumps({"question": "How many?", "choices": ["nine", "two"], **more}))
    line = "run task.jsonl --model a --max-new-tokens 1 -o"
    refusal = cli(line, "refused.jsonl", status=2).err
    remedies = re.findall(r"add (.*?) (?:to the command|instead)\.", refusal)
    for name, remedy in zip(("with.jsonl", "without.jsonl"), remedies, strict=True):
        cli(line, name, *shlex.split(remedy))
        text = next(cftokens.read_run(name)).prompt.text
        assert "B. two" in text and ("ferry" in text) == (name == "with.jsonl")


def test_explanations_sources_and_tags_are_left_alone(folders):
    others = dict.fromkeys(["explanation", "source", "solution_context", "notes", "code", "tests"], LONG)
    others |= {"context_condition": "ambig", "tags": ["sea", "boats", "sheep"], "kwargs": [{"about": LONG}]}
    cftokens.run([{"question": "How many?", **others}], folders["a"], output="run.jsonl", max_new_tokens=1)
    assert next(cftokens.read_run("run.jsonl")).prompt.text == "How many?"


def test_no_option_that_is_given_twice_is_dropped(cli):
    assert "--steer can be given only once" in cli("generate Hi --model a --steer x --steer=y", status=2).err
    assert "only once" in cli("generate Hi -o a.json --output b.json", status=2).err
    cli("generate Hi --model a --max-new-tokens 2 --stop x --stop y --system --system")


def test_the_answer_of_a_file_for_reinforcement_learning_is_found():
    record = {"prompt": [{"role": "user", "content": "How many?"}], "reward_model": {"ground_truth": "9"}}
    assert read_prompts([record])[0].answer == "9"


@pytest.mark.parametrize("cell", ["TRUE", "no", "12", True])
def test_a_flag_or_a_number_is_no_passage(cell):
    assert read_prompts([{"question": "How many?", "false_premise": cell}])[0].prompt == "How many?"


def test_an_ideal_answer_and_a_list_of_correct_options_are_found():
    asked = {"input": [{"role": "user", "content": "Which?"}], "ideal": "[B]"}
    assert read_prompts([asked])[0].answer == "[B]" and cftokens.scorer("choice")("B", {"answer": "[B]"}) == 1
    several = {"question": "Which?", "options": ["one", "two", "three"], "correct_options": ["A", "C"]}
    assert read_prompts([several])[0].letter == "A, C"
