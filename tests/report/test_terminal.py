"""What the commands print."""

import shutil
import time
from dataclasses import replace

import pytest

import cftokens
from cftokens.backends import slow_load
from cftokens.backends.transformers.loading import Checkpoint
from cftokens.records.changes import changes_of
from cftokens.report import phrases

SHORT = "--model a --max-new-tokens 6"


def test_each_command_leads_with_its_answer(cli):
    cli(f"generate Hi {SHORT} -o t.json")
    answers = {
        "traces show t.json": "a wrote 6 tokens, and the text reached the length limit.",
        "replay t.json": "The model reproduced the text.",
        "counterfactual --trace t.json": "The texts are identical.",
        "counterfactual --trace t.json --to-seed 1": "The texts first differ at step 0, where “",
        "compare t.json last": "The texts first differ at step 0, where “",
        f"counterfactual Hi {SHORT} --samples 2": "The text changed in 0 of 2 comparisons",
        f"counterfactual Hi {SHORT} --observed Lyra": "Nothing differs within the observed text",
        "explain t.json --scorer length": "The token that did most to decide the score is “",
        "noise t.json": "Wrote the trace's noise",
        "build-vocab": "The joint vocabulary has",
        f"run - {SHORT} -o a.jsonl": "a.jsonl is complete, with 1 of 1 row.",
        f"run - {SHORT} -o b.jsonl --temperature 5": "b.jsonl is complete",
        "compare a.jsonl b.jsonl": "b.jsonl has another text than a.jsonl in 1 of 1 row.",
        "compare a.jsonl b.jsonl --scorer length": "The scores of b.jsonl and a.jsonl cannot be told apart.",
    }
    for command, answer in answers.items():
        assert cli(command, stdin="Hi").out.startswith(answer), command


def test_standard_error_says_what_was_cut_off_and_written(cli):
    assert "The text was cut off at the length limit" in cli(f"generate Hi {SHORT}").err
    assert "1 of 2 texts was cut off" in cli(f"counterfactual Hi {SHORT} --observed Lyra --json").err
    assert "too early to fit --pattern" in cli(f"generate Hi {SHORT} --pattern x{{99}}").err
    notes = cli("build-vocab").err
    assert "token2id.json" in notes and "--coupling stream" in notes


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (6.656e-20, "0"),
        (-6.656e-20, "0"),
        (-0.0, "0"),
        (2.5e-7, "+0.00000025"),
        (-0.35412, "−0.3541"),
        (99.99999, "+99.99999"),
    ],
)
def test_figures_have_no_exponent_and_no_rounding_error(value, text):
    assert phrases.difference(value) == text


def test_an_edit_is_told_from_the_tokens_where_a_trace_does_not_record_it(model):
    observed = cftokens.observe("Hi", "Lyra met the captain and the sea", model, max_new_tokens=30)
    first = cftokens.counterfactual(observed, replace=("captain", "cook")).counterfactual
    for factual, old, new in ((observed, "Lyra", ""), (first, "Lyra", ""), (first, "met", "saw")):
        edited = cftokens.counterfactual(factual, replace=(old, new)).counterfactual
        assert changes_of(factual, replace(edited, changes=())) == (f"“{old}” → “{new}”",)


def test_a_slow_load_is_announced(folders, monkeypatch, caplog):
    load = Checkpoint.load

    def slow(checkpoint, options):
        for _ in range(6000):
            if len(caplog.messages) < 2:
                time.sleep(0.01)
        return load(checkpoint, options)

    monkeypatch.setattr(Checkpoint, "load", slow)
    monkeypatch.setattr(slow_load, "_FIRST_SECONDS", 0)
    monkeypatch.setattr(slow_load, "_LATER_SECONDS", 0.01)
    with caplog.at_level("INFO", "cftokens"):
        cftokens.load(shutil.copytree(folders["a"], "./slow"), device="cpu")
    assert caplog.messages[0].startswith("Loading ./slow.") and caplog.messages[1].startswith("Still loading ./slow")
