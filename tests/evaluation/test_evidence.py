"""Rows that are no fair measurement, or no independent ones, do not help a gate to pass."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import toys
from evaluation.simulations import drawn, each_once, passes, rounds_of
from gating import CRATES, RIGHT, WRONG, gate, outcome
from made_up import evaluation_of, outcomes_of
from reading import read_prompts

import cftokens
from cftokens.evaluation.clusters import Clusters
from cftokens.evaluation.evidence import Doubt
from cftokens.evaluation.gates import GateOptions
from cftokens.evaluation.groups import clusters_of
from cftokens.evaluation.summary import figures
from cftokens.options import settings
from cftokens.runs.run import Run

pytestmark = pytest.mark.filterwarnings("ignore::cftokens.base.errors.Notice")
no_new_rows = mock.patch.object(Run, "append", side_effect=AssertionError)


def decided(a, b, limit=0.05, **more):
    return GateOptions(max_drop=limit).decided(evaluation_of(a, b, **more)).gates[0]


def test_a_chat_model_writes_until_it_stops_and_a_raw_prompt_keeps_its_limit():
    steps = [f"(step{number})" for number in range(520)]
    model = toys.scripted(*steps)
    chat, raw = cftokens.generate("Hi", model), cftokens.generate("Hi", model, raw=True)
    assert (chat.finish_reason, len(chat.steps), chat.settings.max_new_tokens) == ("stop", 521, 8192)
    assert (raw.finish_reason, len(raw.steps), raw.settings.max_new_tokens) == ("length", 512, 512)


def test_a_higher_limit_makes_only_the_cut_off_rows_again():
    job = {"prompts": ["b"], "model": toys.chain(), "samples": 12}
    cftokens.run(**job, max_new_tokens=2, output="raised.jsonl")
    cut_off = sum(row.finish_reason == "length" for row in cftokens.read_run("raised.jsonl"))
    assert 0 < cut_off < 12 and cftokens.run(**job, max_new_tokens=6, output="raised.jsonl").generated == cut_off
    cftokens.run(**job, max_new_tokens=6, output="whole.jsonl")
    assert cftokens.compare("raised.jsonl", "whole.jsonl").identical == 1
    assert len(list(cftokens.read_run("raised.jsonl.pruned"))) == cut_off


def test_texts_that_the_default_limit_cut_off_keep_a_gate_undecided(monkeypatch):
    monkeypatch.setattr(settings, "CHAT_LIMIT", 1)
    arms = toys.scripted(RIGHT, "!"), toys.scripted(RIGHT, "Or13")
    result = gate(*arms)
    assert (outcome(result), result.models[0].unknown) == ("undecided", 1)
    assert "--max-new-tokens 1." in result.gates[0].message
    with no_new_rows:
        settled = gate(*arms, max_new_tokens=1)
    assert settled.passed and settled.models[0].unknown == 0


def test_a_text_is_known_if_the_scorer_had_stopped_reading(monkeypatch):
    monkeypatch.setattr(settings, "CHAT_LIMIT", 2)
    arms = [toys.scripted(RIGHT, "\n\nQuestion: What is", "?") for _ in range(2)]
    result = gate(*arms)
    assert result.passed and (result.models[0].truncated, result.models[0].unknown) == (1, 0)
    assert not gate(*arms, scorer="regex:42").passed


@pytest.mark.parametrize(("taught", "unknown"), [("<tool_call>", 0), ("a form of its own", 1)])
def test_a_call_that_cannot_be_read_is_unknown_only_in_an_unknown_family(taught, unknown):
    template = "{% if tools %}{{ tools }} " + taught + "{% endif %}" + toys.TEMPLATE
    arms = [toys.scripted("<tool_call>tide[42]</tool_call>", template=template) for _ in range(2)]
    result = gate(*arms, tools=[{"type": "function", "function": {"name": "tide"}}])
    assert (result.models[1].unknown, result.passed) == (unknown, not unknown)


def test_an_arm_is_worse_only_if_that_holds_with_the_doubt_in_its_favour():
    a, b = np.ones((400, 1)), np.ones((400, 1))
    b[:100] = 0
    doubts = np.full((2, 400, 1), None)
    assert decided(a, b, doubts=doubts).outcome == "worse"
    doubts[1, :100] = Doubt.CUT_OFF
    undecided = decided(a, b, doubts=doubts)
    assert undecided.outcome == "undecided" and undecided.is_stuck and "100 of b" in undecided.message


def test_cross_scoring_does_not_cancel_the_doubt():
    """Both arms write the same texts. A tenth are cut off, and only the first arm would have finished them rightly."""
    p = np.full((200, 1000, 1), 0.9)
    a, b, weights = drawn(np.random.default_rng(0), p, p, 2)
    design = rounds_of(each_once(1000), 2, False), Clusters.of(range(1000)), {False: 0.099, True: 0.099}
    assert min(passes(a, b, weights, *design).values()) == 1
    assert max(passes(a, b, weights, *design, unknown=np.stack([a, b]) == 0).values()) <= 0.05


@pytest.mark.parametrize(("second", "expected"), [(slice(0, 0), "undecided"), (slice(0, 100), "passed")])
def test_only_the_first_arms_excess_of_failures_is_in_doubt(second, expected):
    failed = np.zeros((2, 1000, 1), dtype=bool)
    failed[0, :100] = failed[1, second] = True
    scores = np.ones((1000, 1))
    scores[:100] = 0
    assert decided(scores, scores, failed=failed).outcome == expected


def test_a_gate_is_undecided_if_nothing_could_drop():
    result = gate(toys.scripted(RIGHT), toys.scripted("zzz"), scorer="exact")
    assert outcome(result) == "undecided" and "check the --scorer" in result.gates[0].message


def test_a_first_arm_that_lacks_the_chat_template_is_no_baseline():
    arms = toys.scripted(RIGHT, template=None), toys.scripted(RIGHT)
    result = gate(*arms)
    assert outcome(result) == "undecided" and "chat template" in result.gates[0].message
    assert gate(*arms, raw=True).passed and gate(*reversed(arms), output="reversed").passed


def test_scores_outside_0_to_1_need_their_range():
    arms, job = (toys.scripted(RIGHT), toys.scripted(RIGHT)), {"scorer": lambda *_: 9, "max_drop": 5}
    result = gate(*arms, **job)
    assert outcome(result) == "undecided" and "--score-range" in result.gates[0].message
    assert gate(*arms, **job, score_range=(0, 10)).passed
    assert not gate(*arms, **job, score_range=(0, 20)).passed
    with pytest.raises(cftokens.InputError, match="scored 9, which is outside `score_range` 0 5"):
        gate(*arms, **job, score_range=(0, 5))


@pytest.mark.parametrize("ends", ["1 1", "5 -5", "0 inf", "nan 1"])
def test_a_range_that_is_none_is_refused(cli, ends):
    assert (
        "lowest score and then" in cli(f"eval - --models a b --scorer length --score-range {ends} -o e", status=2).err
    )


def test_repeated_prompts_count_once():
    arms, prompts = (toys.scripted(RIGHT), toys.scripted(RIGHT)), CRATES[:2] * 10
    result = gate(*arms, prompts)
    assert outcome(result) == "undecided" and "The 20 prompts count as 2" in result.gates[0].message
    assert gate(*arms, prompts, fixed_prompts=True).passed


@pytest.mark.parametrize(
    ("cells", "column", "labels"),
    [
        ([{"prompt": "a  b"}, {"prompt": "a b\n"}, {}], None, [0, 0, 2]),
        ([{"prompt": "a", "system": "x"}, {"prompt": "a", "system": "y"}], None, [0, 1]),
        ([{"Context": "x"}, {"Context": "y"}, {"Context": "x"}], None, [0, 1, 0]),
        ([{"passage": "x"}, {"passage": "x"}], None, [0, 1]),
        ([{"passage": ""}, {"passage": " "}, {"passage": "x"}], None, [0, 1, 2]),
        ([{"user": "Ann"}, {"user": "ann"}, {"user": ""}, {}], "user", [0, 0, 2, 3]),
        ([{"user": 1}, {"user": 2, "story": "x"}, {"user": 1, "story": "x"}, {"user": 3}], "user", [0, 0, 0, 3]),
    ],
)
def test_which_records_form_a_cluster(cells, column, labels):
    records = [{"prompt": f"Question {number}"} | own for number, own in enumerate(cells)]
    assert clusters_of(read_prompts(records), column).labels.tolist() == labels


def test_a_large_cluster_that_was_not_drawn_keeps_an_early_round_from_passing():
    clusters = Clusters.of([0] * 500 + list(range(1, 1001)))
    ones = np.ones((256, 1))
    assert decided(ones, ones).outcome == "passed"
    assert decided(ones, ones, clusters=clusters.drawn(range(500, 756))).outcome == "undecided"


def test_equal_arms_seldom_differ_clearly_in_one_of_many_groups():
    chance = np.random.default_rng(0)
    alone = together = 0
    for _ in range(20):
        groups = [outcomes_of(*chance.integers(0, 2, (2, 200, 1))) for _ in range(20)]
        alone += any(figures([group], 0.05)[0].pairs[0].clear for group in groups)
        together += any(group.pairs[0].clear for group in figures(groups, 0.05))
    assert together <= 2 and alone >= 8


def test_a_dry_run_says_which_limit_the_file_can_decide():
    arms = toys.scripted(RIGHT), toys.scripted(RIGHT)
    limits = gate(*arms, CRATES * 2, dry_run=True).limits
    assert limits.clusters == 8 and limits.smallest < limits.usual and not Path("study").exists()
    assert gate(*arms, CRATES * 2, max_drop=limits.smallest + 1e-6).passed
    assert not gate(*arms, CRATES * 2, max_drop=limits.smallest - 1e-6).passed


def test_a_judge_that_never_says_a_or_b_is_refused():
    with pytest.raises(cftokens.InputError, match="hardly ever begins its reply with A or B"):
        gate(toys.scripted(RIGHT), toys.scripted(WRONG), judge_model=toys.scripted("Bananas"))


def test_a_kl_gate_does_not_pass_an_arm_that_ends_texts_sooner():
    model = toys.scripted("It", " is", " 42.")
    job = {"max_drop": None, "max_kl": 5, "max_new_tokens": 8, "scorer": "number", "samples": 1}
    assert cftokens.evaluate(CRATES, [model], to_temperature=0.6, output="alike", **job).passed
    arms = {"a": {"model": model}, "b": {"model": model, "max_new_tokens": 2}}
    (sooner,) = cftokens.evaluate(CRATES, arms=arms, output="sooner", **job).gates
    assert sooner.outcome == "undecided" and "elsewhere" in sooner.message
