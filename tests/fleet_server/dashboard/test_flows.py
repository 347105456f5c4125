"""An operator's day, in Chromium, against a real server and real agents."""

import csv
import shlex

import pytest
from playwright.sync_api import expect

from tests.support.browser import confirm, dialog, press, unfold
from tests.support.processes import AGENT, AgentProcess, Traffic, call
from tests.support.releases import MODEL, make_release
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker


def _upload(page, folder):
    page.goto("/releases")
    press(page, "Upload a release")
    page.get_by_label("Release folder").set_input_files(folder)
    press(page, "Upload and sign")


def _preview(page, version, **fields):
    page.goto(f"/releases/{MODEL}/{version}")
    page.get_by_role("link", name="Roll out").click()
    unfold(page, "Waves", "Gates")
    for name, text in ({"soak": "0s", "min_samples": "0"} | fields).items():
        control = page.locator(f"[name={name}]")
        control.select_option(text) if name in ("approve", "roll_back") else control.fill(text)
    press(page, "Preview")


def test_from_an_empty_server_to_a_device_that_answers(site, page, daemons, tmp_path):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("link", name="Go to devices").click()
    press(page, "Add a device")
    expect(dialog(page)).to_contain_text("No other machine can use this command")
    dialog(page).locator("[name=labels]").fill("site=north wing, line=3")
    press(page, "Make the command")
    press(page, "Copy")
    expect(dialog(page)).to_contain_text("Copied")
    program, *arguments = shlex.split(
        page.evaluate("navigator.clipboard.readText()").split("&&")[0]
    )
    assert program == "edgefleet-agent"
    press(page, "Done")
    call(AGENT, *arguments, "--name", "gate", "--state", tmp_path / "gate")
    agent = daemons(AgentProcess(tmp_path / "gate")).start()
    expect(page.get_by_role("row", name="gate")).to_contain_text("Online")
    assert site.client.device("gate")["labels"] == {"site": "north wing", "line": "3"}

    _upload(page, make_release(tmp_path, "1"))
    expect(page.locator("h1 + .badge")).to_have_text("Signed")
    _preview(page, "1")
    expect(page.locator("#takers")).to_contain_text("gate")
    press(page, "Start the rollout")
    expect(page.locator("#state")).to_have_text("Completed")
    with Traffic(agent.serves, threads=1) as traffic:
        page.goto("/devices/gate")
        expect(page.locator("#models")).to_contain_text("onnxruntime")
        page.get_by_role("img", name="Latency over time").press("ArrowLeft")
        expect(page.locator("#readout")).to_contain_text("Median")
    assert set(traffic.answers) == {"1"}


@pytest.mark.slow
def test_a_halt_is_seen_live_explained_and_rolled_back(site, page):
    agents = [site.add(name, launch=ThreadWorker) for name in "abc"]
    site.deploy("1")
    site.publish("2", fault="swapped")
    _preview(page, "2", roll_back="false")
    press(page, "Start the rollout")
    expect(page.locator("#state")).to_have_text("Halted")
    expect(page.locator("#why")).to_contain_text("failed on 1 of 1")
    expect(page.locator("#causes")).to_contain_text("known")
    expect(page.locator("[data-key=installs] summary")).to_contain_text("100% at most 2%")

    page.goto("/")
    page.locator("#attention").get_by_role("link", name="has halted").click()
    confirm(page, "Roll back", "every device that it selects leaves")
    expect(page.locator("#state")).to_have_text("Rolled back")
    assert [agent.serves() for agent in agents] == ["1"] * 3
    page.goto("/alerts")
    page.get_by_role("row", name="A gate stopped").get_by_role("button").click()
    eventually(lambda: "halted" not in site.alerts())


@pytest.mark.slow
def test_waves_are_approved_and_a_finished_rollout_is_taken_back(site, page):
    agents = [site.add(name, launch=ThreadWorker) for name in "ab"]
    site.deploy("1")
    site.publish("2")
    _preview(page, "2", waves="1, 100%", approve="true")
    press(page, "Start the rollout")
    expect(page.locator("#state")).to_have_text("Needs approval")
    confirm(page, "Promote", "The next, of 1 device, starts now")
    expect(page.locator("#state")).to_have_text("Completed")

    press(page, "Roll back")
    expect(dialog(page)).to_contain_text("is on 2 devices")
    page.keyboard.press("Escape")
    assert (site.client.rollout(2)["state"], agents[0].serves()) == ("completed", "2")
    confirm(page, "Roll back", "is on 2 devices")
    for agent in agents:
        agent.await_version("1")
    expect(page.locator("#state")).to_have_text("Rolled back")
    confirm(page, "Retry", "from the first wave")
    expect(page.locator("#state")).to_have_text("Needs approval")
    page.goto(f"/releases/{MODEL}/2")
    confirm(page, "Withdraw", "runs on 1 device")
    for agent in agents:
        agent.await_version("1")


