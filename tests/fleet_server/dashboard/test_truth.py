"""In Chromium: a page changes only what its reader meant, and says what really happened."""

import csv
import json
import re
import time

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import NARROW, barriers, dialog, press
from tests.support.clocks import pass_time
from tests.support.releases import MODEL, make_release
from tests.support.workers import ThreadWorker

PASSWORD = "correct horse"


def _bulk(page, verb, labels=None):
    press(page, verb)
    if labels:
        dialog(page).locator("[name=labels]").fill(labels)
    press(dialog(page), verb)
    return expect(page.locator("#toast"))


def test_a_dialog_saves_only_what_was_changed_in_it(site, page):
    device = site.client.change_device(site.enrol("one").folder.name, bytes_per_second=5000)["id"]
    site.client.add_user("ops@example.org", "admin", PASSWORD)
    page.goto("/settings")
    press(page, "Change ops@example.org")
    site.client.change_user("ops@example.org", role="viewer")
    dialog(page).locator("[name=password]").fill("another horse")
    press(dialog(page), "Save")
    expect(page.locator("#toast")).to_have_text("Saved.")
    assert site.client.log_in(site.client.url, "ops@example.org", "another horse").who_am_i() == {
        "samples": True,
        "name": "ops@example.org",
        "role": "viewer",
    }

    page.goto("/devices/one")
    press(page, "Edit")
    site.client.change_device("one", new_name="two", bytes_per_second=9000)
    dialog(page).locator("[name=labels]").fill("line=3")
    press(page, "Save")
    page.wait_for_url("/devices/two")
    now = site.client.device(device)
    assert (now["name"], now["labels"], now["bytes_per_second"]) == ("two", {"line": "3"}, 9000)
    press(page, "Edit")
    press(page, "Save")
    expect(page.locator("#toast")).to_have_text("Nothing was changed.")
    press(page, "Edit")
    dialog(page).locator("[name=cap]").clear()
    press(page, "Save")
    expect(page.locator("#toast")).to_have_text("Saved.")
    assert site.client.device(device)["bytes_per_second"] is None


@pytest.mark.slow
def test_all_that_match_ends_with_its_search_and_only_real_changes_count(site, page, monkeypatch):
    monkeypatch.setattr("edgefleet_server.dashboard.paging.of_results.__defaults__", (2,))
    for name in ("a1", "a2", "a3", "b1", "b2"):
        site.enrol(name)
    site.client.change_device("a1", labels={"site": "mill"})
    page.goto("/devices?q=a")
    page.get_by_label("Select this page").check()
    page.get_by_label("All 3 that match").check()
    expect(page.locator("#bulk b")).to_have_text("3 devices")
    page.get_by_role("searchbox").clear()
    expect(page.locator("h1")).to_have_text("Devices 5")
    expect(page.locator("#bulk")).to_be_hidden()
    expect(page.locator("input:checked")).to_have_count(0)

    def choose_all():
        page.goto("/devices?q=a")
        page.get_by_label("Select this page").check()
        page.get_by_label("All 3 that match").check()

    choose_all()
    _bulk(page, "Approve").to_have_text("Nothing changed. 3 needed no approval.")
    site.client.revoke_device("a3")
    choose_all()
    _bulk(page, "Label", "site=mill").to_have_text(
        "Labelled 1 device. 1 had those labels already. 1 had been revoked already."
    )
    assert [it["sentence"] for it in site.client.audit(limit=2)] == [
        "The token admin changed a2: labelled it site=mill.",
        "The token admin revoked a3.",
    ]

    page.goto("/devices?q=a3")
    expect(page.locator("tbody tr")).to_contain_text("Revoked")
    page.goto("/devices/a3")
    expect(page.locator("#absence strong")).to_contain_text("Revoked")

    site.client.save_group("taken", {"site": "other"})
    for search, warned in (("site=mill", False), ("mill", True)):
        page.goto(f"/devices?q={search}")
        press(page, "Save as a group")
        expect(dialog(page).locator(".notice")).to_have_count(int(warned))
        expect(dialog(page).locator("[name=select]")).to_have_value("site=mill")
    for name, said in (("taken", "already a group"), ("my mill", "The name must have up to 64")):
        dialog(page).locator("[name=name]").fill(name)
        press(dialog(page), "Save")
        expect(dialog(page).get_by_role("alert")).to_contain_text(said)
    dialog(page).locator("[name=name]").fill("mill")
    press(dialog(page), "Save")
    expect(page.locator("#toast")).to_have_text("Saved mill, which has 2 devices.")
    assert [it["select"]["site"] for it in site.client.groups()] == ["mill", "other"]


