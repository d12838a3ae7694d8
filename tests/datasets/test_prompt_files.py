import csv
import io
import json

import pytest
from reading import read_prompts

from cftokens.base.errors import InputError
from cftokens.datasets import prompt_files
from cftokens.datasets.items import Item

ROWS = [
    {"id": 7, "prompt": 'Say "café", twice;\nthen stop.', "answer": "café"},
    {"id": "b", "prompt": "What is 2 + 2?", "answer": "4"},
]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello there"}]


def table(delimiter=",", newline="\n"):
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(ROWS[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(ROWS)
    return buffer.getvalue().replace("\n", newline)


def jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def essentials(items):
    return [{"id": item.id, "prompt": item.prompt, "answer": item.answer} for item in items]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(name, content, **options):
        data = content if isinstance(content, bytes) else content.encode()
        if name == "-":
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        else:
            (tmp_path / name).write_bytes(data)
        return read_prompts(name, **options)

    return read


SPELLINGS = {
    "lines.jsonl": jsonl(*ROWS),
    "blank-lines.jsonl": "\n" + jsonl(*ROWS).replace("}\n", "}\r\n\r\n"),
    "joined.jsonl": ("\ufeff" + jsonl(ROWS[0]) + "\ufeff" + jsonl(ROWS[1])),
    "lines.json": jsonl(*ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "pandas.json": json.dumps({key: {"0": ROWS[0][key], "1": ROWS[1][key]} for key in ROWS[0]}),
    "clean.csv": table(),
    "clean.tsv": table("\t"),
    "semicolons.csv": "sep=;\n" + table(";"),
    "bom.csv": table(newline="\r\n").encode("utf-8-sig"),
    "old-mac.csv": table(newline="\r"),
    "windows.csv": table().encode("cp1252"),
    "excel.txt": table("\t", "\r\n").encode("utf-16"),
    "no-bom.csv": table().encode("utf-16-le"),
    "no-bom.jsonl": jsonl(*ROWS).encode("utf-16-be"),
    "title.csv": "Prompt,,\nMarch, second draft\n,,\n" + table() + ",,\n\n",
    "capitals.CSV": table().replace("id,prompt,answer", "ID, Question ,ANSWER"),
    "float-ids.csv": table().replace("\n7,", "\n7.0,"),
    "header-again.csv": table().replace("\nb,", "\nid,prompt,answer\nb,"),
}


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_clean_result(read, name, piped):
    assert essentials(read("-" if piped else name, SPELLINGS[name])) == ROWS


@pytest.mark.parametrize("name", ["prompts.txt", "-"])
@pytest.mark.parametrize(
    "lines",
    [
        ["[INST] Hello [/INST]", "one\u2028line"],
        ["Question, what is love?", "Define cat, question, answer, dog"],
        ['"Hello," she said', "text", "  indented"],
    ],
)
def test_plain_text_is_one_prompt_a_line(read, name, lines):
    items = read(name, "\n\n".join(lines) + "\r\n")
    assert [(item.id, item.prompt) for item in items] == list(enumerate(lines))


def test_a_one_column_table_keeps_unquoted_commas(read):
    items = read("one.csv", 'My study, 2nd draft\nprompt\nHello, world\n"a, b"\n')
    assert [item.prompt for item in items] == ["Hello, world", "a, b"]


def test_a_long_cell_is_read_and_the_csv_module_is_left_as_it_was(read):
    limit = csv.field_size_limit()
    assert read("long.csv", "id,prompt\n1," + "x" * 300_000)[0].prompt == "x" * 300_000
    assert csv.field_size_limit() == limit


def test_messages_are_read_from_every_format(read):
    parts = [{"type": "text", "text": "Hello "}, {"type": "text", "text": "there"}]
    in_parts = [CHAT[0], {"role": "user", "content": parts, "name": None}]
    cell = json.dumps(CHAT).replace('"', '""')
    assert [item.prompt for item in read("a.jsonl", jsonl({"messages": in_parts}, CHAT))] == [CHAT, CHAT]
    assert [item.prompt for item in read("a.json", json.dumps(CHAT))] == [CHAT]
    assert [item.prompt for item in read("a.csv", f'messages\n"{cell}"\n')] == [CHAT]


def test_options_name_other_columns(read):
    content = "Export\nKey,Body,Gold,text\n007,Hi,yes,unused\n"
    [item] = read("a.csv", content, prompt_column="body", answer_column="gold", id_column="key")
    assert item == Item("007", "Hi", "yes", {"Key": "007", "Body": "Hi", "Gold": "yes", "text": "unused"})


def test_a_template_substitutes_columns_once():
    [item] = read_prompts([{"Q": "{n}", "n": 3.0, "hint": None}], template="{q} {n}{hint} \\boxed{{}}")
    assert item.prompt == "{n} 3 \\boxed{}"


def test_python_values_may_be_mixed():
    source = ["a", {"question": "b", "answer": float("nan")}, CHAT, Item("9", "d", 4)]
    expected = [(0, "a", None), (1, "b", None), (2, CHAT, None), (9, "d", 4)]
    assert [(item.id, item.prompt, item.answer) for item in read_prompts(iter(source))] == expected


BAD_FILES = {
    "torn.jsonl": ('{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3: not valid JSON"),
    "ids.jsonl": (jsonl({"id": 7, "text": "a"}, {"id": "7", "text": "b"}), "line 2: .* used at line 1"),
    "two.jsonl": (jsonl({"prompt": "a", "text": "b"}), "line 1: .* `prompt_column`"),
    "cases.jsonl": (jsonl({"prompt": "a", "Id": 1, "ID": 2}), "line 1: .* could each be 'id'"),
    "keys.jsonl": ('{"prompt": "a", "prompt": "b"}', "line 1: the key 'prompt' appears twice"),
    "half.jsonl": ('{"prompt": "\\ud83d"}', "line 1: .* half of a character"),
    "id.jsonl": (jsonl({"id": [1], "prompt": "a"}), "line 1: the id is neither"),
    "image.jsonl": (jsonl({"messages": [{"role": "user", "content": [{}]}]}), "line 1: .* other than text"),
    "deep.jsonl": ('{"prompt": "a", "x": ' + "[" * 150 + "]" * 150 + "}", "line 1: nested more than 100"),
    "deeper.json": ("[" * 100_000, "line 1: nested more than 100"),
    "number.json": ('[\n"a",\n3\n]', "line 3: the prompt is neither"),
    "comma.csv": ('id,prompt\n1,"a\nb"\n2,Hello, world\n', "line 4: 3 cells under a header of 2"),
    "quote.csv": ('id,prompt\n1,a\n2,"b\n3,c\n', "line 3: a cell opens with a double quote"),
    "footer.csv": ("prompt,kind\na,b\nExported in May\n", "line 3: one cell under a header of 2"),
    "twice.csv": ("prompt,prompt\na,b\n", "line 1: two columns"),
    "blank.csv": ("id,prompt\n1,\n", "line 2: the prompt is empty"),
    "unknown.csv": ("body,kind\nHello,text\nBye,text\n", "line 1: no prompt column among 'body', 'kind'"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_with_its_line_and_cause(read, name):
    content, message = BAD_FILES[name]
    with pytest.raises(InputError, match=f"^{name}, {message}"):
        read(name, content)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("no-such-file.csv", {}, "Cannot read no-such-file.csv"),
        ([], {}, "no prompts"),
        ({"prompt": "a"}, {}, "cannot be read from a dict"),
        (["a"], {"template": "{prompt.__class__}"}, "no column 'prompt.__class__'"),
        (["a"], {"template": "Hello"}, "names no column"),
        (["a"], {"template": "{prompt}", "prompt_column": "prompt"}, "Give one of them"),
        (["a"], {"answer_column": "gold"}, "no column 'gold' .* `answer_column`"),
    ],
)
def test_a_bad_source_or_option_is_refused(source, options, message):
    with pytest.raises(InputError, match=message):
        read_prompts(source, **options)


def test_empty_binary_and_oversized_files_are_refused(read, monkeypatch):
    with pytest.raises(InputError, match="no prompts in standard input"):
        read("-", " \n")
    with pytest.raises(InputError, match="not a text file"):
        read("a.bin", b"\x03\x04\x14\x00\x06\x00\x08\x00\x00\x00")
    with pytest.raises(InputError, match="line 2: over the limit of 10,000,000 characters"):
        read("a.txt", "a\n" + "x" * 10_000_001)
    monkeypatch.setattr(prompt_files, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="over the limit of 10 bytes"):
        read("a.txt", "x" * 11)
