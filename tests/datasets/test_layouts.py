"""Benchmarks' layouts, and files as people have them. The records are model-written, in the published shapes."""

import gzip
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from reading import read_prompts

import cftokens
from cftokens.base.errors import InputError
from cftokens.datasets import prompt_files
from cftokens.datasets.items import filled_prefill
from cftokens.scoring.scorers import make_scorer

FILES = Path(__file__).parents[1] / "fixtures/prompt-files"
PLANETS = ["Venus", "Pluto", "Mars", "Io"]
ASKED = "Which planet is red?\nA. Venus\nB. Pluto\nC. Mars\nD. Io\nAnswer with the letter of the right option."
RIVER = [{"role": "user", "content": "Name a river."}]
QUESTION = "Which planet is red?"


def written(name, *records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


@pytest.mark.parametrize(
    ("name", "prompts"),
    [
        ("prose.txt", (FILES / "prose.txt").read_text().splitlines()),
        ("joined-with-cat.csv", ["a", "b"]),
        ("prompts.jsonl.gz", ["Name a river."]),
        ("wrapped.json", ["a", "b"]),
        ("nested-examples.json", ["Is 4 even?", "Is 5 even?"]),
        ("openai-batch.jsonl", [RIVER]),
        ("sharegpt.json", [RIVER]),
        ("options-left-out.jsonl", [ASKED]),
        ("index-answer.jsonl", [ASKED]),
    ],
)
def test_files_open_with_no_flags(name, prompts):
    assert [item.prompt for item in read_prompts(FILES / name)] == prompts


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("stray-quotes.tsv", "line 2: a double quote joins 3 lines"),
        ("prompts.yaml", "in the YAML format"),
        ("headerless.csv", "`columns` question,A,B,C,D,answer"),
        ("headerless-multiline.csv", "`columns` question,A,B,C,D,answer"),
    ],
)
def test_what_is_in_doubt_is_refused_with_the_remedy(name, message):
    with pytest.raises(InputError, match=message):
        read_prompts(FILES / name)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.xlsx", b"PK\x03\x04\0\0", "xlsx format"),
        ("a.zip", b"PK\x03\x04\0\0", "zip format"),
        ("a.txt", b"{\\rtf1 Hello}", "RTF format"),
        ("a.jsonl.gz", gzip.compress(b"Hello" * 99, mtime=0)[:-9], "damaged gzip"),
        ("a.parquet", b"PAR1 no more", "damaged Parquet"),
        ("a.json", b'{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "'train', 'test' could each"),
    ],
)
def test_other_formats_are_named(name, data, message):
    Path(name).write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_prompts(name)


def test_a_guessed_code_page_is_shown():
    with pytest.warns(UserWarning, match="read as Windows-1252. Line 1 .*Caf"):
        read_prompts(FILES / "one-bad-byte.txt")


def test_a_headerless_table_takes_its_columns():
    first, _ = read_prompts(FILES / "headerless.csv", columns="question,A,B,C,D,answer")
    assert (first.prompt, first.letter) == (ASKED, "C")
    assert len(read_prompts(FILES / "headerless-multiline.csv", columns="question,A,B,C,D,answer")) == 2
    with pytest.raises(InputError, match=r"names 2 columns, .* has 6 cells"):
        read_prompts(FILES / "headerless-multiline.csv", columns="question,answer")


@pytest.mark.parametrize(
    "record",
    [
        {"question": QUESTION, "subject": "sky", "choices": PLANETS, "answer": [0, 0, 1, 0]},
        {"question_id": 70, "question": QUESTION, "options": PLANETS, "answer": "C", "answer_index": 2},
        {"id": "x", "question": QUESTION, "choices": {"text": PLANETS, "label": list("1234")}, "answerKey": "3"},
        {
            "question": {
                "stem": QUESTION,
                "choices": [{"text": text, "label": label} for text, label in zip(PLANETS, "ABCD", strict=True)],
            },
            "answerKey": "C",
        },
        {"question": QUESTION, "choices": str(PLANETS), "answer": "Mars"},
    ],
)
@pytest.mark.parametrize("form", ["jsonl", "gz", "parquet", "table"])
def test_options_are_lettered_and_the_answer_is_a_letter(record, form):
    table = pyarrow.Table.from_pylist([record, record | {"id": "y"}])
    Path("gz").write_bytes(gzip.compress(Path(written("jsonl", record, record | {"id": "y"})).read_bytes()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), "parquet")
    item = read_prompts(table.slice(0, 1) if form == "table" else form)[0]
    assert item.prompt == ASKED and make_scorer("choice", [item])("C.", item) == 1
    assert cftokens.scorer("choice")("C.", item.fields | {"answer": item.answer}) == 1


