"""Runs that an earlier release began on a file that it misread."""

import json
from pathlib import Path

import pytest

import cftokens
from cftokens.datasets.prompts import read_prompts
from cftokens.runs import readings

FIXTURES = Path(__file__).parents[1] / "fixtures"
JOB = {"output": "r.jsonl", "max_new_tokens": 2}
pytestmark = pytest.mark.filterwarnings("ignore::cftokens.core.errors.Notice")


def begin(release, prompts, model, **options):
    """Write a run of exactly these prompts, with the fields that this release stored."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readings, "read_prompts", lambda *_, **__: prompts)
        cftokens.run([], model, **JOB, **options)
    rows = [json.loads(line) for line in Path("r.jsonl").read_bytes().splitlines()]
    for row in rows:
        if release < 3:
            del row["stats"]["reading"]
        if release < 2:
            del row["reply"]
    Path("r.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


MISREAD_BY_1 = {
    "prose.txt": {},
    "stray-quotes.tsv": {},
    "joined-with-cat.csv": {},
    "prompts.yaml": {},
    "options-left-out.jsonl": {},
    "turns.jsonl": {"template": "{turns}"},
    "tool-call.jsonl": {},
}


@pytest.mark.parametrize("name", MISREAD_BY_1)
def test_a_run_that_release_1_began_on_a_misread_file_goes_on(name, model):
    stored = json.loads((FIXTURES / "release-1/readings.json").read_bytes())[name]
    begin(1, read_prompts(stored), model, **MISREAD_BY_1[name])
    with pytest.warns(UserWarning, match="earlier reading .* It leaves out .* choose another output"):
        summary = cftokens.run(FIXTURES / "prompt-files" / name, model, samples=2, **JOB, **MISREAD_BY_1[name])
    assert summary.generated == len(stored)


CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
LETTERED = "Q\nA. (A) x\nB. (B) y\nAnswer with the letter of the right option."
#: A record, its options, and the prompt that release 2 made of it.
MISREAD_BY_2 = {
    "option columns": ({"question": "Q", "opa": "x", "opb": "y", "answer": "A"}, {}, "Q"),
    "labelled options": ({"question": "Q", "options": ["(A) x", "(B) y"], "answer": "A"}, {}, LETTERED),
    "last reply": ({"messages": CHAT}, {}, CHAT),
    "nested turns": ({"question": [CHAT[:1]]}, {"template": "{question}"}, str([CHAT[:1]])),
}


@pytest.mark.parametrize("case", MISREAD_BY_2)
def test_a_run_that_release_2_began_on_a_misread_file_goes_on(case, model):
    record, options, prompt = MISREAD_BY_2[case]
    begin(2, read_prompts([{"prompt": prompt}], 2), model, **options)
    for samples in (2, 3):
        with pytest.warns(UserWarning, match="earlier reading .* It leaves out .* choose another output"):
            assert cftokens.run([record], model, samples=samples, **JOB, **options).generated == 1
    assert len({trace.prompt.text for trace in cftokens.read_run("r.jsonl")}) == 1
    assert cftokens.replay("r.jsonl", model).agreement == 1


@pytest.mark.parametrize(
    ("release", "added"),
    [
        (2, {"choices": ["x", "y"]}),
        (2, {"system": "Be brief."}),
        (3, {"choices": ["x", "y"]}),
        (3, {"system": "Be brief."}),
        (3, {"opa": "x", "opb": "y"}),
    ],
)
def test_a_column_that_was_added_since_is_not_taken_for_an_earlier_reading(model, release, added):
    record = {"question": "Q", "answer": "A"}
    begin(release, read_prompts([record]), model)
    with pytest.raises(cftokens.InputError, match=r"has changed \(--prune"):
        cftokens.run([record | added], model, samples=2, **JOB)


def test_a_placeholder_that_was_run_as_prompts_is_named(model):
    Path("p.txt").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n")
    begin(2, read_prompts("p.txt", 2), model)
    with pytest.warns(UserWarning, match="placeholder of Git LFS.*git lfs pull"):
        assert cftokens.run("p.txt", model, **JOB).rows == 3
