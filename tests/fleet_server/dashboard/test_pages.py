"""How pages behave in Chromium: live, for everyone, and with hostile text."""

import re
import time

import pytest
from playwright.sync_api import expect

from edgefleet_server.alerting.alerts import raise_alert
from edgefleet_server.devices.inventory import find_device
from edgefleet_server.store.tables.telemetry import DeviceEvent
from tests.support.browser import NARROW, WIDE, barriers, dialog, press
from tests.support.marks import slow
from tests.support.releases import MODEL
from tests.support.workers import ThreadWorker

LISTS = (
    "/",
    "/devices",
    "/releases",
    "/rollouts",
    "/rollouts/new",
    "/samples",
    "/samples/capture",
    "/alerts",
    "/audit",
    "/settings",
)
DETAILS = (
    "/devices/one",
    f"/releases/{MODEL}/2?compare=1",
    "/rollouts/2",
    f"/rollouts/preview?release={MODEL}:1",
    "/nowhere",
)
HOSTILE = "=1+1\"'><img src=x id=planted onerror=alert(1)>" + "w" * 70


def _fill(site):
    agent = site.add(labels={"note": HOSTILE}, launch=ThreadWorker)
    site.client.add_user(f"{'w' * 60}@example.org", "viewer", "correct horse")
    site.deploy("1")
    for _ in range(30):
        agent.serves()
    site.publish("2", fault="swapped")
    site.roll_out("2")
    with site.server.fleet.write() as work:
        raise_alert(work, "cloned", HOSTILE, device := find_device(work, "one"))
        work.db.add(DeviceEvent(device=device.id, at=work.now, code=HOSTILE, message=HOSTILE))


@pytest.mark.parametrize(("scheme", "viewport"), [slow("light", WIDE), ("dark", NARROW)])
def test_no_page_has_a_barrier_or_runs_a_devices_text(site, visit, scheme, viewport):
    page = visit(color_scheme=scheme, viewport=viewport)
    found, shown = {}, set()
    for paths in (("/login", "/", "/devices", "/releases"), (*LISTS, *DETAILS)):
        for path in paths:
            assert page.goto(path).status == (404 if path == "/nowhere" else 200)
            expect(page.get_by_text("Working out")).to_have_count(0)
            found[path, len(paths)] = barriers(page) + page.locator("#planted").all()
            shown |= {path} if HOSTILE in page.locator("main").text_content() else set()
        if not shown:
            _fill(site)
    page.goto("/devices")
    press(page, "Add a device")
    found["a dialog"] = barriers(page)
    assert {path: it for path, it in found.items() if it} == {}
    assert shown == {"/", "/devices", "/devices/one", "/alerts"}


@pytest.mark.slow
def test_an_update_keeps_scroll_focus_ticks_and_typed_text(site, visit):
    for n in range(8):
        site.enrol(f"cam-{n}")
    page = visit(viewport={"width": 1200, "height": 400})
    page.goto("/devices")
    page.get_by_role("searchbox").press_sequentially("cam", delay=150)
    page.wait_for_url("/devices?q=cam")
    page.get_by_label("Select cam-6").check()
    scrolled = page.evaluate("scrollY")
    site.enrol("cam-9")
    expect(page.locator("tbody tr")).to_have_count(9)
    expect(page.get_by_label("Select cam-6")).to_be_checked()
    expect(page.get_by_label("Select cam-6")).to_be_focused()
    expect(page.get_by_role("searchbox")).to_have_value("cam")
    assert page.evaluate("scrollY") == scrolled > 0

    press(page, "Label")
    page.keyboard.type("site=mi")
    site.enrol("cam-00")
    expect(page.locator("tbody tr")).to_have_count(10)
    page.keyboard.type("ll\n")
    expect(dialog(page)).to_have_count(0)
    assert [it["name"] for it in site.client.devices() if it["labels"]] == ["cam-6"]
    assert site.client.device("cam-6")["labels"] == {"site": "mill"}

    page.get_by_role("link", name="Name").click()
    expect(page.locator("tbody .name").first).to_have_text("cam-9")
    page.reload()
    expect(page.locator("tbody .name").first).to_have_text("cam-9")
    expect(page.get_by_role("searchbox")).to_have_value("cam")


@pytest.mark.slow
def test_a_lost_connection_is_said_and_the_session_outlives_a_restart(site, page):
    site.stop()
    expect(page.locator("#trouble")).to_contain_text("connection to the server is lost")
    site.start()
    expect(page.locator("#trouble")).to_be_empty()


@pytest.mark.slow
def test_times_are_local_and_aged_by_the_servers_clock(site, visit):
    page = visit(timezone_id="Asia/Kathmandu", locale="en-GB")
    site.skew = 3 * 3600 + 60
    page.goto("/audit?action=log_in")
    at = next(it["at"] for it in site.client.audit() if it["action"] == "log_in")
    clock = time.strftime("%H:%M", time.gmtime(at + 5.75 * 3600))
    expect(page.locator("#list time")).to_have_text(re.compile(f"^3 hours ago.*{clock}$"))


def test_the_theme_that_was_chosen_stays(page):
    colour = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(colour)
    press(page, "Switch between light and dark")
    page.reload()
    assert page.evaluate(colour) != light


@pytest.mark.slow
def test_a_filter_keeps_its_choice_when_the_options_change(site, page):
    site.enrol("one")
    for name in ("north", "south"):
        site.client.save_group(name, {"site": name})
    page.goto("/devices")
    for name in ("south", "north"):
        page.locator("[name=group]").select_option(name)
    page.get_by_role("searchbox").focus()
    site.client.save_group("east", {"site": "east"})
    expect(page.get_by_role("option", name="east")).to_have_count(1)
    expect(page.locator("[name=group]")).to_have_value("north")
