"""The pages, in a browser."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from made_up import evaluation_of
from page_checks import HEBREW, check_page, open_report
from playwright.sync_api import expect
from report.test_html import HOSTILE, MARKUP, evaluated, written

import cftokens
from cftokens.attribution.token_results import ExplainedStep, Explanation
from cftokens.records.comparison import Comparison
from cftokens.report import run_rows

LONG = Comparison(written("|".join([" word"] * 512)), written("|".join([" word"] * 100 + [" other"] * 412)))


def focused_step(page):
    return int(page.locator(":focus").get_attribute("data-step"))


def test_hovering_shows_how_a_token_won(page):
    open_report(page, HOSTILE)
    page.locator(".tok").first.hover()
    for fact in ("probability 36.8%", "noise +0.50", f"runner-up “{MARKUP}”"):
        expect(page.get_by_role("tooltip")).to_contain_text(fact)
    assert page.locator("img, blink").count() == 0


def test_a_long_report_has_one_tab_stop_for_each_text(page):
    open_report(page, LONG)
    steps = []
    for key in ("Tab", "ArrowRight", "End", "d", "Home", "Tab", "Shift+Tab"):
        page.keyboard.press(key)
        steps.append(focused_step(page))
    assert steps == [100, 101, 511, 100, 0, 100, 0]
    page.keyboard.press("ArrowDown")
    assert 3 < focused_step(page) < 30
    expect(page.get_by_role("tooltip")).to_contain_text("above the runner-up")
    page.keyboard.press("Escape")
    expect(page.get_by_role("tooltip")).to_be_hidden()


def test_texts_that_meet_again_stand_level(page):
    open_report(page, Comparison(written("A|\n|Ending"), written("B" + "| long" * 80 + "|\n|Ending")))
    left, right = (token.bounding_box() for token in page.locator(".tok", has_text="Ending").all())
    assert left["y"] == right["y"] and left["x"] < right["x"]


@pytest.mark.parametrize("result", [Comparison(HOSTILE, written("x" * 300)), evaluated()])
def test_reports_fit_a_narrow_window_in_both_themes(page, result):
    page.set_viewport_size({"width": 360, "height": 700})
    open_report(page, result)
    backgrounds = set()
    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2 and page.evaluate("document.documentElement.scrollWidth") == 360


def test_notebook_views_leave_the_notebook_alone(page):
    notebook = "<div id=host><h1>A</h1><table><tr><td class='card note tok'>B</table><a href=#>C</a></div>"
    styles = """[...document.querySelectorAll('#host, #host *')].map((element) => getComputedStyle(element))
        .map((style) => [...style].map((name) => style.getPropertyValue(name)))"""
    page.set_content(notebook)
    before = page.evaluate(styles)
    page.set_content(notebook + HOSTILE._repr_html_() + Comparison(HOSTILE, HOSTILE)._repr_html_())
    assert page.evaluate(styles) == before
    page.locator(".text .tok").last.hover()
    page.evaluate("dispatchEvent(new Event('scroll'))")  # a scroll may be reported after the hover that followed it
    expect(page.get_by_role("tooltip")).to_contain_text("probability")


def test_same_noise_is_said_only_where_it_is_so(page, model):
    generated, observed = cftokens.generate("Hi", model, max_new_tokens=5), cftokens.observe("Hi", "Lyra", model)
    cases = {
        "Different noise": Comparison(observed, generated),
        "Same noise": cftokens.counterfactual(observed, temperature=2, max_new_tokens=5),
        "No noise in common": cftokens.counterfactual(generated, temperature=0),
        "Same seed, with steps out of line": Comparison(written("Ly|ra| sailed"), written("Lyra| sank", label="other")),
    }
    for words, comparison in cases.items():
        open_report(page, comparison)
        expect(page.locator(".noise")).to_contain_text(f"{words}:")


def test_the_race_is_about_the_marked_token_and_names_what_it_lacks(page):
    open_report(page, Comparison(written("Go| ho|me| now"), written("Go| homeward", label="other")))
    assert page.locator(".text .fork").all_text_contents() == ["ho", "homeward"]
    assert page.locator(".winner code").all_text_contents() == ["“ ho”", "“ homeward”"]
    expect(page.locator(".pair .card").first).to_contain_text("“ homeward” the other text's token is not among the 2")


def test_an_edit_shows_its_words_and_a_difference_of_prompts_is_marked(page, model):
    long = "Once upon a time.\n" * 40
    factual = cftokens.observe(long + "Who met him?", "Lyra met the captain", model, max_new_tokens=20)
    edits = [
        cftokens.counterfactual(factual, replace=("met", new), prompt=long + "Who told him?")
        for new in ("told", "said")
    ]
    open_report(page, *edits)
    assert page.locator("nav a").all_text_contents() == [
        f"{n}. “met” → “{new}”; prompt “met” → “told”" for n, new in ((1, "told"), (2, "said"))
    ]
    assert page.locator(".prompt mark").all_text_contents()[:2] == ["met", "told"]
    assert page.locator(".prompt dd").first.evaluate("one => one.scrollHeight <= one.clientHeight")


def test_characters_stay_whole(page):
    trace = written("🇯|🇵|👍|🏽|👩|\u200d|👧| م||رحبا|日||本")
    trace = replace(trace, steps=[replace(step, partial=not step.text) for step in trace.steps])
    open_report(page, Comparison(trace, written("🇯|🇴")))
    tokens = page.locator(".text").first.locator(".tok")
    assert tokens.all_text_contents() == ["🇯🇵", "👍🏽", "👩\u200d👧", "م", "رحبا", "日", "本"]
    assert set(tokens.evaluate_all("all => all.map((one) => getComputedStyle(one, '::after').content)")) == {"none"}


def test_thinking_stands_apart(page):
    open_report(page, written("<think>|Hm|</think>|\n|Yes"))
    assert page.locator(".thought .tok").all_text_contents() == ["<think>", "Hm", "</think>", "\n"]


def test_a_tap_shows_the_figures(page):
    open_report(page, LONG)
    for number in (3, 5):
        page.locator(".tok").nth(number).tap()
        expect(page.get_by_role("tooltip")).to_contain_text("above the runner-up")


def test_an_evaluation_opens_with_its_verdict_and_reads_on_a_phone_and_on_paper(page):
    page.set_viewport_size({"width": 375, "height": 700})
    evaluation = evaluated(("small", "large", "twin"))
    long = replace(
        evaluation.pairs[2].most_different[0]
        if evaluation.pairs[2].most_different
        else evaluation.pairs[0].most_different[0],
        prompt="Line\n" * 30,
    )
    open_report(
        page, replace(evaluation, pairs=(*evaluation.pairs[:2], replace(evaluation.pairs[2], most_different=(long,))))
    )
    expect(page.locator(".lead")).to_have_text("twin ranks first of the 3 arms.")
    expect(page.locator(".difference h2").first).to_be_in_viewport()
    assert page.locator(".standings tbody th").all_text_contents() == ["twin", "large", "small"]
    expect(page.locator("details[open]")).to_contain_text("Right answer gold", use_inner_text=True)
    assert page.locator(".plot img").first.evaluate("one => one.width / one.naturalWidth") > 0.8

    page.emulate_media(media="print", color_scheme="dark")
    prompt = page.locator("details:not([open]) .prompt dd", has_text="Line")
    assert prompt.evaluate("one => one.checkVisibility() && one.clientHeight > 600")
    styles = page.evaluate(
        "[getComputedStyle(document.body).backgroundColor, getComputedStyle(document.body).printColorAdjust]"
    )
    assert styles == ["rgb(255, 255, 255)", "exact"]


def test_figures_do_not_round_a_difference_away(page):
    scores = np.array([np.full((300, 2), 20_036.0), np.full((300, 2), 20_042.0), np.full((300, 2), 20_042.0)])
    texts = np.full(scores.shape, "a", dtype=object)
    texts[1, 0, 0] = "b"
    open_report(page, evaluation_of(*scores, texts=texts))
    for words in ("20,036", "20,042", "99.8%", "1 (tied)"):
        expect(page.locator("main")).to_contain_text(words)


def write_runs(count):
    for name, changed in {"a": (), "b": (3, 7), "c": (7, 11)}.items():
        with Path(f"{name}.jsonl").open("wb") as file:
            for n in range(count):
                text = f"🦜 Row {n} is " + (f"longer in {name} {MARKUP}" + "!" * n if n in changed else "short")
                replace(written(text, prompt=f"Ask {n}"), id=n, sample=0).save("row.json")
                file.write(Path("row.json").read_bytes())


def test_the_rows_of_three_runs_can_be_sorted_searched_filtered_and_opened(page, monkeypatch):
    write_runs(230)
    monkeypatch.setattr(run_rows, "_MOST_ROWS", 220)
    open_report(page, *cftokens.compare("a.jsonl", "b.jsonl", "c.jsonl", scorer="length"))
    rows = page.locator("tr.row th")
    assert rows.all_text_contents()[:4] == ["11/0", "7/0", "3/0", "0/0"]
    expect(page.locator("main")).to_contain_text("10 least different rows are left out")
    page.get_by_role("button", name="Show more").click()
    expect(rows).to_have_count(220)
    page.get_by_label("score changed").check()
    page.get_by_role("button", name="Row", exact=True).click()
    expect(rows).to_have_text(["3/0", "7/0", "11/0"])
    page.get_by_label("Search").fill("LONGER 11")
    rows.dblclick()
    texts = page.locator(".opened .line")
    assert (
        texts.all_text_contents()[:2] == ["🦜 Row 11 is short"] * 2
        and texts.first.locator("mark").text_content() == "short"
    )
    assert len({text.bounding_box()["y"] for text in texts.all()}) == 1 and not page.locator("img, blink").count()


def test_the_page_for_runs_says_how_each_was_made(page, model):
    short = {"max_new_tokens": 6, "samples": 2}
    cftokens.run([{"id": 0, "prompt": "Who met him?"}], model, output="a.jsonl", top_k=7, **short)
    cftokens.run(
        [{"id": 0, "prompt": "Who told him?"}], model, output="b.jsonl", temperature=0, system="Be brief.", **short
    )
    with pytest.warns(UserWarning):
        runs = cftokens.compare("a.jsonl", "b.jsonl", scorer="length")
    open_report(page, runs)
    first, second = page.locator(".run-totals article").all_inner_texts()
    assert model.info.label in first and "top k 7" in first and "temperature 0 " in second and "Be brief." in second
    mean = np.mean([len(row.text) for row in cftokens.read_run("a.jsonl")])
    assert f"Mean score {mean:g}" in first
    expect(page.locator("main")).to_contain_text("b.jsonl is greedy")
    page.locator("tr.row button").first.press("Enter")
    assert page.locator(".opened .prompt dd").all_text_contents() == ["Who met him?", "Be brief.", "Who told him?"]

    cftokens.counterfactual("a.jsonl", replace=("^.", "Z"), regex=True, output="edited.jsonl")
    open_report(page, cftokens.compare("a.jsonl", "edited.jsonl"))
    expect(page.locator(".changed")).to_contain_text("→ “Z”")
    page.locator("tr.row button").first.press("Enter")
    expect(page.locator(".opened")).to_contain_text("→ “Z”")


def test_printed_runs_have_every_row_and_name_only_the_filters_that_are_on(page):
    write_runs(230)
    runs = cftokens.compare("a.jsonl", "b.jsonl", scorer="length")
    long = replace(runs.every_row[0], prompt="Word " * 300 + "end.")
    open_report(page, replace(runs, every_row=(long, *runs.every_row[1:])))
    page.emulate_media(media="print")
    expect(page.get_by_role("status")).to_have_text("Showing 200 of 230 rows. The other 30 are not shown.")
    page.pdf()
    expect(page.locator("tr.row")).to_have_count(230)
    assert "score changed" not in page.locator("main").inner_text()
    prompt = page.locator(".asked div", has_text="end.")
    assert prompt.evaluate("one => one.scrollWidth <= one.clientWidth && one.clientHeight > 100")

    page.emulate_media(media="screen")
    page.get_by_label("score changed").check()
    expect(page.get_by_role("status")).to_have_text("Showing 2 of 2 rows whose score changed, out of 230 in all.")


def test_right_to_left_text_keeps_the_arrow_and_the_keys_the_right_way_round(page):
    open_report(page, Comparison(written("אחת| שתיים", prompt="שלום"), written("אחת| שלוש", prompt="עולם")))
    for sentence in (".changed", ".lead"):
        old, new = (quotation.bounding_box()["x"] for quotation in page.locator(f"{sentence} bdi").all())
        assert old < new
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    assert focused_step(page) == 0


def test_an_explanation_leads_with_what_was_asked_and_found_and_its_legend_is_true(page):
    steps = (
        ExplainedStep(2, " 128", 0.3, 1.0, -1.0, (-1.0, -1.0), " 118", 5, "It is 118."),
        ExplainedStep(1, " is", 0.2, 0.0, 0.0, (0.0, 0.0), " was", 6, "It was 128."),
        ExplainedStep(0, "It", 0.1),
    )
    page.set_viewport_size({"width": 375, "height": 700})
    open_report(page, Explanation(0, steps, 20, written("It| is| 128"), "number", "118"))
    lead, asked = page.locator("main > p").all_inner_texts()[:2]
    assert "“ 128” at step 2: with another token there, the average score is 1 and not 0" in lead
    assert "“number”" in asked and "“118”" in asked
    look = "one => [getComputedStyle(one).color, getComputedStyle(one).backgroundColor]"
    for token, meaning in enumerate(("not tried", "little or no effect", "lowered")):
        swatch = page.locator(".legend .swatch", has_text=meaning)
        assert page.locator(".tok").nth(token).evaluate(look) == swatch.evaluate(look)
    assert page.locator("table").evaluate("one => one.parentNode.scrollWidth <= one.parentNode.clientWidth")


def test_each_edit_is_described_as_it_was_made_and_steps_count_from_0(page, model):
    observed = cftokens.observe("Hi", "Lyra met the captain and the sea", model, max_new_tokens=30)
    first = cftokens.counterfactual(observed, replace=("captain", "cook")).counterfactual
    for factual, old, new in (
        (observed, " the", ""),
        (observed, "Lyra", ""),
        (first, "Lyra", ""),
        (first, "met", "saw"),
    ):
        comparison = cftokens.counterfactual(factual, replace=(old, new))
        open_report(page, comparison)
        assert page.locator(".changed strong").text_content() == f"“{old}” → “{new}”"
        assert "tokenizers" not in page.locator("main").inner_text()
        step = page.locator(".tok.fork").first.get_attribute("data-step")
        assert f"at step {step}," in page.locator(".lead").inner_text()
        assert page.locator("caption").first.inner_text().endswith(f"at step {step}")


def test_every_kind_of_page_meets_the_standard(page):
    first = written(f"{HEBREW}| אחת|{'x' * 200}", prompt=f"{HEBREW}\n" * 30)
    second = written(f"{HEBREW}| שתיים", prompt=MARKUP, label="organisation/a-model-with-a-long-name:4bit")
    steps = (ExplainedStep(1, " אחת", 0.3, 1.0, -1.0, (-1.0, -1.0), " שתיים", 5, HEBREW),)
    write_runs(12)
    for results in (
        [first],
        [Comparison(first, second)],
        [Comparison(first, second), Comparison(first, first)],
        [Explanation(0, steps, 20, first, "exact", HEBREW)],
        [cftokens.compare("a.jsonl", "b.jsonl", scorer="length")],
    ):
        open_report(page, *results)
        check_page(page)


@pytest.mark.parametrize(
    ("markup", "complaint"),
    [
        ("<p style='color: #222'>Dark</p>", "too faint in the dark theme"),
        ("<p style='width: 400px'>Wide</p>", "too wide"),
        (f"<p>{HEBREW}</p>", "right-to-left"),
        ("<p onclick='print()'>Click</p>", "keyboard"),
        ("<p style='height: 2px; overflow: auto'>Clipped</p>", "clipped"),
    ],
)
def test_the_standard_finds_each_kind_of_fault(page, markup, complaint):
    page.set_content(cftokens.to_html(written("Hi")).replace("</main>", f"{markup}</main>"))
    with pytest.raises(AssertionError, match=complaint):
        check_page(page)


def test_a_page_shows_where_a_constraint_overruled_the_model_and_each_tool_call(page, model):
    choices = [f"{HEBREW} {number}" for number in range(200)]
    trace = cftokens.generate("Hi", model, one_of=choices)
    open_report(page, trace)
    first = next(at for at, step in enumerate(trace.steps) if step.overruled)
    expect(page.locator("footer")).to_contain_text(f"step {first}")
    expect(page.locator("header .note").first).to_contain_text("constraint: one of 200 texts")
    assert page.locator(".constraint code").text_content().splitlines() == choices
    page.locator(".tok.overruled").first.hover()
    expect(page.get_by_role("tooltip")).to_contain_text("without the constraint")
    check_page(page)

    call = {"type": "function", "function": {"name": "look_up", "arguments": f'{{"word": "{HEBREW}"}}'}}
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
    open_report(page, replace(written("Done", prompt=history), tool_calls=[call]))
    for place in (".prompt", "footer"):
        expect(page.locator(place)).to_contain_text(f'look_up({{"word": "{HEBREW}"}})')
    check_page(page)
