"""A dry run shows what was understood, forecasts the time, and leaves every file as it was."""

import json
import time
from pathlib import Path

import pytest
import toys

import cftokens
from cftokens.runs import trial

pytestmark = pytest.mark.filterwarnings("ignore::cftokens.base.errors.Notice")
RECORDS = [{"question": f"Which is {n}?", "choices": ["x", "y"], "answer": n % 2, "topic": "sums"} for n in range(5)]
ASKED = "Which is 0?\nA. x\nB. y\nAnswer with the letter of the right option."
JOB = {"samples": 2, "max_new_tokens": 4}


def stored():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_a_dry_run_shows_the_first_prompt_and_stores_nothing(cli):
    Path("p.json").write_text(json.dumps(RECORDS))
    before = stored()
    command = "run p.json --model a -o new/r.jsonl --samples 2 --max-new-tokens 4 --dry-run"
    shown, (data,) = cli(command).out, cli(f"{command} --json").json
    assert shown.startswith("This command would make 10 rows, in about") and "Columns left unused: topic" in shown
    assert "    A. x" in shown and "Its answer:\n    A" in shown
    assert data["arms"][0]["prompt"] == f"<s><|turn|>user\n{ASKED}</s><|turn|>assistant\n"
    assert (data["answer"], data["unused_columns"], data["missing"]) == ("A", ["topic"], 10) and data["seconds"] > 0
    assert stored() == before


def test_it_counts_what_the_run_then_makes_and_neither_repairs_nor_prunes(model):
    job = {"output": "r.jsonl", "prune": True, **JOB}
    cftokens.run(RECORDS[:3], model, **job)
    Path("r.jsonl").write_bytes(Path("r.jsonl").read_bytes()[:-20])
    changed = [RECORDS[0] | {"question": "Other?"}, *RECORDS[1:]]
    before = stored()
    dry = cftokens.run(changed, model, dry_run=True, **job)
    assert stored() == before
    assert (dry.total, dry.missing) == (10, cftokens.run(changed, model, **job).generated) == (10, 7)
    finished = cftokens.run(changed, model, dry_run=True, **job)
    assert (finished.missing, finished.seconds) == (0, 0)


def test_it_refuses_what_the_run_would_refuse(model):
    cftokens.run(RECORDS, model, output="r.jsonl", **JOB)
    with pytest.raises(cftokens.InputError, match="Cannot resume"):
        cftokens.run(RECORDS, model, output="r.jsonl", temperature=2, dry_run=True, **JOB)
    with pytest.raises(cftokens.InputError, match="no answer to score against"):
        cftokens.evaluate(["Hi"], [model], to_seed=1, scorer="number", output="e", dry_run=True)


def test_a_dry_evaluation_shows_each_arms_prompt_and_calls_no_scorer(cli):
    Path("p.json").write_text(json.dumps(RECORDS))
    Path("paid.py").write_text("def score(text, record): raise AssertionError")
    before = stored()
    command = "eval p.json --models a --to-system Briefly. --scorer paid.py:score -o e --max-new-tokens 4 --dry-run"
    shown = cli(command).out
    assert shown.startswith("This command would make 100 rows") and shown.count("The first prompt") == 2
    assert shown.count("    Briefly.") == 1 and stored() == before


@pytest.fixture
def metered(monkeypatch):
    """A model whose passes advance a made-up clock: 20 ms a pass and 1 ms a token, and 2 s more at first."""
    now = [0.0]

    def advance(_, inputs):
        now[0] += (0.02 if now[0] else 2) + 0.001 * inputs[0].numel()

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    network, tokenizer = toys.tiny()
    network.get_input_embeddings().register_forward_pre_hook(advance)
    network.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, logits.new([1]).long(), 5))
    return network, tokenizer


@pytest.mark.parametrize(("words", "samples"), [(1, 1), (20, 1), (20, 4)])
def test_the_forecast_is_near_the_time_of_the_run(metered, words, samples):
    prompts = [f"{n} " + "story " * words for n in range(48 // samples)]
    job = {"output": "r.jsonl", "samples": samples, "batch_size": 8, "max_new_tokens": 16}
    dry = cftokens.run(prompts, metered, dry_run=True, **job)
    assert 1 / 1.5 < dry.seconds / (2 + cftokens.run(prompts, metered, **job).seconds) < 1.5


def test_a_trial_that_takes_too_long_assumes_the_limit(metered, monkeypatch):
    monkeypatch.setattr(trial, "_MOST_SECONDS", 0)
    short, long = (
        cftokens.run([{"turns": ["a", "b"]}] * 8, metered, output="r.jsonl", max_new_tokens=limit, dry_run=True)
        for limit in (100, 1000)
    )
    assert long.assumes_limit and long.seconds > 5 * short.seconds
