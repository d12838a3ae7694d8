"""Layouts that are easy to misread. The records are model-written, in the shapes of published benchmarks."""

import csv
import json
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from reading import read_prompts

import cftokens
from cftokens.base.errors import InputError
from cftokens.datasets.unused import refuse_doubtful

ROCKS = ["granite", "basalt", "chalk", "slate"]
QUESTION = "Which is softest?"
ASKED = f"{QUESTION}\nA. granite\nB. basalt\nC. chalk\nD. slate\nAnswer with the letter of the right option."
PASSAGE = "The ferry to Skerry leaves at dawn and carries nine sheep."


def saved(records, form):
    """The records as a source of that form. A table holds lists as pandas writes them."""
    if form == "list":
        return records
    if form == "arrow":
        return pyarrow.Table.from_pylist(records)
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "a.parquet")
    elif form == "jsonl":
        Path("a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    else:
        with Path("a.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, records[0], delimiter=";")
            writer.writeheader()
            writer.writerows(records)
    return f"a.{form}"


def said(prompts):
    try:
        refuse_doubtful(prompts.unused)
    except InputError as error:
        return error.message
    return prompts[0].doubt or ""


@pytest.mark.parametrize("form", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("columns", "answer"),
    [
        ("opa,opb,opc,opd", {"cop": "c"}),
        ("option_a,option_b,option_c,option_d", {"answer": "C"}),
        ("Option A,Option B,Option C,Option D", {"Correct Answer": "(C)"}),
        ("option1,option2,option3,option4", {"answer": "chalk"}),
        ("answer_a,answer_b,answer_c,answer_d", {"answer": "C"}),
        ("mc_answer1,mc_answer2,mc_answer3,mc_answer4", {"correct_answer_num": "3"}),
        ("option1,option2,option3,option4", {"Correct Answer Num": "3.0"}),
        ("ending0,ending1,ending2,ending3", {"label": 2}),
        ("A,B,C,D", {"answer": "chalk"}),
    ],
)
def test_options_in_columns_of_their_own_reach_the_model(columns, answer, form):
    record = {"question": QUESTION, **dict(zip(columns.split(","), ROCKS, strict=True)), **answer}
    (item,) = read_prompts(saved([record], form))
    assert (item.prompt, item.letter) == (ASKED, "C")


@pytest.mark.parametrize("label", ["({}) ", "{})", "{}. ", "{}: ", "[{}] "])
@pytest.mark.parametrize("names", ["ABCD", "abcd"])
def test_options_with_labels_of_their_own_are_lettered_once(label, names):
    options = [label.format(name) + rock for name, rock in zip(names, ROCKS, strict=True)]
    (item,) = read_prompts([{"question": QUESTION, "options": options, "answer": options[2]}])
    assert (item.prompt, item.letter) == (ASKED, "C")


@pytest.mark.parametrize("options", [["1.5", "2.5"], ["1:2", "2:1"], ["A. Lincoln", "J. Adams"]])
def test_what_only_looks_like_a_label_is_kept(options):
    (item,) = read_prompts([{"question": QUESTION, "options": options, "answer": "A"}])
    assert f"\nA. {options[0]}\nB. {options[1]}\n" in item.prompt


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(("golds", "reply"), [([[0], [2]], "C"), ([[0], [2, 3]], "C, D"), ([[1, 0, 0, 0]] * 2, "A")])
def test_an_example_whose_answer_lists_indices_is_answered_in_letters(golds, reply, form):
    records = [{"query": f"Q{n}", "choices": ROCKS, "gold": gold} for n, gold in enumerate(golds)]
    first, _ = read_prompts(saved(records, form), shots=1)
    assert first.shots[1] == {"role": "assistant", "content": reply}
    assert ("all the right options" in first.prompt) is ("," in reply)


@pytest.mark.parametrize("first", [0, 1])
def test_numbers_in_the_answers_mean_the_option_that_was_meant_or_raise_a_doubt(first):
    rng = random.Random(first)
    for _ in range(100):
        meant = [rng.randrange(4) for _ in range(rng.randint(1, 6))]
        options = {f"option{n}": rock for n, rock in enumerate(ROCKS, 1)}
        items = read_prompts([{"question": QUESTION, **options, "answer": at + first} for at in meant])
        assert [item.letter for item in items] == ["ABCD"[at] for at in meant] or "from 0 or from 1" in said(items)


@pytest.mark.parametrize("column", ["final_answer", "Final Answer", "expected_answer", "ground_truth", "short_answer"])
def test_a_short_answer_is_preferred_to_a_solution(column):
    record = {"question": "6 rows of 7?", "solution": "Forty-two, and none of the 6 is short.", column: "42"}
    assert read_prompts([record])[0].answer == "42"
    assert repr(column) in said(read_prompts([record | {"answer": "See the solution."}]))


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(("options", "lead"), [({}, ""), ({"template": "Q: {question}"}, "Q: ")])
def test_nested_turns_are_a_conversation(form, options, lead):
    turns = [[{"role": "system", "content": "S"}, {"role": "user", "content": "a"}], [{"role": "user", "content": "b"}]]
    (item,) = read_prompts(saved([{"id": "x", "question": turns}], form), **options)
    assert [message["content"] for message in item.prompt] == ["S", f"{lead}a"] and item.later == (f"{lead}b",)


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
def test_a_chats_last_reply_is_its_answer(form):
    chat = [{"role": "user", "content": "Smallest bird?"}, {"role": "assistant", "content": "Goldcrest"}]
    (item,) = read_prompts(saved([{"id": "x", "messages": chat}], form))
    assert (item.prompt, item.answer) == (chat[:1], "Goldcrest")
    (item,) = read_prompts(saved([{"messages": chat, "answer": "Wren"}], form))
    assert (item.prompt, item.answer) == (chat[:1], "Wren")


def with_tool(name, parameter):
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}}
    call = {"type": "function", "function": {"name": name, "arguments": {parameter: "Oban"}}}
    messages = [
        {"role": "user", "content": "Look it up."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Done."},
    ]
    return {"tools": [{"type": "function", "function": {"name": name, "parameters": schema}}], "messages": messages}


@pytest.mark.parametrize("form", ["parquet", "arrow", "exported"])
def test_parquets_padding_does_not_reach_the_model(form):
    records = [with_tool("tide", "port"), with_tool("rain", "town")]
    source = saved(saved(records, "arrow").to_pylist(), "jsonl") if form == "exported" else saved(records, form)
    padded, plain = read_prompts(source), read_prompts(records)
    assert [(item.prompt, item.chat) for item in padded] == [(item.prompt, item.chat) for item in plain]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.txt", "a.csv.gz"])
@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "git lfs pull"),
        ("../.git/annex/objects/7x/SHA256E-s12--ab.jsonl", "git annex get"),
    ],
)
def test_the_placeholder_of_a_large_file_is_refused(name, text, remedy):
    Path(name).write_text(text)
    with pytest.raises(InputError, match=remedy):
        read_prompts(name)