@pytest.mark.slow
def test_a_rollout_is_paused_resumed_and_aborted(site, page):
    site.enrol("away")
    site.publish("1")
    page.goto(f"/rollouts/{site.start_rollout('1')['id']}")
    expect(page.locator("#why")).to_contain_text("Wave 1 of 1")
    for verb, state in (("Pause", "Paused"), ("Resume", "Running")):
        press(page, verb)
        expect(page.locator("#state")).to_have_text(state)
        expect(page.locator("main > header")).to_be_focused()
    confirm(page, "Abort", "cannot be resumed")
    expect(page.locator("#state")).to_have_text("Aborted")


@pytest.mark.slow
def test_a_preview_says_who_gets_nothing_and_a_mistake_keeps_the_form(site, page):
    site.enrol("plain")
    site.enrol("nano", stand_in="jetson")
    site.publish("1", targets=("jetson",))
    _preview(page, "1", soak="soon", latency="2.5")
    expect(page.get_by_role("alert").filter(has_text="soon")).to_contain_text("duration")
    page.fill("[name=soak]", "5 min")
    press(page, "Preview")
    expect(page.get_by_role("row", name="plain")).to_contain_text("jetson")
    expect(page.locator("#takers tbody th")).to_have_text(["nano"])
    assert site.client.rollouts() == []
    press(page, "Start the rollout")
    page.wait_for_url("/rollouts/1")
    plan = site.client.rollout(1)["plan"]
    assert (plan["soak_seconds"], plan["gates"]["latency"]) == (300, 2.5)


@pytest.mark.slow
def test_an_upload_that_is_not_a_sound_release_publishes_nothing(site, page, tmp_path):
    folder = make_release(tmp_path, "1")
    for chosen, said in ((folder / "known", "holds no release"), (folder, "labels.txt: ")):
        (folder / "labels.txt").write_text("changed")
        _upload(page, chosen)
        expect(dialog(page).get_by_role("alert")).to_contain_text(said)
    assert site.client.releases() == []


@pytest.mark.slow
def test_devices_are_changed_in_bulk_and_exported(site, page):
    token = site.client.create_token(3, needs_approval=True)["token"]
    for name in ("a1", "a2", "b1"):
        site.enrol(name, token=token).start(launch=ThreadWorker)

    def bulk(verb, consequence, said, labels=None):
        page.get_by_label("Select this page").check()
        press(page, verb)
        expect(dialog(page)).to_contain_text(consequence)
        if labels:
            dialog(page).locator("[name=labels]").fill(labels)
        press(dialog(page), verb)
        expect(page.locator("#toast")).to_have_text(said)

    page.goto("/devices?connection=unapproved")
    bulk("Approve", "Approve 3 devices", "Approved 3 devices.")
    site.deploy("1")
    page.goto("/devices?q=A")
    bulk("Label", "joins it", "Labelled 2 devices.", "site=mill")
    bulk("Pin", "pass them by", "Pinned 2 devices.")
    page.goto("/devices?q=site=mill&sort=name&reverse=true")
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert [(it["name"], it["running"], it["pinned"]) for it in rows] == [
        ("a2", "1", "True"),
        ("a1", "1", "True"),
    ]
    bulk("Revoke", "cannot be undone", "Revoked 2 devices.")
    assert [it["name"] for it in site.client.devices() if it["online"]] == ["b1"]

    page.goto("/devices/b1")
    press(page, "Edit")
    dialog(page).locator("[name=name]").fill("b2")
    page.fill("[name=cap]", "200kB")
    press(page, "Save")
    page.wait_for_url("/devices/b2")
    assert site.client.device("b2")["bytes_per_second"] == 200_000
    page.goto("/audit?action=revoke_device")
    expect(page.locator("#list li a")).to_have_text(["a1", "a2"])


@pytest.mark.slow
def test_an_admin_makes_a_user_and_a_token_which_log_in(site, page, visit):
    page.goto("/settings")
    press(page, "Add a user")
    dialog(page).locator("[name=name]").fill("night-shift")
    dialog(page).locator("[name=password]").fill("a long password")
    press(page, "Add")
    press(page, "Make a token")
    dialog(page).locator("[name=name]").fill("wall")
    press(page, "Make it")
    expect(page.locator("#reveal")).to_be_visible()
    wall = visit(page.locator("#reveal code").text_content())
    expect(wall.locator(".who")).to_contain_text("Viewer")
    press(page, "Done")
    confirm(page, "Revoke wall", "is refused from now on")
    expect(wall.locator("#trouble")).to_contain_text("logged out")

    other = visit(token=None)
    other.goto("/devices?connection=online")
    other.fill("[name=name]", "Night-Shift")
    other.fill("[name=password]", "the wrong one")
    other.keyboard.press("Enter")
    expect(other.get_by_role("alert")).to_contain_text("is wrong")
    other.fill("[name=password]", "a long password")
    other.keyboard.press("Enter")
    other.wait_for_url("/devices?connection=online")
    press(other, "Log out")
    other.wait_for_url("/login")


@pytest.mark.slow
def test_a_cancelled_upload_publishes_nothing(site, page, tmp_path):
    held = []
    page.route("**/files/*", lambda route: held.append(route))
    with page.expect_request("**/files/*"):
        _upload(page, make_release(tmp_path, "1"))
    with page.expect_event("requestfailed"):
        press(page, "Cancel")
    expect(page.locator("#upload [aria-disabled]")).to_have_count(0)
    assert (len(held), site.client.releases()) == (1, [])
