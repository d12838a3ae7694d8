"""An evaluation at a terminal, in Markdown and on a page."""

import io
import re
from dataclasses import replace

import numpy as np
import pytest
from made_up import evaluation_of, outcomes_of
from markdown_it import MarkdownIt
from page_checks import HEBREW, check_page, open_report
from programs import program
from report.test_html import MARKUP, Page
from rich.console import Console

import cftokens
from cftokens.evaluation.estimators import Likelihoods
from cftokens.evaluation.gates import GateOptions
from cftokens.evaluation.intervals import ALPHA
from cftokens.evaluation.results import Example, Group
from cftokens.evaluation.summary import figures
from cftokens.report.evaluation_page import outputs
from cftokens.report.markdown import to_markdown
from cftokens.report.outline import Outline
from cftokens.report.outlines import outline_of
from cftokens.report.plot import error_plot
from cftokens.report.terminal import to_terminal

NOISE = np.random.default_rng(0).random((200, 4))
GOOD, BAD = NOISE < 0.7, NOISE < 0.3
LONG_NAME = "organisation/" + "Long" * 15


def at_terminal(evaluation):
    console = Console(file=io.StringIO(), width=10_000)
    console.print(to_terminal(outline_of(evaluation)))
    return console.file.getvalue()


def every_view(evaluation):
    """The text that a reader sees in each."""
    rendered = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(to_markdown(outline_of(evaluation)))
    page = cftokens.to_html(evaluation).partition("</h1>")[2]
    return [at_terminal(evaluation), Page(rendered).text.lstrip(), Page(page).text.lstrip()]


def gated(evaluation, **options):
    return GateOptions(**options).decided(evaluation)


def judged(verdicts, **more):
    return evaluation_of(10 + NOISE, 90 + NOISE, verdicts={(0, 1): verdicts}, ranked_by="judge", **more)


def with_groups(tables, values, **more):
    """The prompts are dealt out to the groups in turn, and the score stands for a metric too."""
    outcomes = outcomes_of(*tables, **more)
    groups = {}
    for number, value in enumerate(values):
        found = figures([outcomes.of_prompts(list(range(number, len(NOISE), len(values))))], ALPHA)[0]
        groups[value] = Group(found.prompts, found.models, found.pairs, {"pass@4": found})
    metrics = {"pass@4": figures([outcomes], ALPHA)[0]}
    return replace(evaluation_of(*tables, **more), by="topic", groups=groups, metrics=metrics)


def cross_scored():
    """One mean minus the other is above 0, and the cross-scored estimate is below."""
    a = np.tile([1.0, 0], (200, 2))
    b = a.copy()
    b[:8, 1] = 1
    weights = np.stack([np.where(scores, -0.15, 0.15) for scores in (a, b)])
    ones = np.ones(a.shape)
    return evaluation_of(a, b, likelihoods={1: Likelihoods(weights, ones / 100, None, 0 * ones, ones, 0)})


@pytest.mark.parametrize(
    ("make", "answer"),
    [
        (lambda: evaluation_of(GOOD, BAD), r"b scores 0\.\d{3} lower than a\."),
        (lambda: evaluation_of(GOOD, GOOD), r"This study finds no clear difference between a and b\."),
        (lambda: evaluation_of(GOOD, GOOD, twins={(0, 1)}), r"b and a have the same model, prompts and settings"),
        (lambda: evaluation_of(BAD, GOOD, GOOD), r"b and c rank first of the 3 arms\."),
        (lambda: judged(-1.0 * GOOD), r"The judge prefers a to b\."),
        (lambda: gated(evaluation_of(GOOD, GOOD), max_drop=0.05), r"Passed: a drop .* 0\.05 from a to b is ruled out"),
        (lambda: gated(evaluation_of(BAD, BAD, GOOD), max_drop=0.05), r"Passed: each of the 2 gates"),
        (lambda: gated(evaluation_of(GOOD, GOOD, BAD), max_drop=0.05), r"Failed: there is a drop .* from a to c\."),
        (
            lambda: gated(evaluation_of(GOOD, GOOD), max_drop=0.001),
            r"Undecided, so it fails: this study cannot rule out a drop",
        ),
        (lambda: gated(evaluation_of(GOOD, BAD), max_drop=0.1, max_kl=1), r"Failed: .*, and 1 other gate failed too"),
    ],
)
def test_every_view_leads_with_the_one_answer(make, answer, monkeypatch):
    monkeypatch.setattr("cftokens.report.evaluation_page.error_plot", lambda *_: b"")  # it is slow to draw
    for text in every_view(make()):
        assert re.match(answer, text), text[:200]
        assert "None" not in text


