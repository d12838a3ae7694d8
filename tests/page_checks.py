"""What every page must do, checked in a browser.

    def test_my_page(page):
        open_report(page, my_result)
        check_page(page)

Give the result some right-to-left text, such as HEBREW, and a long word, wherever a user's text can appear.
"""

from pathlib import Path

import cftokens

HEBREW = "שלום עולם"
PHONE = {"width": 375, "height": 700}

_PRELUDE = """
const visible = (selector) => [...document.querySelectorAll(selector)].filter((one) => one.checkVisibility());
const name = (one) => `${one.localName}.${one.getAttribute("class") ?? ""}: ${one.textContent.trim().slice(0, 40)}`;
const texts = visible("body *").filter(
  (one) => [...one.childNodes].some((child) => child.nodeType === Node.TEXT_NODE && child.data.trim())
);
"""

# Contrast as WCAG 2 defines it. A canvas lays the backgrounds over each other, whatever notation they are in.
_FAINT = """
const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
const luminance = (colours) => {
  for (const colour of colours) {
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
  }
  const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((value) => linear(value / 255));
  return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
};
const behind = (one) => (one ? [...behind(one.parentElement), getComputedStyle(one).backgroundColor] : ["white"]);
const contrast = (one) => {
  const ink = getComputedStyle(one)[one instanceof SVGElement ? "fill" : "color"];
  const ratio = luminance([...behind(one), ink]) / luminance(behind(one));
  return Math.max(ratio, 1 / ratio);
};
return texts.filter((one) => !one.closest(":disabled") && contrast(one) < 3).map(name);
"""

_TOO_WIDE = """
if (document.documentElement.scrollWidth > innerWidth) {
  return visible("body *").filter((one) => one.getBoundingClientRect().right > innerWidth).map(name).concat("the page");
}
return visible(".card").filter((one) => one.scrollWidth > one.clientWidth + 1).map(name);
"""

_NOT_ISOLATED = """
const isRightToLeft = (child) => child.nodeType === Node.TEXT_NODE && /[\\u0590-\\u08ff]/.test(child.data);
return texts.filter((one) => [...one.childNodes].some(isRightToLeft) && !one.closest("bdi, [dir]")).map(name);
"""

_MOUSE_ONLY = """
const CONTROL = "a[href], button, summary, input, select, textarea, label, [tabindex]";
const invitesClick = (one) => one.onclick || getComputedStyle(one).cursor === "pointer";
const hasControl = (one) => one.closest(CONTROL) || (one.closest("tr") ?? one).querySelector(CONTROL);
return visible("body *").filter((one) => invitesClick(one) && !hasControl(one)).map(name);
"""

_CLIPPED = """
const hidesSome = (one) => one.scrollHeight > one.clientHeight + 1 || one.scrollWidth > one.clientWidth + 1;
const clipped = visible("main *").filter((one) => getComputedStyle(one).overflow !== "visible" && hidesSome(one));
const inFolds = [...document.querySelectorAll("details > :not(summary, script)")];
const folded = inFolds.filter((one) => !one.checkVisibility());
return [...clipped, ...folded].map(name);
"""

_UNMARKED_FOCUS = """
const style = getComputedStyle(document.activeElement);
return document.activeElement !== document.body && style.outlineStyle === "none" ? [name(document.activeElement)] : [];
"""


def open_report(page, *results):
    Path("report.html").write_text(cftokens.to_html(*results), encoding="utf-8")
    page.goto(Path("report.html").absolute().as_uri())


def check_page(page):
    """The open page leads with a sentence, and works in light and dark, on a phone, by keyboard and on paper."""
    page.set_viewport_size(PHONE)
    lead = page.locator("main .lead").first
    assert lead.inner_text().endswith("."), "the page must lead with a sentence: use parts.lead"
    assert lead.bounding_box()["y"] < 150, "the lead must be at the top"
    check_screen(page)

    page.emulate_media(media="print", color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
    assert not _faults(page, _FAINT), "too faint in print"
    assert not _faults(page, _CLIPPED), "clipped or folded away in print"
    page.emulate_media(media="screen", color_scheme="light")


def check_screen(page):
    page.set_viewport_size(PHONE)
    for theme in ("dark", "light"):
        page.emulate_media(color_scheme=theme)
        assert not _faults(page, _FAINT), f"too faint in the {theme} theme"
    assert not _faults(page, _TOO_WIDE), "too wide for a phone"
    assert not _faults(page, _NOT_ISOLATED), 'right-to-left text needs <bdi>, parts.isolated or dir="auto"'
    assert not _faults(page, _MOUSE_ONLY), "can be clicked, but not reached by keyboard"
    for _ in range(4):
        page.keyboard.press("Tab")
        assert not _faults(page, _UNMARKED_FOCUS), "has the focus, and does not show it"


def _faults(page, script):
    return page.evaluate(f"() => {{ {_PRELUDE} {script} }}")