@pytest.mark.parametrize(
    ("record", "prompt", "answer", "id"),
    [
        ({"question": "Q", "answer": "Work.\n#### 5"}, "Q", "Work.\n#### 5", 0),
        ({"problem": "P", "level": "Level 1", "solution": "$\\boxed{5}$"}, "P", "$\\boxed{5}$", 0),
        ({"task_id": "HumanEval/0", "prompt": "def f():", "canonical_solution": "pass"}, "def f():", None, 0),
        ({"instruction": "Add.", "input": "1, 2", "output": "3"}, "Add.\n\n1, 2", "3", 0),
        ({"custom_id": "r1", "body": {"model": "m", "prompt": "P"}}, "P", None, "r1"),
        (
            {"conversations": [{"from": "human", "value": "Name a river."}, {"from": "gpt", "value": "Po"}]},
            RIVER,
            "Po",
            0,
        ),
        ({"question": "Which? (a) 1 (b) 2", "options": ["1", "2"], "answer": "A"}, "Which? (a) 1 (b) 2", "A", 0),
        ({"question": "a + b?", "a": 1, "b": 2, "answer": 3}, "a + b?", 3, 0),
    ],
)
def test_shapes_are_recognised(record, prompt, answer, id):
    (item,) = read_prompts(written("a.jsonl", record))
    assert (item.prompt, item.answer, item.id, item.fields) == (prompt, answer, id, record)


def test_an_index_that_may_count_from_one_is_refused():
    items = read_prompts([{"question": QUESTION, "choices": PLANETS, "answer": n} for n in (1, 4)])
    with pytest.raises(InputError, match="from 0 or from 1"):
        make_scorer("choice", items)


def test_the_limit_counts_unpacked_bytes(monkeypatch):
    monkeypatch.setattr(prompt_files, "MAX_FILE_BYTES", 100_000)
    Path("a.txt.gz").write_bytes(gzip.compress(b"Hello\n" * 100_000))
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["Hello" * 200] * 1000}), "a.parquet")
    for name in ("a.txt.gz", "a.parquet"):
        assert Path(name).stat().st_size < 10_000
        with pytest.raises(InputError, match="over the limit of 100,000 bytes"):
            read_prompts(name)


def test_what_is_inferred_is_shown_with_the_first_prompt(cli):
    said = cli("run --model a -o r.jsonl --max-new-tokens 1", str(FILES / "index-answer.jsonl")).err
    (line,) = (line for line in said.splitlines() if line.startswith("Read 1 prompt"))
    assert "counts from 0" in line and r"<|turn|>user\nWhich planet is red?\nA. Venus" in line


def test_examples_never_hold_the_prompt_and_a_limit_can_grow_and_shrink(model):
    records = [{"question": f"Q{n}", "answer": n, "system": "S"} for n in (0, 1, 0, 3, 4)]
    job = {"output": "r.jsonl", "shots": 2, "max_new_tokens": 2, "prefill": '{"{question}": '}
    with pytest.warns(UserWarning, match="first 2 other examples"):
        made = [cftokens.run(records, model, limit=limit, **job).generated for limit in (2, 4, 1)]
    rows = list(cftokens.read_run("r.jsonl"))
    assert made == [2, 2, 0] and rows[1].prompt.prefill == '{"Q1": '
    assert [row.prompt.text.split() for row in rows[::3]] == [
        ["S", "Q1", "1", "Q3", "3", "Q0"],
        ["S", "Q0", "0", "Q1", "1", "Q3"],
    ]
    with pytest.raises(InputError, match="there are 1"):
        read_prompts(records, shots=2, shots_from=records[3:4])