@pytest.mark.slow
def test_the_audit_log_is_searched_by_the_readers_own_days_and_exported(site, visit):
    site.enrol("one")
    site.publish("1")
    site.client.steer_rollout(site.start_rollout("1")["id"], "rollback")
    at = site.client.audit()[0]["at"]
    # A zone in which that moment falls on another day than in UTC.
    zone, hours = ("Etc/GMT+12", -12) if at % 86_400 < 11 * 3600 else ("Etc/GMT-14", 14)
    page = visit(timezone_id=zone)
    page.goto("/audit")
    page.get_by_placeholder("Release or device").fill("colours:1")
    expect(page.locator("#list li")).to_have_count(3)
    for offset, count in ((0, 0), (hours, 1)):
        day = time.strftime("%Y-%m-%d", time.gmtime(at + offset * 3600))
        page.evaluate(
            "day => document.querySelectorAll('[type=date]').forEach(it => it.value = day)", day
        )
        page.get_by_label("Action").select_option("publish_release" if count else "")
        page.get_by_label("Action").select_option("steer_rollout")
        expect(page.locator("#list li", has_text="rolled back")).to_have_count(count)
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert [it["sentence"] for it in rows] == [
        "The token admin rolled back rollout 1 of colours:1."
    ]
    page.get_by_role("link", name="rollout 1").click()
    page.wait_for_url("/rollouts/1")


@pytest.mark.slow
def test_ending_ones_own_access_is_warned_of_and_an_ended_session_leads_to_the_login(site, visit):
    site.enrol("one")
    token = site.client.create_api_token("mine", "admin")["token"]
    page, exporting = visit(token), visit(token)
    exporting.goto("/devices?q=one")
    page.goto("/settings")
    press(page, "Revoke admin")
    expect(dialog(page)).not_to_contain_text("your own")
    page.keyboard.press("Escape")
    press(page, "Revoke mine")
    expect(dialog(page)).to_contain_text("That is your own access")
    press(dialog(page), "Revoke")
    expect(page.locator("#trouble")).to_contain_text("logged out")
    press(page, "Log out")
    page.wait_for_url("/login")

    exporting.get_by_role("link", name="Export CSV").click()
    exporting.fill("[name=token]", site.token)
    press(exporting, "Log in")
    exporting.wait_for_url("/devices?q=one")


@pytest.mark.slow
def test_a_comparison_leads_with_scores_and_the_builds_warnings(site, visit, tmp_path):
    built = [{"target": "cpu", "status": "passed", "notes": ["It is slower than its source."]}]
    report = {"name": MODEL, "version": "2", "artifacts": built, "warnings": ["Few <b>samples."]}
    for version, metric, score in (
        ("1", "top-1", 81.5),
        ("2", "top-1", 74.3),
        ("3", "box F1", 99.0),
        ("4", "box F1", 98.0),
    ):
        (folder := make_release(tmp_path, version)).joinpath("report.json").write_text(
            json.dumps(report)
        )
        manifest = json.loads((path := folder / "cpu/manifest.json").read_text())
        manifest["scores"] |= {"metric": metric, "score": score}
        path.write_text(json.dumps(manifest))
        site.client.publish(folder)
    page = visit(viewport=NARROW)
    for old, why in (("2", "metrics differ"), ("3", "its own source model")):
        page.goto(f"/releases/{MODEL}/4?compare={old}")
        expect(page.locator("#scores .prose")).to_contain_text(
            re.compile(f"Not comparable.*{why}", re.S)
        )
    page.goto(f"/releases/{MODEL}/2?compare=1")
    first, second = (page.locator("main > section").nth(at) for at in (0, 1))
    expect(first.locator("b")).to_have_text(["74.3", "81.5", "\N{MINUS SIGN}7.2 points"])
    expect(second.locator("li")).to_have_text(["Few <b>samples.", "cpu: " + built[0]["notes"][0]])
    assert barriers(page) == []
    page.goto("/releases")
    for version, words in (("2", "On labels"), ("4", "Not scored on labels")):
        expect(page.get_by_role("row", name=f"{MODEL}:{version}")).to_contain_text(words)


@pytest.mark.slow
def test_a_failure_names_its_version(site, page):
    site.add(launch=ThreadWorker)
    site.deploy("1")
    site.publish("2", fault="swapped")
    site.roll_out("2")
    page.goto("/devices/one")
    expect(page.locator("#models")).to_contain_text("colours:2 failed: ")
    site.client.withdraw(f"{MODEL}:2")
    expect(page.locator("#models")).to_contain_text("colours:2 failed earlier: ")


@pytest.mark.slow
def test_after_a_long_stop_the_overview_waits_for_devices_before_it_calls_them_offline(site, page):
    agent = site.add(launch=ThreadWorker)
    site.stop()
    agent.stop()
    site.skew = 3600
    site.start()
    page.goto("/")
    expect(page.locator("#returning")).to_contain_text("1 device has not reconnected yet")
    expect(page.locator("#attention")).to_have_count(0)
    pass_time(site, 121)
    page.reload()
    expect(page.locator("#attention")).to_contain_text("1 of 1 device offline")
    expect(page.locator("#returning")).to_have_count(0)


@pytest.mark.slow
def test_settings_say_whether_the_servers_files_are_encrypted(site, open_site, page):
    page.goto("/settings")
    expect(page.locator("#encryption .badge")).to_have_text("Not encrypted")
    locked = open_site(name="locked", passphrase=PASSWORD)
    with httpx.Client(base_url=locked.client.url, follow_redirects=True) as browser:
        html = browser.post("/login", data={"token": locked.token, "next": "/settings"}).text
    assert "Its passphrase protects" in html
