"""Arms, gates and judges, and the ways in which a study could mislead."""

import json
import re
import warnings
from pathlib import Path

import pytest
import torch
import toys

import cftokens
from cftokens.backends.transformers import weights

PROMPTS = [{"id": n, "question": f"Tell me about {n}.", "answer": "e"} for n in range(4)]
JOB = {"samples": 2, "max_new_tokens": 6, "output": "e"}
EVAL = "eval p.json -o e --samples 2 --max-new-tokens 6"


@pytest.fixture(autouse=True)
def prompt_file(own_folders):
    Path("p.json").write_text(json.dumps(PROMPTS))


def runs():
    return {path.stem: list(cftokens.read_run(path)) for path in Path("e/runs").glob("*.jsonl")}


def test_a_to_option_makes_a_second_arm_that_shares_the_load_and_the_batch():
    pair = toys.tiny()
    shapes = toys.passes(pair[0])
    result = cftokens.evaluate(PROMPTS, {"m": pair}, to_system="Think.", scorer="length", no_cross=True, **JOB)
    assert [model.name for model in result.models] == ["m", "m, system 'Think.'"]
    assert [rows[0].prompt.system for _, rows in sorted(runs().items())] == [None, "Think."]
    assert (16, 1) in shapes


def test_an_arms_file_gives_any_number_of_arms(cli):
    arms = (
        '[base]\nmodel = "a"\n[hot]\nmodel = "a"\ntemperature = 1.5\n[asked]\nmodel = "b"\ntemplate = "Q: {question}"'
    )
    Path("arms.toml").write_text(arms)
    (result,) = cli(f"{EVAL} --arms arms.toml --scorer contains --json").json
    assert [model["name"] for model in result["models"]] == ["base", "hot", "asked"]
    assert [pair["cross"] is None for pair in result["pairs"]] == [False, False, True]
    assert runs()["hot"][0].settings.temperature == 1.5 and runs()["asked"][0].prompt.text.startswith("Q: Tell")


@pytest.mark.parametrize(
    ("arms", "message"),
    [
        ("[x]\nmodel = a", "not valid TOML"),
        ('[x]\nmodel = "a"', "two or more arms"),
        ('[x]\nmodel = "a"\n[y]\nsystem = "S"', "'y' has no model"),
        ('[x]\nmodel = "a"\n[y]\nmodel = "a"\ntemprature = 1', "Use temperature"),
        ('model = "a"', "is no table"),
    ],
)
def test_a_bad_arms_file_is_explained(cli, arms, message):
    Path("arms.toml").write_text(arms)
    assert message in cli(f"{EVAL} --arms arms.toml --scorer length", status=2).err


def test_a_gate_tells_worse_from_too_few_samples(cli):
    Path("arms.toml").write_text('[long]\nmodel = "a"\n[short]\nmodel = "a"\nmax_new_tokens = 2')
    line = (
        re.sub(r"--samples \d+", "--samples 32", EVAL)
        + " --arms arms.toml --scorer length --fixed-prompts --score-range 0 24"
    )
    (pair,) = cli(f"{line} --json").json[0]["pairs"]
    low, high = (-end for end in reversed(pair["cross"]["ci_fixed"]))
    assert "is ruled out" in cli(f"{line} --max-drop {high + 0.01}").out
    assert "worse than long" in cli(f"{line} --max-drop {low - 0.01}", status=3).out
    undecided = cli(f"{line} --max-drop {high - 0.01}", status=3).out
    assert "too few samples to say" in undecided and "about 33 samples" in undecided


def test_the_kl_gate_raises_nothing_in_python(folders):
    job = {"models": [folders["a"], folders["b"]], "scorer": "length", **JOB}
    assert cftokens.evaluate(PROMPTS, max_kl=50, **job).passed
    assert not cftokens.evaluate(PROMPTS, max_kl=1e-6, **job).passed