@pytest.mark.parametrize(
    "cells",
    [
        {"endings": ROCKS},
        {"mc1_targets": {"choices": ROCKS, "labels": [0, 0, 1, 0]}},
        {"distractor1": "basalt", "distractor2": "slate"},
        {"Incorrect Answer 1": "basalt"},
        {"image_1": {"bytes": b"PNG", "path": None}},
        {"function": [{"name": "tide", "parameters": {}}]},
    ],
)
def test_unused_options_tools_and_images_are_named(cells):
    assert repr(next(iter(cells))) in said(read_prompts([{"question": QUESTION, "answer": "chalk", **cells}]))


def test_ordinary_columns_raise_no_doubt():
    cells = {"subject": "geology", "level": 3, "url": "https://example.org/" + "a" * 200, "context_id": "c7"}
    prompts = read_prompts([{"question": QUESTION, "answer": "chalk", **cells}])
    assert not said(prompts) and [column.name for column in prompts.unused] == list(cells)


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("C, D", 1),
        ("DC is a city. The answer is CD.", 1),
        ("A is too hard, so \\boxed{D} and \\boxed{C}", 1),
        ("C. chalk\nD. slate", 1),
        ("C", 0),
        ("B, C and D", 0),
    ],
)
def test_a_reply_must_name_all_the_right_options_and_no_other(reply, score):
    record = {"question": QUESTION, "choices": ROCKS, "answer": [2, 3]}
    assert cftokens.scorer("choice")(reply, record) == score
