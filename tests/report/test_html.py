import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from made_up import evaluation_of

import cftokens
from cftokens.evaluation.run_comparison import RunComparison
from cftokens.options.settings import Settings
from cftokens.records.comparison import Comparison
from cftokens.records.trace import ModelInfo, Rival, Step, Trace
from cftokens.report import layout
from cftokens.report.html import to_html
from cftokens.text import replies
from cftokens.text.prompt import Prompt

MARKUP = '"><img src=x onerror="window.hacked=1"></script><blink>'


def written(pieces, prompt="Go on.", label="toy", finish_reason="length", margin=3.0):
    """A trace whose tokens are `pieces`, split at each bar."""
    texts = pieces.split("|") if pieces else []
    ids = [int.from_bytes(text.encode()[-4:]) for text in texts]
    steps = [
        Step(token, text, at, -1.0, 0.5, margin, Rival(7, MARKUP, -2.0, -1.5))
        for at, (token, text) in enumerate(zip(ids, texts, strict=True))
    ]
    model = ModelInfo(label, label, "0", "float32", None, None, "cpu", label)
    text, asked = "".join(texts), Prompt.of(prompt)
    parts = replies.parse(text)
    output = (parts.reasoning, parts.reply, asked.tool_calls_in(parts, 42))
    return Trace(1, text, finish_reason, 42, model, asked, Settings(), 1, {}, {}, [0], ids, steps, *output)


def evaluated(names=("small", "large"), prompts=60, samples=6, **more):
    noise = np.random.default_rng(0).random((prompts, samples))
    scores = [noise < 0.4 + 0.3 * model for model in range(len(names))]
    return evaluation_of(*scores, names=names, markup=f" {MARKUP}", **more)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.append(dict(attributes))

    def handle_data(self, data):
        if self.lasttag not in ("style", "script"):
            self.text += data

    def values(self, name):
        return [attributes[name] for attributes in self.attributes if name in attributes]


def marked(column, mark):
    return [token.step.text for row in column.rows for token in row if mark in token.marks]


def lines(column):
    return ["".join(token.text for token in row) for row in column.rows]


HOSTILE = written(f"a|{MARKUP}", prompt=MARKUP, label=MARKUP)


@pytest.mark.parametrize("result", [HOSTILE, Comparison(HOSTILE, written("a|b")), evaluated([MARKUP, "$b$"])])
def test_markup_is_text_and_nothing_is_fetched(result):
    for page in Page(to_html(result)), Page(result._repr_html_()):
        assert MARKUP in page.text
        assert "blink" not in page.tags and not page.values("onerror") and page.tags.count("script") == 1
        assert all(address.startswith(("data:", "#")) for address in page.values("src") + page.values("href"))


def test_rows_start_level_where_texts_meet_again_across_tokenizers():
    a = written("Ly|ra| sailed| far| away|.|\n|The| sea| was| calm|.")
    b = written("L|y|ra| sailed| home| at| last|.\n|The| sea| was| cal|m.", label="other")
    left, right = layout.side_by_side(Comparison(a, b))
    assert lines(left) == ["Lyra sailed far away.\n", "The sea was calm."]
    assert lines(right) == ["Lyra sailed home at last.\n", "The sea was calm."]
    assert (marked(left, "fork"), marked(right, "fork")) == ([" far"], [" home"])
    assert (marked(left, "differs"), marked(right, "differs")) == ([" far", " away"], [" home", " at", " last"])


@pytest.mark.parametrize("other", ["b", "c"])
def test_columns_of_real_traces_lose_no_text(folders, model, other):
    factual = cftokens.generate("Tell me a story.", model, max_new_tokens=60)
    comparison = cftokens.counterfactual(factual, folders[other])
    left, right = layout.side_by_side(comparison)
    assert ("".join(lines(left)), "".join(lines(right))) == (factual.text, comparison.counterfactual.text)
    assert len(left.rows) == len(right.rows)
    assert f"at step {comparison.rivals[0].step}" in Page(to_html(comparison)).text


