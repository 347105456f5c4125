"""An offline device says since when and why, at the top of its page and in its timeline."""

import re

import pytest
from playwright.sync_api import expect

from edgefleet_server.devices.inventory import find_device
from edgefleet_server.store.tables.telemetry import DeviceEvent
from tests.support.browser import NARROW, barriers
from tests.support.clocks import pass_time
from tests.support.processes import AgentProcess
from tests.support.waiting import eventually


def _codes(site, name="one"):
    return [it["code"] for it in reversed(site.client.device(name)["connections"])]


@pytest.mark.slow
def test_never_connected_stopped_lost_and_revoked_on_a_phone(site, visit, daemons):
    agent, page = daemons(AgentProcess(site.enrol("one").folder)), visit(viewport=NARROW)

    def top_says(heading, why):
        eventually(lambda: not site.client.device("one")["online"])
        page.goto("/devices/one")
        expect(page.locator("#absence strong")).to_contain_text(heading)
        expect(page.locator("#absence p")).to_contain_text(why)
        expect(page.locator("#absence time")).to_be_in_viewport(ratio=1)

    top_says("Never connected", "never connected")
    agent.start()
    site.await_online("one")
    expect(page.locator("#absence")).to_have_count(0)
    agent.stop()
    top_says("Offline since", "was stopped")
    agent.start()
    site.await_online("one")
    agent.kill()
    top_says("Offline since", "connection broke")
    assert barriers(page) == []
    page.goto("/devices")
    expect(page.locator("tbody tr")).to_contain_text("Connection lost")
    site.client.revoke_device("one")
    top_says("Revoked", "was revoked")
    ours = re.compile("^(Revoked|Connection lost|Connected|Stopped|Enrolled)$")
    expect(page.locator(".timeline b", has_text=ours)).to_have_text(
        ["Revoked", "Connection lost", "Connected", "Stopped", "Connected", "Enrolled"]
    )


def test_a_silence_is_kept_once_it_is_over_and_the_timeline_pages_in_order(site, page):
    site.add()
    pass_time(site, 100)  # Its heartbeats are overdue, until the next.
    eventually(lambda: _codes(site) == ["enrolled", "connected", "silent", "connected"])
    back, silent, *_ = site.client.device("one")["connections"]
    assert 100 <= back["at"] - silent["at"] < 160
    with site.server.fleet.write() as work:
        device = find_device(work, "one").id
        for n in range(30):
            at = silent["at"] + 5 * n + 0.01
            work.db.add(DeviceEvent(device=device, at=at, code=f"e{n}", message=""))
    detail, shown = site.client.device("one"), []
    entries = sorted([*detail["events"], *detail["connections"]], key=lambda it: -it["at"])
    for number in (1, 2, 3):
        page.goto(f"/devices/one?page={number}")
        shown += page.locator(".timeline b").all_text_contents()
    titles = [it.get("title") or it["code"].replace("_", " ").capitalize() for it in entries]
    assert shown == titles[:36]