def test_a_change_that_is_not_the_subtraction_says_why_and_keeps_its_sign():
    evaluation = gated(cross_scored(), max_drop=0.01)
    for text in every_view(evaluation):
        assert "0.500" in text and "0.510" in text
        (change,) = re.findall(r"Change from a to b: (−0\.\d{3})", text)
        assert f"(change {change}, " in text
        assert "One mean minus the other is +0.010, but the figure above is a better estimate, because" in text
        assert text.count("independent runs would need") <= 2  # a page repeats it under the plot
        assert not re.search(r"[Cc]oupling|variance ratio|pick flips|\de[-−]\d", text)


def test_the_prompts_that_differ_most_are_a_table_of_what_tells_them_apart():
    outcomes = outcomes_of([[1, 1], [1, 1], [1, 0]], [[0, 0], [1, 1], [1, 1]])
    items = [replace(item, prompt=f"Answer the question below in a word. {item.id}?") for item in outcomes.items]
    shown = at_terminal(evaluation_of(*outcomes.scores, items=items))
    assert re.search(r"Id +Prompt +a +b *\n─+\np0 +…p0\? +1 +0 *\np2 +…p2\? +0.5 +1", shown)


def test_a_judges_study_shows_wins_and_no_lengths(page):
    evaluation = judged(-1.0 * GOOD)
    shown = at_terminal(evaluation)
    assert "Mean score" not in shown
    assert re.search(r"Arm +Rank +Wins *\n─+\na +1 +8\d\.\d%", shown)
    assert re.search(r"The judge preferred *\n─+\np\d+ +Prompt \d+ +a", shown)
    open_report(page, evaluation)
    check_page(page)
    assert page.locator(".world.first .tag").count() == 5
    assert page.locator(".world.second .tag").count() == 0


def test_groups_say_where_the_loss_lies_and_what_is_left_out():
    b = GOOD.copy()
    b[1::2] = False
    for text in every_view(with_groups((GOOD, b), ["kept", "lost"])):
        assert "A change is clear in 1 of the 2 groups: “lost”." in text
        assert len(re.findall(r"−0\.\d{3}\* \(", text)) == 3  # the group's score, its metric, and the whole metric
    terminal, _, page = every_view(with_groups((GOOD, b), [f"g{n}." for n in range(40)]))
    assert "These 30 of the 40 groups changed most" in terminal
    assert all(f"g{n}." in page for n in range(40))


def test_a_users_text_stays_text_in_markdown():
    names = ["a|b *c* `d` <b>e</b>", "1. [f](g) ~~h~~ $i$ &amp; \\"]
    values = ["@octocat #12", "x :smile: https://example.com", "line\n# break \x1b[31m"]
    markdown = to_markdown(outline_of(gated(with_groups((GOOD, BAD), values, names=names), max_drop=0.1)))
    rendered = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)
    assert set(re.findall(r"<(\w+)", rendered)) == {"h3", "h4", "p", "table", "thead", "tbody", "tr", "th", "td"}
    assert all(text in Page(rendered).text for text in (*names, *values[:2], r"line # break \x1b[31m"))
    assert "<!--" not in to_markdown(
        outline_of(gated(evaluation_of(GOOD, BAD, names=["smol", "smol:8bit:kv4"]), max_drop=0.1))
    )
    assert not re.search("@octocat|#12|:smile:|https://", markdown)


def test_a_page_with_everything_on_it_meets_the_standard(page):
    shares = {"cut_off": np.array([BAD, GOOD]), "failed": np.array([BAD, BAD]), "finds_answers": True}
    tables = (np.where(BAD, np.nan, GOOD), BAD)
    more = {"names": [f"{HEBREW} {MARKUP}", LONG_NAME], "markup": f" {HEBREW} {'x' * 80}", **shares}
    evaluation = gated(with_groups(tables, [HEBREW, "y" * 80], **more), max_drop=0.01)
    message = "The study stopped after 800 of 8,000 rows an arm (10%), because every gate is decided."
    open_report(page, replace(evaluation, stopped="decided", stop_message=message, confidence=0.9975))
    check_page(page)
    text = page.locator("main").inner_text()
    assert all(words in text for words in (message, "99.75% interval", "Failed is the share of episodes"))


