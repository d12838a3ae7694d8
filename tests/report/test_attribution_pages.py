"""The pages of `locate` and of `explain --of prompt`, in a browser."""

from dataclasses import replace

import pytest
from page_checks import HEBREW, check_page, open_report
from playwright.sync_api import expect
from report.test_html import MARKUP, written

from cftokens.attribution.layer_results import Keep, LocatedPart, Location
from cftokens.attribution.prompt_results import ExplainedPart, PromptExplanation

NAME = f"/models/{HEBREW}/{'long' * 20}"
MODULES = [f"self_attn.{letter}_proj" for letter in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]


def located(by):
    modules = [None] if by == "layer" else MODULES
    parts = [LocatedPart(layer, module, 0.001 * (1 + layer % 5), 0.01) for layer in range(32) for module in modules]
    parts[9] = replace(parts[9], kl=0.02)
    parts += [LocatedPart(None, name, 0, 0) for name in ("embeddings", "head")]
    parts.sort(key=lambda part: -part.kl)
    keep = Keep(f"{NAME}:4bit:keep=4+9", (4, 9), 20_000_000)
    return Location(NAME, f"{NAME}:4bit", by, 8, 300, 0.2, 0.1, tuple(parts), keep)


def test_layers_are_drawn_in_their_order_with_bars_to_scale(page):
    open_report(page, located("layer"))
    check_page(page)
    expect(page.locator(".lead")).to_contain_text("most in layer 9, and then in layer 4.")
    expect(page.locator(".advice")).to_contain_text("20.0 MB")
    names = page.locator(".bars tbody th").all_inner_texts()
    assert (names[0], names[1], names[10], names[-1]) == ("the embeddings", "layer 0", "layer 9 (keep)", "the head")
    widths = [bar.bounding_box()["width"] for bar in page.locator(".bar").all()]
    assert widths[10] == pytest.approx(4 * widths[5], rel=0.02)


def test_modules_are_drawn_in_a_grid_and_all_figures_are_reached_by_keyboard(page):
    open_report(page, located("module"))
    assert page.locator(".shades td").count() == 32 * 7
    strongest = page.get_by_title("self_attn.v_proj in layer 1:")
    assert strongest.evaluate("(cell) => cell.style.getPropertyValue('--share')") == "1.000"
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert page.locator(".bars tbody tr:visible").count() == 32 * 7
    check_page(page)


def test_a_prompts_parts_are_shown_as_text_in_their_order(page):
    parts = (
        ExplainedPart(2, 0, HEBREW, 9.0, f"{MARKUP} other", effect=1),
        ExplainedPart(0, 0, MARKUP + "x" * 200, 0.5, HEBREW, cut_off=True),
        ExplainedPart(1, 0, "Idle.", -0.2, "The same", effect=0),
    )
    open_report(page, PromptExplanation(1, parts, 3, 30, written("The| same"), 3, "contains", HEBREW))
    check_page(page)
    expect(page.locator(".lead")).to_contain_text("without which it is 0 and not 1")
    assert page.locator(".part").all_inner_texts() == [parts[1].text, "Idle.", HEBREW]
    assert page.locator("summary").count() == 2
    expect(page.locator("summary").last).to_contain_text("cut off by --budget")
    assert page.locator("img, blink").count() == 0
