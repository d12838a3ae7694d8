"""No command destroys an input, shows one user's prompts to another, or vouches for what it did not check."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import toys
from gating import CRATES, RIGHT, WRONG

import cftokens

EVAL = "eval {} --models a b --scorer number --max-new-tokens 1 --samples 1 -o {}"


@pytest.mark.parametrize(
    ("victim", "command"),
    [
        ("data/eval.json", EVAL.format("data/eval.json", "data")),
        ("data/scores.csv", EVAL.format("task.json", "data") + " --shots 1 --shots-from data/scores.csv"),
        ("data/runs/a.jsonl", EVAL.format("data/runs/a.jsonl", "data")),
        ("task.json", EVAL.format("task.json", "data") + " --markdown task.json"),
        ("rules.py", EVAL.format("task.json", "data") + " --metric rules:score --html rules.py"),
        ("task.json", "run task.json --model a -o ./task.json"),
        ("tools.json", "counterfactual Hi --from a --to-tools tools.json --html tools.json"),
        ("m/config.json", "generate Hi --model m:8bit -o m/config.json"),
        ("t.json", "noise t.json#0 -o t.json"),
    ],
)
def test_no_output_replaces_an_input(cli, folders, victim, command):
    shutil.copytree(folders["a"], "m")
    for path in map(Path, ("task.json", victim)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(CRATES))
    assert f"{Path(victim).name} would destroy an input" in cli(command, status=2).err
    assert json.loads(Path(victim).read_text()) == CRATES


def test_nor_does_one_from_python():
    Path("task.json").write_text(json.dumps(CRATES))
    model = toys.scripted(RIGHT)
    with pytest.raises(cftokens.InputError, match="destroy an input"):
        cftokens.evaluate("task.json", [model, model], scorer="number", output="e", markdown="task.json")
    with pytest.raises(cftokens.InputError, match="destroy an input"):
        cftokens.record("", model, program="cat task.json", output="task.json")
    with pytest.raises(cftokens.InputError, match="study's own files"):
        cftokens.evaluate("task.json", [model, model], scorer="number", output="e", markdown="e/verdicts.jsonl")


def test_the_store_is_private_even_if_it_was_open(cli):
    home = Path(os.environ["CFTOKENS_HOME"])
    (home / "episodes").mkdir(0o755, parents=True)
    cli("generate Hi --model a --max-new-tokens 1")
    assert {(home / name).stat().st_mode & 0o777 for name in ("runs", "episodes")} == {0o700}


def test_compare_refuses_the_answers_of_other_prompts():
    for name, reply in (("a", RIGHT), ("b", WRONG)):
        cftokens.run(CRATES, toys.scripted(reply), template="Q: {prompt}", output=f"{name}.jsonl")
    added = [{"prompt": "What is 6 plus 7?", "answer": 13}]
    assert cftokens.compare("a.jsonl", "b.jsonl", scorer="number", prompts=CRATES + added).difference == -1
    with pytest.raises(cftokens.InputError, match="not the one that the runs answered"):
        cftokens.compare("a.jsonl", "b.jsonl", scorer="number", prompts=added + CRATES)


def test_more_near_ties_than_rounding_causes_fail_a_replay():
    def tosser(bias):
        model, tokenizer = toys.chain(logits=torch.tensor([[-30, -30, bias, -30, 0.0]]).repeat(5, 1))
        return model.to(torch.bfloat16), tokenizer

    trace = cftokens.generate("b", tosser(0), max_new_tokens=300)
    rounded, other = (cftokens.replay(trace, tosser(bias)) for bias in (0.06, 0.75))
    assert rounded.near_ties and rounded.first_mismatch is None
    assert other.near_ties == len(other.mismatches) and other.first_mismatch == other.mismatches[0].step


def test_an_observed_text_is_reported_as_unchecked(cli, folders):
    cftokens.observe("Hi", "the captain", folders["a"]).save("observed.json")
    assert "unchecked" in cli("replay observed.json").out
    (result,) = cli("replay observed.json --json").json
    assert (result["tokens"], result["unchecked"]) == (0, 1)
