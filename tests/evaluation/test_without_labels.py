"""Evaluations with no scorer, the figures that need none, and a folder's history."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import toys
from made_up import evaluation_of
from page_checks import HEBREW, check_page, open_report

import cftokens
from cftokens.evaluation.gates import GateOptions
from cftokens.report.markdown import to_markdown
from cftokens.report.outlines import outline_of

pytestmark = pytest.mark.filterwarnings("ignore")

PROMPTS = [{"prompt": f"Tell me story {number}.", "kind": number % 2} for number in range(8)]
JOB = {"samples": 2, "max_new_tokens": 8, "output": "e"}
LUCK = np.random.default_rng(0).random((200, 2))


def test_arms_are_ranked_by_kl_and_one_without_says_why(folders, page):
    arms = {"base": folders["a"], "far": toys.perturbed(amount=0.4), HEBREW: folders["b"], "other": folders["c"]}
    for _ in range(2):
        result = cftokens.evaluate(PROMPTS, arms, by="kind", **JOB)
    assert result.ranked_by == "kl" and [model.rank for model in result.models] == [1, 3, 2, 4]
    assert result.pairs[0].worse is None and result.pairs[2].length_change.ci
    shown = to_markdown(outline_of(result))
    assert shown.startswith(f"### “{HEBREW}” is closest to base") and "different tokenizers" in shown
    assert "Mean score" not in shown + cftokens.to_html(result)
    open_report(page, result)
    assert page.locator(".trend").count() == 2
    check_page(page)


def test_the_kl_gates_alone_and_greedy_arms_still_get_their_table(cli):
    Path("p.txt").write_text("One\nTwo\nThree\n")
    line = "eval p.txt --models a b --samples 2 --max-new-tokens 8 -o e"
    assert "Passed" in cli(f"{line} --max-kl 50 --sequential").out
    assert "so it fails" in cli(f"{line} --max-kl 0.00001", status=3).out
    shown = cli(f"{line} --temperature 0").out
    assert "No KL can be had" in shown and "Flips" in shown
    assert "--scorer" in cli(f"{line} --max-drop 0.1", status=2).err


@pytest.mark.parametrize("rambling", [0, 0.02, 0.2])
def test_the_interval_of_the_change_in_length_holds_where_a_few_texts_ramble(rambling):
    generator, held = np.random.default_rng(1), 0
    truth = rambling * (200 / 50 - 1)
    for _ in range(100):
        a = generator.geometric(1 / 50, (60, 1)).astype(float)
        b = np.where(generator.random(a.shape) < rambling, 200, a)
        low, high = evaluation_of(0 * a, 0 * a, lengths=np.array([a, b])).pairs[0].length_change.ci
        held += low <= truth <= high
    assert held >= 95


def test_a_call_is_valid_if_it_parses_names_a_tool_and_fits_its_schema():
    parameters = {"type": "dict", "properties": {"port": {"type": "string"}}, "required": ["port"]}
    tools = [{"type": "function", "function": {"name": "tide", "parameters": parameters}}]
    calls = ['{"name": "tide", "arguments": {"port": "Oban"}}', '{"name": "wind", "arguments": {}}']
    calls += ['{"name": "tide", "arguments": {"port": 3}}', '{"name": "tide", "arguments": {"port" "Oban"']
    arms = [toys.scripted(f"<tool_call>{call}</tool_call>") for call in calls] + [toys.scripted("No.")]
    result = cftokens.evaluate(["When?"], arms, tools=tools, samples=1, no_cross=True, output="e")
    assert [model.valid_calls for model in result.models] == [1, 0, 0, 0, None]


def test_each_finished_evaluation_adds_a_line_to_the_history(folders):
    job = {"scorer": "regex:e", **JOB}
    first = cftokens.evaluate(PROMPTS, [folders["a"], folders["b"]], **job)
    with Path("e/history.jsonl").open("a") as file:
        file.write("a note of mine")
    second = cftokens.evaluate(PROMPTS, [folders["a"], folders["b"]], max_drop=0.001, **job)
    one, note, two = Path("e/history.jsonl").read_text().splitlines()
    one, two = json.loads(one), json.loads(two)
    assert note == "a note of mine" and (one["verdict"], two["verdict"]) == (None, "undecided")
    assert [arm["mean"] for arm in two["arms"]] == [model.mean for model in second.models]
    assert two["arms"][0]["revision"] != two["arms"][1]["revision"]
    assert two["changes"][0]["ci"] == list(second.pairs[0].best[1])
    assert "The trend" in cftokens.to_html(second) and "The trend" not in cftokens.to_html(first)


def test_the_arm_that_failed_leads_and_every_worse_prompt_can_be_read(page):
    good, bad = LUCK < 0.8, LUCK < 0.4
    result = GateOptions(max_drop=0.1).decided(evaluation_of(good, good, bad, names=("a", "sound", "broken")))
    worse = int((bad.sum(1) < good.sum(1)).sum())
    shown = to_markdown(outline_of(replace(result, scorer="number")))
    assert shown.index("broken:") < shown.index("sound:") and shown.index("a to broken: ") < shown.index("a to sound: ")
    assert f"Of 200 prompts, {worse} got worse and 0 got better." in shown
    open_report(page, result)
    assert "broken" in page.locator("details.examples[open] > summary").inner_text()
    assert page.locator("tr.row").count() == worse > 100
    page.locator("tr.row").last.click()
    assert page.locator("tr.opened .world").count() == 2
    check_page(page)