def test_cut_off_and_unanswered_outputs_are_counted_in_every_view(cli):
    done = cli(f"{EVAL} --models a b --scorer regex:(?P<answer>zebra) --html page.html")
    first = json.loads(Path("e/eval.json").read_bytes())["models"][0]
    cut = sum(row.finish_reason == "length" for row in runs()["a"]) / 8
    assert (first["truncated"], first["unanswered"]) == (cut, 1) and cut
    assert "were cut off" in done.err and "Cut off" in done.out and "Cut off" in Path("page.html").read_text("utf-8")


def test_verdicts_are_made_once_and_kept_and_a_failure_is_retried(folders):
    calls, broken, models = [], [True], [folders["a"], folders["c"]]

    def judge(a, b, record):
        calls.append(record["id"])
        if len(calls) == 1 or (broken and record["id"] == 2):
            raise TimeoutError("no answer")
        return len(a) - len(b)

    judge.version = 1
    with pytest.raises(cftokens.Error, match=r"no answer.* failed 3 times.* is kept"):
        cftokens.evaluate(PROMPTS, models, judge=judge, **JOB)
    broken.clear()
    del calls[1:]
    judged = cftokens.evaluate(PROMPTS, models, judge=judge, **JOB).pairs[0].judge
    assert calls[1:] == [2, 2]
    assert cftokens.evaluate(PROMPTS, models, scorer="contains", **JOB).pairs[0].judge == judged


def test_a_scorer_that_was_edited_scores_again(cli):
    means = []
    for value in (1, 1, 0):
        Path("mine.py").write_text(
            f"def f(text, record):\n    print('scoring' + ' ' * {value})\n    return {value}\nf.version = 1"
        )
        done = cli(f"{EVAL} --models a b --scorer mine.py:f --json")
        means.append((done.json[0]["models"][0]["mean"], "scoring" in done.err))
    assert means == [(1, True), (1, False), (0, True)]


def test_a_judging_model_sees_both_orders(folders, monkeypatch):
    job = {"judge_model": folders["a"], **JOB}
    forth = cftokens.evaluate(PROMPTS, [folders["b"], folders["c"]], **job).pairs[0].judge
    back = cftokens.evaluate(PROMPTS, [folders["c"], folders["b"]], **job | {"output": "f"}).pairs[0].judge
    assert (forth.win, forth.loss) == (back.loss, back.win) and forth.tie < 1
    monkeypatch.setattr(weights, "load_weights", None)
    assert cftokens.evaluate(PROMPTS, [folders["b"], folders["c"]], **job).pairs[0].judge == forth


def test_a_scorer_cannot_change_the_study_and_finds_the_files_own_columns(model):
    def meddling(text, record):
        assert record["columns"]["prompt"] == "stub" and record["prompt"] == "Complete: stub"
        return record["answer"].pop() == "last"

    records = [{"prompt": "stub", "answer": ["first", "last"]}]
    result = cftokens.evaluate(records, [model], to_seed=1, template="Complete: {prompt}", scorer=meddling, **JOB)
    assert [arm.mean for arm in result.models] == [1, 1] and records[0]["answer"] == ["first", "last"]
    assert result.models[0].name == model.info.label


def test_a_prompt_too_long_for_the_last_model_stops_the_first(folders):
    short = toys.saved(toys.tiny("gpt2"), "short")
    with pytest.raises(cftokens.InputError, match="These have more: 1 "):
        cftokens.evaluate(["Hi", "#" * 200], [folders["a"], short], scorer="length", **JOB)
    assert not runs()


def test_changing_or_dropping_a_prompt_keeps_the_other_rows(folders):
    job = {"model": folders["a"], **JOB, "output": "r.jsonl"}
    cftokens.run(PROMPTS, **job)
    changed = [*PROMPTS[:2], PROMPTS[2] | {"question": "Shorter."}]
    with pytest.raises(cftokens.InputError, match="`prune`"):
        cftokens.run(changed, **job)
    with pytest.warns(UserWarning, match="4 rows"):
        assert cftokens.run(changed, prune=True, **job).generated == 2
    assert [row.id for row in cftokens.read_run("r.jsonl.pruned")] == [2, 2, 3, 3]


