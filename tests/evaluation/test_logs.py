"""`compare` as a gate, on logs, tables and runs. tests/engines/test_harnesses.py has logs of the real harnesses."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import toys
from made_up import evaluation_of
from page_checks import HEBREW, check_page, open_report

import cftokens

pytestmark = pytest.mark.filterwarnings("ignore")

LUCK = np.random.default_rng(0).random(400)
GOOD, BAD = (LUCK < 0.7).astype(int).tolist(), (LUCK < 0.5).astype(int).tolist()


def table(name, scores, header="id,score", separator=","):
    lines = [header, *(f"{number}{separator}{score}" for number, score in enumerate(scores))]
    Path(name).write_text("\n".join(lines))
    return name


def lm_eval_log(name, scores, question="Question {}?", filters=("none",), **doc):
    lines = []
    for number, score in enumerate(scores):
        fields = {"question": question.format(number), "topic": "odd" if number % 2 else "even"}
        fields |= {key: value.format(number // 40) for key, value in doc.items()}
        arguments = {"gen_args_0": {"arg_0": fields["question"], "arg_1": {"temperature": len(name)}}}
        sample = {
            "doc_id": number,
            "doc": fields,
            "target": "1",
            "arguments": arguments,
            "resps": [[f"{HEBREW} {score}"]],
        }
        lines += [json.dumps(sample | {"filter": one, "metrics": ["em"], "em": score}) for one in filters]
    Path(name).write_text("\n".join(reversed(lines)) + "\n")
    return name


def test_tables_and_logs_get_the_intervals_of_an_evaluation():
    (pair,) = evaluation_of(np.c_[GOOD], np.c_[BAD]).pairs
    for write in (table, lm_eval_log):
        compared = cftokens.compare(write("a", GOOD), write("bb", BAD), max_drop=0.05)
        assert (compared.difference, *compared.ci) == pytest.approx((pair.difference, *pair.ci))
        assert (compared.worse, compared.better, compared.gates[0].outcome) == (sum(GOOD) - sum(BAD), 0, "worse")


def test_the_command_gates_groups_and_writes_a_summary_without_torch(cli):
    line = f"compare {lm_eval_log('a.jsonl', GOOD)} {lm_eval_log('b.jsonl', BAD)} --by topic"
    (result,) = cli(f"{line} --max-drop 0.5 --json").json
    assert result["passed"] and list(result["groups"]) == ["even", "odd"]
    shown = cli(f"{line} --max-drop 0.05 --markdown summary.md", status=3).out
    for view in (shown, Path("summary.md").read_text()):
        assert "Failed: there is a drop" in view and f"{sum(GOOD) - sum(BAD)} got worse and 0 got better" in view
    program = (
        "import sys, cftokens; cftokens.compare('a.jsonl', 'b.jsonl', max_drop=1); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("damage", [lambda scores: scores[:300], lambda scores: [*scores[:300], *[""] * 100]])
@pytest.mark.parametrize("order", [1, -1])
def test_rows_that_either_side_lacks_count_against_a_pass(damage, order):
    logs = [table("whole.csv", GOOD), table("part.csv", damage(GOOD))][::order]
    compared = cftokens.compare(*logs, max_drop=0.05)
    assert (compared.rows, compared.unmatched, compared.difference) == (300, 100, 0)
    assert not compared.passed and "are missing" in compared.gates[0].message


def test_questions_on_one_passage_count_as_one():
    assert cftokens.compare(lm_eval_log("a", GOOD), lm_eval_log("b", GOOD), max_drop=0.05).passed
    logs = [lm_eval_log(name, GOOD, passage="Passage {}") for name in "ab"]
    assert "count as 10" in cftokens.compare(*logs, max_drop=0.05).gates[0].message


def test_a_table_as_a_spreadsheet_saves_it_gives_the_same_result():
    halves = [score / 2 for score in BAD]
    clean = cftokens.compare(table("a.csv", GOOD), table("b.csv", halves))
    saved = table("c.csv", [str(score).replace(".", ",") for score in halves], "Results\n\nID;Score", ";")
    words = table("d.tsv", [str(bool(score)).upper() for score in GOOD], "id\tscore", "\t")
    assert cftokens.compare(words, saved).ci == clean.ci


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        (lambda: lm_eval_log("b", GOOD, "Another {}?"), {}, "has another prompt"),
        (lambda: lm_eval_log("b", GOOD, filters=("none", "none")), {}, "comes twice"),
        (lambda: lm_eval_log("b", GOOD, filters=("strict",)), {}, "lacks the score"),
        (lambda: lm_eval_log("b", [[0.5, 1]]), {}, "the id '0' is .* no number"),
        (lambda: lm_eval_log("b", GOOD), {"score_column": "f1"}, "has no score 'f1'"),
        (lambda: lm_eval_log("b", GOOD), {"score_range": (0.5, 1)}, "outside"),
        (lambda: lm_eval_log("b", GOOD), {"scorer": "exact"}, "has its scores"),
        (lambda: table("b.csv", GOOD), {}, "two of one kind"),
        (lambda: table("b.csv", GOOD, "question,answer"), {}, "has no column 'id'"),
        (lambda: table("b.csv", GOOD, "id,score\n0,1"), {}, "already used"),
    ],
)
def test_logs_that_do_not_belong_together_are_refused(second, options, message):
    with pytest.raises(cftokens.InputError, match=message):
        cftokens.compare(lm_eval_log("a", GOOD), second(), **options)


def test_several_scores_need_a_choice_and_a_wide_range_needs_saying():
    logs = [lm_eval_log(name, [10 * score for score in GOOD], filters=("strict", "loose")) for name in "ab"]
    with pytest.raises(cftokens.InputError, match="'em,loose', 'em,strict'"):
        cftokens.compare(*logs)
    assert "--score-range" in cftokens.compare(*logs, score_column="strict", max_drop=1).gates[0].message
    assert cftokens.compare(*logs, score_column="em,strict", max_drop=1, score_range=(0, 10)).passed


def test_two_runs_are_gated_and_prompts_that_both_lack_count_against_a_pass():
    prompts = [{"prompt": f"Say yes {number}.", "answer": "yes", "odd": number % 2} for number in range(40)]
    for name in "ab":
        cftokens.run(prompts, toys.scripted("yes"), output=name)
    gate = {"scorer": "contains", "max_drop": 0.2}
    compared = cftokens.compare("a", "b", prompts=prompts, by="odd", **gate)
    assert compared.passed and [group.prompts for group in compared.groups.values()] == [20, 20]
    more = [{"prompt": f"More {number}.", "answer": "yes"} for number in range(20)]
    assert not cftokens.compare("a", "b", prompts=prompts + more, **gate).passed
    with pytest.raises(cftokens.InputError, match="scorer"):
        cftokens.compare("a", "b", max_drop=0.2)


def test_the_page_meets_the_standard(page):
    open_report(page, cftokens.compare(lm_eval_log("a", GOOD), lm_eval_log(HEBREW, BAD), max_drop=0.05, by="topic"))
    check_page(page)