@pytest.mark.filterwarnings("ignore:Outputs were cut off")
def test_a_page_gives_each_arms_model_settings_and_whole_system_prompt(page, folders):
    system = "Think about the sea, " * 12 + "and say THE END."
    options = {"scorer": "length", "samples": 1, "max_new_tokens": 2, "seed": 7, "top_k": 5, "no_cross": True}
    arms = {"old": {"model": folders["a"], "system": "Be brief."}, "new": {"model": folders["a"], "system": system}}
    open_report(page, cftokens.evaluate(["Hi"], arms=arms, output="study", **options))
    check_page(page)
    old, new = page.locator(".arm").all_inner_texts()
    assert all(words in old for words in (folders["a"], "seed 7", "temperature 0.7", "top k 5", "Be brief."))
    assert system in new


@pytest.mark.filterwarnings("ignore")
def test_a_program_that_fails_before_any_call_is_shown(folders):
    programs = {"program": program("sys.exit(1)", "old.py"), "to_program": program("print(len(ask(PROMPT)))", "new.py")}
    evaluation = cftokens.evaluate(["Hi"], {"a": folders["a"]}, scorer="regex:.", samples=1, output="e", **programs)
    assert list(evaluation.to_pandas()["failed"]) == [True, False]
    terminal, _, page = every_view(evaluation)
    assert re.search(r"No answer +Failed +Unknown *\n(.*\n)*a.* 100% +100% +100%", terminal)
    assert re.search("Program: .*old.py", page)


def test_an_examples_thinking_is_told_from_its_reply_where_its_text_has_no_markers():
    texts, replies = np.array([[["Hmm.Yes"]], [["No"]]], dtype=object), np.array([[["Yes"]], [[None]]])
    (example,) = evaluation_of([[1]], [[0]], texts=texts, replies=replies).pairs[0].most_different
    assert [(one.reasoning, one.reply) for one in outputs(example)] == [("Hmm.", "Yes"), (None, "No")]


def test_the_sentence_on_groups_counts_a_star_in_a_metric():
    flat, fallen = with_groups([GOOD, GOOD], "xy"), with_groups([GOOD, BAD], "xy")
    groups = {value: replace(group, metrics=fallen.groups[value].metrics) for value, group in flat.groups.items()}
    assert all("A change is clear in 2 of" in view for view in every_view(replace(flat, groups=groups)))


def test_a_study_that_stopped_early_says_what_it_did_not_run():
    stopped = replace(with_groups([GOOD, BAD], "xy"), planned_prompts=900, groups_not_run=("z",))
    assert all("200 of the 900 prompts" in view and "any prompt of “z”" in view for view in every_view(stopped))


def test_terms_are_explained_on_the_page_alone():
    assert ["An arm is one" in view for view in every_view(evaluation_of(GOOD, BAD))] == [False, False, True]


def test_in_markdown_a_right_to_left_name_leaves_a_sign_in_its_place(page):
    outline = Outline("", [f"From a to {HEBREW}: −0.4"])
    page.set_content(MarkdownIt("commonmark").render(to_markdown(outline)))
    sign, digit = page.evaluate("""() => ["−", "0"].map((one) => {
      const text = document.querySelector("p").firstChild, range = new Range(), at = text.data.indexOf(one);
      range.setStart(text, at), range.setEnd(text, at + 1);
      return range.getBoundingClientRect().left;
    })""")
    assert sign < digit


@pytest.mark.filterwarnings("error:Glyph")
def test_a_plot_numbers_an_arm_whose_name_its_font_lacks():
    evaluation = evaluation_of(GOOD, BAD)
    models = (evaluation.models[0], replace(evaluation.models[1], name="模型 🦜"))
    named = replace(evaluation, models=models, pairs=(replace(evaluation.pairs[0], b="模型 🦜"),))
    assert b"to arm 2" in error_plot(named, "svg")


def test_a_page_tells_of_a_cut_prompt_another_template_and_an_empty_text(page, model):
    options = {"template": "{q}", "to_template": "Say: {q}", "samples": 1, "max_new_tokens": 3, "no_cross": True}
    study = cftokens.evaluate([{"q": "Hi"}], [model], scorer="length", output="e", **options)
    example = Example(0, "Hi\n" * 40, 1, 0, 0, "Yes", "")
    open_report(page, replace(study, pairs=(replace(study.pairs[0], most_different=(example,)),)))

    def style(selector, part):
        return page.locator(selector).last.evaluate(f"(one) => ({{ ...getComputedStyle(one, '{part}') }})")

    assert [style(dd, "::after")["visibility"] for dd in (".examples dd", ".arm dd")] == ["visible", "hidden"]
    assert style(".examples .line", "::before")["content"] == '"(no text)"'
    assert "given each prompt in other words" in page.locator(".examples").inner_text()