@pytest.mark.parametrize(
    ("question", "choices", "is_listed"),
    [
        ("Which is true?\nI. Cats bark\nII. Dogs bark\nIII. Fish bark", ["III", "II", "I"], False),
        ("Which step fails?\n1. Mix\n2. Bake\n3. Eat", ["3", "2", "1"], False),
        ("Tom has 0.5 kg and Ann has 2.4 kg, in 3 bags. How many?", ["3", "4", "5"], False),
        ("Which is red? (a) Mars (b) Io", ["Mars", "Io"], True),
        ("Which is red?\n1. Mars\n2. Io", ["Mars", "Io"], True),
        ("Which is red?\n- Mars\n- Io", ["Mars", "Io"], True),
    ],
)
def test_options_are_added_unless_the_question_lists_them(question, choices, is_listed):
    (item,) = read_prompts([{"question": question, "choices": choices, "answer": 1}])
    assert (item.prompt == question) is is_listed


@pytest.mark.parametrize("scorer", ["exact", "contains", "choice", "regex:(?P<answer>[A-D])"])
def test_the_letter_that_the_prompt_asks_for_is_right(scorer):
    item, _ = read_prompts([{"question": QUESTION, "choices": PLANETS, "answer": index} for index in (2, 0)])
    assert [make_scorer(scorer, [item])(reply, item) for reply in "BC"] == [0, 1]


@pytest.mark.parametrize(("other", "letter"), [("['x' 'y'],1", "A"), ("['x' 'y'],y", "C")])
def test_a_tables_other_rows_tell_an_index_from_an_options_text(other, letter):
    Path("t.csv").write_text(f"question,choices,answer\nx,['1' '2' '0'],0\ny,{other}\n")
    assert [item.letter for item in read_prompts("t.csv")] == [letter, "B"]


def test_odd_cells_do_not_change_how_a_table_is_read():
    Path("t.csv").write_text("What is 2+2?,3,,5,4,D\nWhich is data in?,input,output,text,query,A\nq,a,b,c,d,A\n")
    with pytest.raises(InputError, match="`columns` question,A,B,C,D,answer"):
        read_prompts("t.csv")
    assert "\nD. 4\n" in read_prompts("t.csv", columns="question,A,B,C,D,answer")[0].prompt
    Path("t.csv").write_text('prompt,answer\n"Add 1,000\nand print it",3\n"Call f(a,b)\nand print it",4\n')
    with pytest.raises(InputError, match="line 4: a double quote joins 2 lines"):
        read_prompts("t.csv")


@pytest.mark.parametrize(
    ("prefill", "filled"),
    [
        ("\\text{Answer} {topic}", "\\text{Answer} sums"),
        ('{"a": {"b": 1}}', '{"a": {"b": 1}}'),
        ("{{topic}}", "{topic}"),
    ],
)
def test_a_prefill_keeps_the_braces_of_json_and_latex(prefill, filled):
    (item,) = read_prompts([{"prompt": "?", "answer": 4, "topic": "sums"}])
    assert filled_prefill(prefill, item) == filled


@pytest.mark.filterwarnings("ignore:.*is not UTF-8")
@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [
        ("utf-8", "£5"),
        ("cp1252", "It costs £5."),
        ("cp1251", "Какая столица России?"),
        ("cp932", "日本の首都はどこですか"),
    ],
)
def test_a_table_is_read_in_its_own_encoding(encoding, prompt):
    Path("p.csv").write_bytes(f"prompt,answer\n{prompt},4\n".encode(encoding))
    assert read_prompts("p.csv")[0].prompt == prompt


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [
        ("cp1250", "Ile wynosi sześć razy siedem?"),
        ("cp1253", "Πόσο κάνει έξι επί επτά;"),
        ("gbk", "六乘以七等于多少？"),
    ],
)
def test_a_table_in_another_encoding_is_refused_and_not_garbled(encoding, prompt):
    Path("p.csv").write_bytes(f"prompt,answer\n{prompt},4\n".encode(encoding))
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_prompts("p.csv")
