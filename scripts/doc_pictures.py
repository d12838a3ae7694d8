"""Retakes the screenshots in docs/images, from real models. It needs chromium on the path, and the test tools."""

import os
import shutil
import tempfile
import threading
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

import cftokens
from cftokens.explore.allowed_models import AllowedModels
from cftokens.explore.app import ExplorerServer
from cftokens.server.listening import listen
from cftokens.server.loopback import LOOPBACK

IMAGES = Path(__file__).parents[1] / "docs/images"
SUM = "Emma has 97 apples and gets 21 more. How many apples does Emma have now? Answer in one sentence."


def reports(page: Page) -> None:
    wrong_sum = cftokens.generate(SUM, "smol", seed=1005)
    explanation = cftokens.explain(wrong_sum, scorer="number", answer=118)
    sky = cftokens.generate("Why is the sky blue?", "smol", max_new_tokens=60)
    comparison = cftokens.counterfactual(sky, "smol:4bit")
    page.set_viewport_size({"width": 1100, "height": 300})
    for name, result in (("explain", explanation), ("counterfactual", comparison)):
        page.set_content(cftokens.to_html(result))
        page.screenshot(path=IMAGES / f"{name}.png", full_page=True)


def explorer(page: Page) -> None:
    server = ExplorerServer(AllowedModels(["smol-135m", "smol"], {}))
    with listen(0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        page.set_viewport_size({"width": 1280, "height": 900})
        page.goto(f"http://{LOOPBACK}:{listener.getsockname()[1]}/?token={server.token}")
        page.locator("[name=model] option").first.wait_for(state="attached")
        page.get_by_label("Prompt").fill("Tell me a story about a lighthouse.")
        page.get_by_label("Max tokens").fill("48")
        page.get_by_role("button", name="Generate").click()
        page.get_by_role("button", name="Fresh noise").click()
        page.locator("#tree a").nth(1).wait_for()

        page.locator("#tree a").first.click()
        page.locator("#view .world.second").wait_for(state="detached")
        page.locator("#view .tok:is(.narrower, .narrowest)").nth(1).click()
        page.locator("#rivals [data-new]").first.click()
        page.locator("#view .fork").first.wait_for()
        page.locator("#tree [aria-current]").focus()  # or the focused token's figures would cover the text
        page.mouse.move(0, 0)
        page.screenshot(path=IMAGES / "explorer.png")
        server.should_exit = True
        thread.join()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, sync_playwright() as playwright:
        os.environ["CFTOKENS_HOME"] = home
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(600_000)
        reports(page)
        explorer(page)
