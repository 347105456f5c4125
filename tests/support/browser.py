"""Debian's Chromium, driven as an operator would."""

import shutil

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)  # Only there to end a broken test.
WIDE, NARROW = {"width": 1440, "height": 900}, {"width": 375, "height": 740}


@pytest.fixture(scope="module")
def browser(require):
    program = require(shutil.which("chromium"), "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser, site):
    """`visit(token)` gives a page that is logged in. No script may fail, or be refused."""
    faults, pages = [], []

    def start(token=site.token, **options):
        page = browser.new_page(base_url=site.client.url, **{"viewport": WIDE} | options)
        pages.append(page)
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda it: "Content Security" in it.text and faults.append(it.text))
        page.on("request", lambda it: it.url.startswith(site.client.url) or faults.append(it.url))
        if token:
            page.goto("/login")
            page.fill("[name=token]", token)
            press(page, "Log in")
            page.wait_for_url("/")
        return page

    yield start
    for page in pages:
        page.close()
    assert faults == []


@pytest.fixture
def page(visit):
    return visit()


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def unfold(page, *titles):
    for title in titles:
        page.locator("summary", has_text=title).click()


def dialog(page):
    return page.locator("dialog[open]")


def confirm(page, name, consequence):
    press(page, name)
    expect(dialog(page)).to_contain_text(consequence)
    dialog(page).locator("footer :last-child").click()
    expect(dialog(page)).to_have_count(0)


def barriers(page):
    """What axe-core finds, and anything that makes the page scroll sideways."""
    found = Axe().run(page).response["violations"]
    serious = [it for it in found if it["impact"] in ("serious", "critical")]
    spills = page.evaluate("document.documentElement.scrollWidth > innerWidth")
    return [(it["id"], it["nodes"][0]["html"]) for it in serious] + ["too wide"] * spills
