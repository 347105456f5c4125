"""Settings, logs and removals in Chromium."""

from playwright.sync_api import expect

from tests.support.browser import barriers, confirm, dialog, press
from tests.support.releases import MODEL
from tests.support.waiting import eventually


def test_an_operator_tunes_rolls_back_reads_the_log_and_removes(site, agent_process, page):
    agent = agent_process.start()
    site.deploy("1")
    page.goto("/devices/one")
    press(page, "Change")
    dialog(page).locator("[name=values]").fill("models.colors.top_k = 1")
    press(dialog(page), "Send")
    expect(dialog(page)).to_contain_text(f"Did you mean {MODEL}?")
    dialog(page).locator("[name=values]").fill(f"models.{MODEL}.top_k = 1")
    press(dialog(page), "Send")
    expect(page.locator("#settings")).to_contain_text("From this device, by change 1")
    assert len(agent.post().json()["predictions"]) == 1
    assert barriers(page) == []

    page.goto("/device-settings")
    assert barriers(page) == []
    confirm(page, "Roll back change 1", "go back to what they were")
    eventually(lambda: len(agent.post().json()["predictions"]) == 3)

    page.goto("/devices/one/log")
    press(page, "Fetch the log")
    expect(page.locator("#log")).to_contain_text("It has new settings.")
    assert site.client.device_logs("one", since_seconds=0) == []
    page.reload()
    expect(page.locator("#log")).to_contain_text("It has new settings.")
    assert barriers(page) == []

    page.goto("/devices/one")
    press(page, f"Remove {MODEL}")
    press(dialog(page), "Remove")
    expect(page.locator("#models")).to_contain_text("It serves no model")
    assert agent.post().status_code == 404