def test_a_copy_that_lost_its_chat_template_is_reported(folders):
    bare = toys.saved(toys.tiny(tokenizer=toys.byte_tokenizer(None)), "bare")
    with pytest.warns(UserWarning, match="see the same prompt differently"):
        cftokens.evaluate(PROMPTS, [folders["a"], bare], scorer="length", **JOB)
    trace = cftokens.generate("Hi", folders["a"], max_new_tokens=3)
    with pytest.warns(UserWarning, match="see the same prompt differently"):
        cftokens.counterfactual(trace, bare)
    Path("bare/chat_template.json").write_text(json.dumps({"chat_template": toys.TEMPLATE}))
    with warnings.catch_warnings(action="error"):
        assert cftokens.counterfactual(trace, bare).first_divergence is None


def test_compare_scores_runs_and_warns_when_they_are_unlike(cli):
    for name, options in {"a": "--model a", "b": "--model b", "c": "--model a --coupling clock --system S"}.items():
        cli(f"run p.json -o {name}.jsonl --samples 2 --max-new-tokens 6 {options}")
    done = cli("compare a.jsonl b.jsonl c.jsonl --scorer contains --prompts p.json --html page.html --json")
    (pair,) = cli(f"{EVAL} --models a b --scorer contains --coupling step --json").json[0]["pairs"]
    assert (done.json[0]["difference"], done.json[0]["ci"]) == (pair["difference"], pair["ci"])
    for words in ("different couplings", "different prompts"):
        assert words in done.err and words in Path("page.html").read_text("utf-8")
    assert "Add --prompts" in cli("compare a.jsonl b.jsonl --scorer contains", status=2).err


FEW = JOB | {"scorer": "length"}


@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"top_k": 1}])
def test_a_few_greedy_texts_that_agree_rule_nothing_out(greedy):
    logits = torch.randn(5, 5, generator=torch.Generator().manual_seed(0))
    models = [toys.chain(logits=scale * logits) for scale in (1, 2)]
    result = cftokens.evaluate(["a", "b", "ab"], models, max_drop=0, **FEW | greedy | {"scorer": "regex:a"})
    assert result.pairs[0].identical == 1 and not result.passed and result.pairs[0].ci[0] < 0


def test_one_law_under_other_noise_passes_a_gate():
    result = cftokens.evaluate(["a", "b", "ab"], toys.chain(), to_seed=3, max_drop=0, **FEW)
    assert result.pairs[0].identical < 1 and result.passed
    with pytest.raises(cftokens.InputError, match="Add a `scorer`"):
        cftokens.evaluate(["a"], toys.chain(), to_seed=3, max_drop=0, judge=max, output="e")


def test_new_arms_follow_a_stored_study_and_get_files_of_their_own(folders):
    job = FEW | {"prompts": ["Hi", "Go on."], "models": f"{folders['a']}:8bit"}
    cftokens.evaluate(int8_threshold=0.5, to_template="{prompt}?", **job)
    cftokens.evaluate(to_template="{prompt}!", **job)
    assert [next(cftokens.read_run(run)).model.int8_threshold for run in Path("e/runs").glob("*.jsonl")] == [0.5] * 3


def test_a_text_that_an_arm_has_no_room_for_is_ruled_out_for_it():
    job = FEW | {"max_new_tokens": 512, "to_system": "Be brief. " * 3}
    (pair,) = cftokens.evaluate(["Hi", "Go on."], toys.tiny("gpt2"), **job).pairs
    assert pair.cross.difference == pytest.approx(pair.difference) and pair.kl > 0 and 0 < pair.flip_rate < 1
