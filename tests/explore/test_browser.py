import re
import shutil
from pathlib import Path

import pytest
from explore.test_app import PATIENCE, holding, running
from playwright.sync_api import expect, sync_playwright
from report.test_html import HOSTILE, MARKUP, evaluated, written

import cftokens
from cftokens.core.comparison import Comparison

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH; install it to run the browser tests")
expect.set_options(timeout=PATIENCE * 1000)

LONG = Comparison(written("|".join([" word"] * 512)), written("|".join([" word"] * 100 + [" other"] * 412)))


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """A page on which an uncaught error, or a request to another host, fails the test."""
    faults = []
    with browser.new_context() as context:
        context.on("weberror", lambda error: faults.append(error.error))
        context.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: faults.append(route.request.url))
        yield context.new_page()
    assert not faults


@pytest.fixture
def explorer(page, folders):
    with running(folders["a"], folders["b"]) as address:
        page.goto(address)
        yield page


def open_report(page, *results):
    Path("report.html").write_text(cftokens.to_html(*results), encoding="utf-8")
    page.goto(Path("report.html").absolute().as_uri())


def press(page, name):
    page.get_by_role("button", name=name).click()


def start(page, prompt="Tell me a story."):
    expect(page.get_by_role("combobox", name="Model").locator("option")).to_have_count(2)
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Max tokens").fill("16")
    press(page, "Generate")


def settled(page, branches):
    """The texts in view, once the tree has so many branches."""
    expect(page.locator("#tree a")).to_have_count(branches)
    expect(page.locator("#view")).to_be_visible()
    return page.locator("#view .text").all_text_contents()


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
    expect(page.get_by_role("tooltip")).to_contain_text("won by")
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
    expect(page.get_by_role("tooltip")).to_contain_text("probability")


def test_a_rival_is_picked_by_keyboard(explorer):
    start(explorer)
    (original,) = settled(explorer, 1)
    explorer.keyboard.press("Enter")
    rival = explorer.locator("dialog button:focus")
    expect(rival).to_be_visible()
    label = rival.text_content()
    explorer.keyboard.press("Enter")
    left, right = settled(explorer, 2)
    assert left == original != right
    expect(explorer.locator("#tree [aria-current]")).to_contain_text(label)

    explorer.locator("#tree [aria-current]").focus()
    explorer.keyboard.press("ArrowLeft")
    explorer.keyboard.press("Enter")
    expect(explorer.locator("#view .text")).to_have_count(1)


def test_own_text_is_forced_shown_as_text_and_kept(explorer):
    start(explorer, MARKUP)
    settled(explorer, 1)
    explorer.locator("#view .tok").nth(3).click()
    explorer.get_by_label("Your own text").fill(MARKUP)
    explorer.keyboard.press("Enter")
    texts = settled(explorer, 2)
    assert MARKUP in texts[1] and explorer.locator("img, blink").count() == 0

    explorer.reload()
    assert settled(explorer, 2) == texts
    with explorer.expect_download() as download:
        explorer.get_by_role("link", name="Download trace").click()
    assert cftokens.Trace.load(download.value.path()).token_ids == cftokens.Trace.load("last").token_ids


def test_settings_keep_the_noise_and_fresh_noise_does_not(explorer, folders):
    start(explorer)
    settled(explorer, 1)
    explorer.get_by_role("combobox", name="Model").select_option(folders["b"])
    explorer.get_by_label("Temperature").fill("1.5")
    press(explorer, "Branch with these settings")
    settled(explorer, 2)
    trace = cftokens.Trace.load("last")
    assert (trace.model.label, trace.settings.temperature, trace.seed) == (folders["b"], 1.5, 42)
    expect(explorer.locator("#view")).to_contain_text("Same noise")
    press(explorer, "Fresh noise")
    settled(explorer, 3)
    expect(explorer.locator("#view")).to_contain_text("Different noise")


def test_errors_appear_in_the_page(explorer):
    explorer.get_by_label("Coupling").select_option("stream")
    start(explorer)
    expect(explorer.get_by_role("alert")).to_contain_text("cftokens build-vocab")
    explorer.get_by_label("Coupling").select_option("step")
    press(explorer, "Generate")
    settled(explorer, 1)
    expect(explorer.get_by_role("alert")).to_be_hidden()


def test_two_tabs_wait_and_cancel_on_their_own(explorer):
    other = explorer.context.new_page()
    other.goto(explorer.url)
    with holding():
        start(explorer)
        expect(explorer.locator("#arriving .line")).not_to_be_empty()
        start(other)
        expect(other.get_by_role("status")).to_contain_text("Waiting")
        other.keyboard.press("Escape")
        expect(other.get_by_role("status")).to_contain_text("Nothing was stored")
        expect(explorer.get_by_role("status")).to_contain_text("Generating")
        press(explorer, "Cancel")
        expect(explorer.locator("#view")).to_contain_text("interrupted")