@pytest.mark.parametrize(("margin", "marks"), [(0.1, ["narrowest"]), (1.0, ["narrow"]), (4.0, []), (None, [])])
def test_tokens_are_shaded_by_their_margin(margin, marks):
    assert layout.alone(written("a", margin=margin)).rows[0][0].marks == marks


def test_details_need_no_script():
    (details,) = Page(written("a")._repr_html_()).values("title")
    assert details.splitlines() == [
        "Step 0: “a”",
        "probability 36.8%, noise +0.50, total −0.50",
        "its total was 3.00 above the runner-up's",
        f"runner-up “{MARKUP}”",
        "probability 13.5%, noise −1.50, total −3.50",
    ]


def test_steps_without_text_or_scores_are_described():
    steps = [Step(1, "", 0, None, None, None, None, forced=True, partial=True), Step(2, "é", 0, -50, None, None, None)]
    assert Page(to_html(replace(written("|é"), steps=steps))).values("title") == [
        "Step 0: part of a character\nprobability –, noise –, total –\nforced by an edit, not sampled\n\n"
        "Step 1: “é”\nprobability <0.1%, noise –, total –"
    ]


@pytest.mark.parametrize("shorter", ["", "One| two"])
def test_a_text_that_was_cut_off_diverges_at_its_end(shorter):
    page = Page(to_html(Comparison(written(shorter), written("One| two| three"))))
    assert "The text had ended." in page.text
    assert sum(title.startswith("First difference") for title in page.values("title")) == 2


def test_equal_texts_have_no_divergence():
    page = Page(to_html(Comparison(written("One| two"), written("On|e two"))))
    assert "The texts are identical." in page.text
    assert {name for name in page.values("class") if name.startswith("tok")} == {"tok"}


def test_the_page_says_what_changed_and_whether_the_noise_did():
    a = written("a")
    b = replace(written("b", prompt="Stop."), seed=1, settings=Settings(seed=1, top_k=5))
    assert "Same noise" in Page(to_html(Comparison(a, a))).text
    text = Page(to_html(Comparison(a, b))).text
    assert all(
        part in text
        for part in ("Different noise", "seed 42 → 1; top k 0 → 5; prompt “Go on.” → “Stop.”", "Go on.", "Stop.")
    )


def test_several_comparisons_get_an_index():
    page = Page(to_html(*(Comparison(written("a"), written(text)) for text in "abc")))
    assert page.values("href") == [f"#{name}" for name in page.values("id")] and len(page.values("id")) == 3


def test_an_evaluation_shows_differences_the_plot_and_examples():
    evaluation = evaluated(verdicts={(0, 1): np.full((60, 6), -1)})
    pair, page = evaluation.pairs[0], Page(to_html(evaluation))
    expected = [f"{pair.difference:+.3f}", f"{pair.ci[0]:+.3f} to {pair.ci[1]:+.3f}", pair.verdict, "By the judge"]
    assert all(part in page.text for part in expected + [example.prompt for example in pair.most_different])
    assert page.values("src")[0].startswith("data:image/svg+xml")


@pytest.mark.parametrize("names", [["alone"], ["a", "b"]])
def test_an_evaluation_of_one_sample_has_no_intervals(names):
    text = Page(to_html(evaluated(names, prompts=1, samples=1))).text
    assert "no interval" in text and "None" not in text


def test_two_runs_are_summed_up():
    text = Page(to_html(RunComparison(1200, 3, 0.25, 0.4, 0))).text
    assert all(part in text for part in ("1,200", "25.0%", "40.0%", "after 0 characters"))


@pytest.mark.parametrize("results", [(), ("a.json",), ([HOSTILE],), (HOSTILE, HOSTILE)])
def test_anything_else_is_refused(results):
    with pytest.raises(cftokens.InputError, match="Cannot make a report of"):
        to_html(*results)


def test_a_report_needs_no_torch():
    HOSTILE.save("trace.json")
    code = "import cftokens, sys; cftokens.to_html(cftokens.compare('trace.json', 'trace.json')); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jinja2" in modules and "torch" not in modules
