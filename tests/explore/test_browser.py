import re
import threading
from dataclasses import replace

import programs
import pytest
from explore.test_app import holding, running
from page_checks import HEBREW, check_screen
from playwright.sync_api import expect
from report.test_html import MARKUP, written

import cftokens
from cftokens.base import home
from cftokens.base.errors import warn
from cftokens.explore import tree


@pytest.fixture
def explorer(page, folders):
    with running(folders["a"], folders["b"]) as address:
        page.goto(address)
        yield page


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
    expect(explorer.get_by_label("Coupling").locator("option")).to_have_text(["step", "clock"])
    explorer.get_by_label("Temperature").fill("1e-9")
    start(explorer)
    expect(explorer.get_by_role("alert")).to_contain_text("“Temperature” must be")
    explorer.get_by_label("Temperature").fill("1")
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
    expect(explorer.locator("#tree")).to_contain_text("cancelled")
    press(explorer, "Branch with these settings")
    settled(explorer, 2)
    expect(explorer.locator("#view")).to_contain_text("goes on from where")
    assert not explorer.locator("#view .text .fork").count()


def test_a_double_click_does_one_thing(explorer):
    expect(explorer.get_by_role("combobox", name="Model").locator("option")).to_have_count(2)
    explorer.get_by_label("Prompt").fill("Hi")
    with holding():
        explorer.get_by_role("button", name="Generate").dblclick(delay=150)
        expect(explorer.get_by_role("status")).to_contain_text("Generating")
    settled(explorer, 1)
    assert cftokens.Trace.load("last").finish_reason != "interrupted"
    explorer.locator("#view .tok").nth(9).dblclick(delay=150)
    expect(explorer.locator("#rivals")).to_be_visible()
    press(explorer, "Force it")  # nothing is typed, and no unseen space is taken for it
    expect(explorer.locator("#rivals")).to_be_visible()
    expect(explorer.locator("#tree a")).to_have_count(1)


def test_nothing_typed_is_lost(explorer):
    start(explorer)
    settled(explorer, 1)
    explorer.locator("#view .tok").first.click()
    explorer.get_by_label("Your own text").fill("mine")
    press(explorer, "Close")
    explorer.get_by_role("link", name="New prompt").click()
    expect(explorer.locator("#welcome")).to_be_visible()
    explorer.get_by_label("Prompt").fill("Half a thought")
    explorer.locator("#tree a").click()
    expect(explorer.get_by_label("Prompt")).to_have_value("Tell me a story.")
    explorer.locator("#view .tok").first.click()
    expect(explorer.get_by_label("Your own text")).to_have_value("mine")
    explorer.go_back()
    expect(explorer.locator("#rivals")).to_be_hidden()
    expect(explorer.get_by_label("Prompt")).to_have_value("Half a thought")


def test_back_during_a_generation_shows_the_earlier_branch_alone(explorer):
    start(explorer)
    first = settled(explorer, 1)
    explorer.get_by_role("link", name="New prompt").click()
    expect(explorer.locator("#welcome")).to_be_visible()
    with holding():
        start(explorer, "Hi")
        expect(explorer.locator("#arriving .line")).not_to_be_empty()
        explorer.go_back()
        assert settled(explorer, 2) == first
    expect(explorer.get_by_label("Prompt")).to_have_value("Tell me a story.")


def test_a_deleted_branch_leaves_nothing_showing(explorer):
    start(explorer)
    settled(explorer, 1)
    press(explorer, "Fresh noise")
    settled(explorer, 2)
    gone = explorer.url
    explorer.once("dialog", lambda dialog: dialog.accept())
    press(explorer, "Delete")
    assert len(settled(explorer, 1)) == len(cftokens.traces()) == 1
    explorer.goto(gone)
    expect(explorer.get_by_role("alert")).to_contain_text("no such branch")
    expect(explorer.locator("#view")).to_be_empty()


