"""Reports, opened in real Chromium."""

import os
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = os.environ.get("CHROMIUM") or next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
PHONE = {"width": 360, "height": 740}
# Chromium must not call its maker, whatever the page does.
_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_NUMBER = r"-?\d+(?:\.\d+)?"
_PICTURES = "[...document.querySelectorAll('canvas')].map((canvas) => canvas.toDataURL())"


@contextmanager
def chromium():
    """A browser that reaches only 127.0.0.1."""
    if CHROMIUM is None:
        pytest.skip("Chromium is not on PATH, nor named by CHROMIUM")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS)
        yield browser
        browser.close()


@contextmanager
def opened(path):
    """Yield the page. On leaving, it must have logged no error and asked for nothing else."""
    url, faults = path.resolve().as_uri(), []
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1200, "height": 900}, offline=True)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda request: request.url != url and faults.append(request.url))
        page.goto(url)
        yield page
    assert not faults, faults


def check_report(path):
    """Work a branch's report as a reader would, and return its text.

    A physics report must have a player.
    """
    with opened(path) as page:
        assert page.inner_text(".headline b") in re.findall(_NUMBER, page.inner_text("#verdict"))
        contents = page.locator("nav a").evaluate_all("(all) => all.map((link) => link.hash)")
        headings = [page.inner_text(f"{target} h2") for target in contents]
        assert headings == page.locator("h2").all_inner_texts()
        assert page.locator("#params dd").count() and page.inner_text("#data .prose")
        if "physics" in page.title():
            _work_player(page)
        check_page(page)
        return page.inner_text("main")


def check_page(page):
    """Charts answer the pointer, pictures load, there is a dark theme and a phone needs no zoom."""
    chart = page.locator("[data-readings]").first
    chart.locator(".plot").hover()
    assert chart.locator(".x-label output").inner_text()
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    hidden = "(all) => all.map((one) => one.scrollWidth - one.clientWidth)"
    assert not any(page.locator(".scroll:has(.stacks)").evaluate_all(hidden))


def _work_player(page):
    assert page.locator("#panels canvas").count() == 3
    types = page.locator("#type option").evaluate_all("(all) => all.map((one) => one.value)")
    page.locator("#time").press("Home")
    starts = set()
    for name in types:
        page.select_option("#type", name)
        starts.add(page.evaluate(f"{_PICTURES}[0]"))
    assert len(starts) > len(types) / 2
    assert page.locator("#scene option").all_text_contents() == ["typical", "worst"]
    page.select_option("#type", index=0)
    page.select_option("#scene", label="worst")
    start = page.evaluate(_PICTURES)
    page.locator("#time").press("End")
    assert page.evaluate(_PICTURES) != start
    page.locator("#time").press("Home")
    page.click("#play")
    page.locator("#clock", has_not_text="frame 0,").wait_for()
    page.get_by_role("button", name="Pause").click()
    assert page.inner_text("#play") == "Play"