def test_a_system_prompt_a_prefill_and_an_observed_text_and_explain(explorer):
    explorer.get_by_text("More of the conversation").click()
    for label, text in {"System": "Be brief.", "Prefill": "So", "Observed": " Lyra met"}.items():
        explorer.get_by_label(label).fill(text)
    start(explorer)
    assert settled(explorer, 1) == [" Lyra met"]
    trace = cftokens.Trace.load("last")
    assert (trace.prompt.system, trace.prompt.prefill, trace.observed) == ("Be brief.", "So", True)
    explorer.get_by_label("System").fill("Be brief, and say why it is so at some length.")
    press(explorer, "Branch with these settings")
    settled(explorer, 2)
    label = explorer.locator("#tree [aria-current] span").first
    expect(label).to_contain_text("at some length.")
    assert label.evaluate("one => one.scrollWidth <= one.clientWidth")
    explorer.get_by_label("Scorer").select_option("length")
    press(explorer, "Explain")
    expect(explorer.locator("#explanation")).to_contain_text("Other tokens were tried")
    assert explorer.locator("#explanation .text :is(.effect3, .effect-3)").count()


def test_stored_traces_and_rows_open_and_scroll_into_view(page, folders, model):
    cftokens.run([f"Story {n}" for n in range(3)], model, output="r.jsonl", max_new_tokens=5)
    pieces = "|".join(["<think>", "Hm", "</think>", *[" word"] * 900])
    for number in range(30):
        written(pieces, prompt=f"Stored {number}").save(path := home.new_path())
        tree.link(path.stem, tree.Branch(None, f"Stored {number}", "", [], False))
    cftokens.generate("From the command line", model, max_new_tokens=5).save(home.new_path())
    with running(folders["a"], traces=["r.jsonl"]) as address:
        page.goto(f"{address}#{cftokens.traces()[-1].id}")
        expect(page.locator("#tree [aria-current]")).to_be_in_viewport()
        expect(page.locator(".tok", has_text="Hm")).to_be_hidden()
        for count, words in enumerate(("Story 2", "From the command"), 31):
            press(page, "Open a trace")
            page.get_by_label("Search the stored").fill(words.lower() + " r.jsonl#2" * (count == 31))
            page.locator("#traces li button", has_text=words).click()
            settled(page, count)
            expect(page.get_by_label("Prompt", exact=True)).to_have_value(re.compile(words))
        press(page, "Fresh noise")
        settled(page, 33)
        expect(page.locator("#view .world").last).to_be_in_viewport()


def stored(trace):
    """The id under which the command line would have kept a trace."""
    path = home.new_path()
    trace.save(path)
    return path.stem


def visit(page, id):
    page.evaluate("id => { location.hash = id }", id)
    expect(page.locator("#tree [aria-current]")).to_have_attribute("href", f"#{id}")


def explain_length(page):
    page.get_by_label("Scorer").select_option("length")
    press(page, "Explain")
    expect(page.locator("#explanation .lead")).to_be_visible()


def test_an_observed_text_with_no_change_only_goes_on(explorer, model):
    visit(explorer, stored(cftokens.observe("Hi", "Lyra met", model, max_new_tokens=12)))
    press(explorer, "Branch with these settings")
    observed, longer = settled(explorer, 2)
    expect(explorer.locator("#view .lead")).to_contain_text("Nothing differs within the observed text")
    assert "length limit" not in explorer.locator("#view .first footer").inner_text()
    assert "edit distance" not in explorer.locator("#view").inner_text() and not explorer.locator(".fork").count()
    continuation = "".join(explorer.locator(".text .continued").all_text_contents())
    assert continuation.split() and "".join(longer.removeprefix(observed).split()) == "".join(continuation.split())


def test_an_edit_a_question_and_its_result_outlast_reload_and_back_and_a_rival_opens(explorer):
    start(explorer)
    settled(explorer, 1)
    explorer.locator("#view .tok").nth(2).click()
    explorer.get_by_label("Your own text").fill("mine")
    explorer.reload()
    expect(explorer.get_by_label("Your own text")).to_have_value("mine")
    press(explorer, "Close")
    explorer.get_by_label("Right answer").fill("118")
    explorer.reload()
    expect(explorer.get_by_label("Right answer")).to_have_value("118")
    expect(explorer.locator("#rivals")).to_be_hidden()

    explorer.get_by_label("Right answer").fill("")
    explain_length(explorer)
    result = explorer.locator("#explanation .lead").inner_text()
    for leave in (explorer.go_back, explorer.reload):
        leave()
        expect(explorer.locator("#explanation .lead")).to_have_text(result)
        expect(explorer.get_by_label("Scorer")).to_have_value("length")

    promised = explorer.locator("#explanation details .line").first.text_content()
    for _ in range(2):  # the second time, the branch is there already
        explorer.locator("[data-rival]").first.press("Enter")
        expect(explorer.locator("#view .text")).to_have_count(2)
        assert settled(explorer, 2)[1] == promised
        explorer.go_back()
        expect(explorer.locator("#explanation .lead")).to_have_text(result)
    check_screen(explorer)


def test_a_cancelled_explain_says_so_and_a_second_enter_does_not_cancel(explorer, monkeypatch):
    explain, released = cftokens.explain, threading.Event()

    def held(trace, progress, **options):
        def hold(*counts):
            while not released.wait(0.02):
                progress(*counts)

        return explain(trace, progress=hold, **options)

    monkeypatch.setattr(cftokens, "explain", held)
    start(explorer)
    settled(explorer, 1)
    explorer.get_by_label("Scorer").select_option("length")
    explorer.get_by_role("button", name="Explain").press("Enter")
    expect(explorer.get_by_role("status")).to_have_text("Trying other tokens…")
    explorer.keyboard.press("Enter")
    assert explorer.get_by_role("status").inner_text() == "Trying other tokens…"
    explorer.keyboard.press("Tab")
    explorer.keyboard.press("Enter")
    expect(explorer.get_by_role("status")).to_have_text("Explain was cancelled.")
    expect(explorer.locator("#explanation")).to_contain_text("Explain was cancelled.")


def test_a_row_or_a_file_that_is_opened_again_after_a_restart_is_not_duplicated(page, folders, model):
    cftokens.run(["Hi"], model, output="r.jsonl", max_new_tokens=3)
    cftokens.generate("Ho", model, max_new_tokens=3).save("t.json")
    for _ in range(2):
        with running(folders["a"], traces=["r.jsonl", "t.json"]) as address:
            page.goto(f"{address}&open")
            page.locator("#traces li button", has_text="r.jsonl#0/0").click()
            expect(page.locator("#source")).to_have_text("Opened from r.jsonl#0/0.")
            assert page.request.post(address.replace("/?", "/api/traces?name=t.json&")).ok
        assert len(tree.branches()) == len(cftokens.traces()) == 2


def test_a_new_prompt_is_clean_and_a_branch_shows_what_it_was_made_with(explorer, model):
    made = {"prefill": "So", "top_k": 7, "presence_penalty": 0.5, "temperature": 1.3, "max_new_tokens": 5}
    id = stored(cftokens.generate("The real prompt", model, **made))
    explorer.get_by_text("More of the conversation").click()
    explorer.get_by_label("Observed").fill(" Lyra met")
    start(explorer)
    settled(explorer, 1)
    visit(explorer, id)
    explorer.get_by_label("Prompt", exact=True).fill("A draft")
    explorer.get_by_label("Prefill").fill("")
    explorer.reload()
    expect(explorer.get_by_label("Prompt", exact=True)).to_have_value("A draft")
    expect(explorer.locator("#unsent")).to_be_visible()
    assert explorer.locator("#view .prompt dd:visible").all_inner_texts() == ["The real prompt", "So"]
    expect(explorer.locator("#view header")).to_contain_text("top k 7 · presence penalty 0.5")
    press(explorer, "Discard")
    expect(explorer.get_by_label("Prefill")).to_have_value("So")

    explorer.get_by_role("link", name="New prompt").click()
    expect(explorer.locator("#welcome")).to_be_visible()
    clean = {"Observed": "", "Prefill": "", "Temperature": "0.7", "Max tokens": "128"}
    assert {label: explorer.get_by_label(label).input_value() for label in clean} == clean
    expect(explorer.get_by_label("Prompt", exact=True)).to_be_empty()


def test_a_branch_keeps_the_line_ends_of_its_prompt(explorer, model):
    root = cftokens.generate("One\r\nTwo", model, system="A\r\nB\rC", max_new_tokens=4)
    visit(explorer, stored(root))
    press(explorer, "Branch with these settings")
    settled(explorer, 2)
    assert cftokens.Trace.load("last").prompt == root.prompt
    expect(explorer.locator("#tree [aria-current]")).to_contain_text("no change")
    explorer.get_by_label("Prompt", exact=True).fill("One\nThree")
    press(explorer, "Branch with these settings")
    settled(explorer, 3)
    assert cftokens.Trace.load("last").prompt.question == "One\r\nThree"


def test_the_children_of_deleted_parents_can_be_told_apart(explorer, model):
    explorer.on("dialog", lambda dialog: dialog.accept())
    for count, prompt in enumerate(("About the sea", HEBREW), 1):
        root = stored(cftokens.generate(prompt, model, max_new_tokens=4))
        visit(explorer, root)
        press(explorer, "Branch with these settings")
        settled(explorer, count + 1)
        visit(explorer, root)
        press(explorer, "Delete")
        expect(explorer.locator("#tree a")).to_have_count(count)
    expect(explorer.locator("#tree a")).to_contain_text([HEBREW, "About the sea"])
    expect(explorer.locator("#tree a").first).to_contain_text("Its parent was deleted. Change: no change")
    check_screen(explorer)


def test_a_servers_trace_keeps_its_constraint_until_it_is_dropped(explorer, model):
    (path,) = home.served_paths(1)
    cftokens.generate("Hi", model, one_of=["yes", "no"], max_new_tokens=8).save(path)
    press(explorer, "Open a trace")
    explorer.locator("#traces li button", has_text=path.stem).click()
    settled(explorer, 1)
    press(explorer, "Fresh noise")
    assert settled(explorer, 2)[1] in ("yes", "no")

    explorer.locator("#view .tok").first.click()
    explorer.get_by_label("Your own text").fill("maybe")
    explorer.keyboard.press("Enter")
    expect(explorer.get_by_role("alert")).to_contain_text("with “Drop the constraint”")
    visit(explorer, path.stem)
    explorer.get_by_label("Drop the constraint").check()
    press(explorer, "Branch with these settings")
    assert settled(explorer, 3)[1] == cftokens.generate("Hi", model, max_new_tokens=8).text


def test_the_calls_of_an_episode_open_and_branch(page, folders, model):
    episode = cftokens.record("Hi", model, program=programs.program(programs.CONVERSATION), output="episode.json")
    replace(episode, id="p", sample=0, calls=episode.calls[:1], requests=episode.requests[:1]).save("run.jsonl")
    with running(folders["a"], traces=["episode.json", "run.jsonl"]) as address:
        page.goto(f"{address}&open")
        names = ["episode.json#0", "episode.json#1", "episode.json#2", "run.jsonl#p/0#0"]
        expect(page.locator("#traces li bdi")).to_have_text(names)
        page.locator("#traces li button").nth(2).click()
        reply = episode.calls[2].text.replace("\r", "\n")  # as HTML reads it
        assert settled(page, 1) == [reply]
        expect(page.locator("#source")).to_contain_text("call 2 of the episode episode.json")
        expect(page.locator("#view .prompt")).to_contain_text("Result 0")
        press(page, "Branch with these settings")
        assert settled(page, 2) == [reply, reply]
        press(page, "Open a trace")
        page.locator("#traces li button", has_text=names[3]).click()
        expect(page.locator("#tree [aria-current]")).to_contain_text("Call 0: Hi")


def test_back_works_after_the_explorer_began_with_its_list(explorer):
    start(explorer)
    settled(explorer, 1)
    explorer.goto(explorer.url.replace("#", "&open#"))
    settled(explorer, 1)
    press(explorer, "Fresh noise")
    assert len(settled(explorer, 2)) == 2
    explorer.go_back()
    expect(explorer.locator("#view .text")).to_have_count(1)


def test_a_warning_reaches_the_page_and_a_stored_text_is_not_called_lost(explorer, monkeypatch):
    generate = cftokens.generate
    monkeypatch.setattr(cftokens, "generate", lambda *given, **named: warn("Mind this.") or generate(*given, **named))
    start(explorer)
    expect(explorer.locator("#status")).to_have_text("Warning: Mind this.")
    explorer.route(re.compile("/api/branches/"), lambda route: route.abort())
    press(explorer, "Fresh noise")
    expect(explorer.locator("#status")).to_have_text("The result was stored.")
