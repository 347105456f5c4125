"""A device's cameras in Chromium: their counts, and drawing their rules by mouse and by touch."""

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from edgefleet_ota.counts import CameraState
from tests.support.browser import NARROW, barriers, confirm, dialog, press
from tests.support.counts import backdate, report, tell_counts
from tests.support.releases import MODEL, picture
from tests.support.rtsp import Camera
from tests.support.waiting import eventually

MIDDLE = (
    "document.querySelector('canvas').getContext('2d').getImageData(10, 10, 1, 1).data.slice(0, 3)"
)


def _at(page, x, y):
    (stage := page.locator("#stage")).scroll_into_view_if_needed()
    box = stage.bounding_box()
    return box["x"] + x * box["width"], box["y"] + y * box["height"]


def _save(page):
    press(page, "Save")
    expect(page.locator("#saved")).to_contain_text("The device has it.")


def _flat(points):
    return pytest.approx([it for point in points for it in point], abs=0.02)


def _points(rule):
    return [it for point in rule.points for it in point]


@pytest.mark.slow
def test_an_operator_draws_on_a_snapshot_with_the_mouse(site, page):
    agent = site.add(share_inputs=True)
    site.deploy("1")
    with Camera((20, 20, 220)) as camera:
        door = {"source": camera.url, "model": MODEL, "max_fps": 5}
        site.client.set_settings({f"cameras.door.{key}": it for key, it in door.items()})
        eventually(lambda: [it for it in site.client.cameras("one") if it["fps"]])
        page.goto("/devices/one")
        page.get_by_role("link", name="Lines and zones of door").click()
        expect(page.locator("#source")).to_contain_text("A snapshot from")
        assert page.evaluate(f"[...{MIDDLE}]") == pytest.approx([20, 20, 220], abs=25)

        press(page, "Draw a line")
        page.mouse.move(*_at(page, 0.3, 0.002))
        page.mouse.down()
        page.mouse.move(*_at(page, 0.3, 1.01), steps=3)
        page.mouse.up()
        page.get_by_label("Name").fill("way out")
        page.get_by_label("Counts crossings").select_option("left")
        press(page, "Save")
        expect(page.locator("#rules .problem")).to_contain_text("is not allowed")
        page.get_by_label("Name").fill("way.out")
        _save(page)
        line = agent.device.settings.now.cameras["door"].lines["way.out"]
        assert (_points(line), line.direction) == (_flat([(0.3, 0), (0.3, 1)]), "left")
        assert barriers(page) == []
        page.set_viewport_size(NARROW)
        page.goto("/devices/one")
        expect(page.locator("#cameras .legend")).to_contain_text("To the left")
        assert barriers(page) == []

        page.get_by_role("link", name="Lines and zones of door").click()
        page.get_by_label("Point 1 of way.out").press("Shift+ArrowRight")
        page.get_by_label("Counts crossings").select_option("")
        _save(page)
        line = agent.device.settings.now.cameras["door"].lines["way.out"]
        assert (_points(line), line.direction) == (_flat([(0.35, 0), (0.3, 1)]), None)
        press(page, "Remove")
        _save(page)
        assert agent.device.settings.now.cameras["door"].lines == {}


def test_a_finger_draws_on_a_picture_that_stays_in_the_browser_and_gaps_are_no_zeros(site, visit):
    door = {
        "source": "/no/such/clip.mp4",
        "model": MODEL,
        "lines.exit.points": [[0.9, 0], [0.9, 1]],
    }
    agent = site.add(given={f"cameras.door.{key}": it for key, it in door.items()})
    page = visit(viewport=NARROW, has_touch=True, is_mobile=True)
    page.goto("/devices/one/cameras/door")
    expect(page.locator("#source")).to_contain_text("No picture leaves one")
    expect(page.get_by_role("button", name="Remove")).to_have_count(0)
    sent = []
    page.on("request", lambda it: sent.append(it.url))
    file = {"name": "door.png", "mimeType": "image/png", "buffer": picture("red", (160, 90))}
    page.set_input_files("#picture", file)
    expect(page.locator("#source")).to_contain_text("stays in your browser")
    assert (page.evaluate(f"[...{MIDDLE}]"), sent) == ([255, 0, 0], [])

    page.get_by_role("button", name="Draw a zone").tap()
    for corner in (*(corners := [(0.2, 0.2), (0.7, 0.2), (0.5, 0.8)]), corners[0]):
        page.touchscreen.tap(*_at(page, *corner))
    finger = page.context.new_cdp_session(page)
    for kind, *point in (("Start", 0.9, 0.01), ("Move", 0.85, 0.2), ("Move", 0.8, 0.31), ("End",)):
        touches = [dict(zip("xy", _at(page, *point), strict=True))] if point else []
        finger.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": touches})
    page.get_by_label("A long stay is").fill("5s")
    _save(page)
    camera = agent.device.settings.now.cameras["door"]
    assert (_points(zone := camera.zones["zone-1"]), zone.dwell) == (_flat(corners), "5s")
    assert _points(camera.lines["exit"]) == _flat([(0.8, 0.3), (0.9, 1)])
    assert barriers(page) == []

    agent.stop()
    backdate(fleet := site.server.fleet, "one", 600)
    start, states = (
        fleet.clock() // 60 * 60 - 240,
        {"door": CameraState(None, 9.5, 640, 480, "<b>", "It has no class '<i>'.")},
    )
    tell_counts(fleet, "one", report(start, [3, None, 0], states=states))
    page.goto("/devices/one?period=15m")
    facts = page.locator("#cameras dd").all_inner_texts()
    assert facts[1:4] == ["9.5", "640 \N{MULTIPLICATION SIGN} 480", "<b>"]
    expect(page.locator("#cameras .notice")).to_contain_text("It has no class '<i>'.")
    steps = page.locator("#cameras .plot").evaluate("it => JSON.parse(it.dataset.readings)")
    at = steps.index(["0", "3", "0 s"])
    assert steps[at + 1 : at + 3] == [["\N{EN DASH}"] * 2 + ["60 s"], ["0", "0", "0 s"]]
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV of door").click()
    assert ",one,door,exit,right,3,60.0," in download.value.path().read_text()


@pytest.mark.slow
def test_a_page_that_was_left_open_undoes_nobodys_change(site, page):
    def change(**lines):
        values = {f"cameras.door.lines.{name}.points": it for name, it in lines.items()}
        site.client.set_settings(values, device="one")

    def lines():
        return {
            key: _points(it) for key, it in agent.device.settings.now.cameras["door"].lines.items()
        }

    door = {"source": "/no/such/clip.mp4", "model": MODEL}
    agent = site.add(given={f"cameras.door.{key}": it for key, it in door.items()})
    eventually(lambda: "cameras.door.source" in site.client.device_settings("one")["values"])
    change(exit=[[0.9, 0], [0.9, 1]])
    page.goto("/devices/one/cameras/door")
    change(**{name: [[0.5, 0], [0.5, 1]] for name in ("exit", "line-1")})
    press(page, "Draw a line")
    for end in (0.2, 0.8):
        page.mouse.click(*_at(page, 0.2, end))
    press(page, "Save")
    expect(page.locator("#rules .problem")).to_contain_text("Somebody has added line-1")
    page.get_by_label("Name").last.fill("mine")
    _save(page)
    page.get_by_label("Point 1 of mine").press("Shift+ArrowRight")
    _save(page)
    page.get_by_label("Point 1 of exit").press("ArrowLeft")
    for buttons in (["Save"], ["Remove", "Save"]):
        for it in buttons:
            page.get_by_role("button", name=it).first.click()
        expect(page.locator("#rules .problem")).to_contain_text("Somebody has changed exit")
    theirs = [0.5, 0, 0.5, 1]
    assert lines() == {"exit": theirs, "line-1": theirs, "mine": _flat([(0.25, 0.2), (0.2, 0.8)])}


@pytest.mark.slow
def test_a_camera_is_added_changed_and_removed_on_a_phone(site, visit):
    def send(verb, **fields):
        for name, text in fields.items():
            dialog(page).locator(f"[name={name}]").fill(text)
        press(dialog(page), verb)

    def cameras():
        return agent.device.settings.now.cameras

    yard = {"source": "/no/such/clip.mp4", "model": MODEL, "max_fps": 1}
    agent = site.add(given={f"cameras.yard.{key}": it for key, it in yard.items()})
    site.deploy("1")
    (page := visit(viewport=NARROW, has_touch=True, is_mobile=True)).goto("/devices/one")
    with Camera((20, 20, 220)) as camera:
        press(page, "Add a camera")
        send("Add", name="yard", source=camera.url)
        expect(dialog(page)).to_contain_text("already has a camera yard")
        send("Add", name="way.in", source="/etc/hostname")
        expect(dialog(page)).to_contain_text("must be an rtsp")
        send("Add", source=camera.url, classes="blue; red", max_fps="2.5")
        press(page, "Change the camera way.in")
        added = cameras()["way.in"]
        assert (added.source, added.classes, added.max_fps) == (camera.url, ("blue", "red"), 2.5)
        assert "hunter2" not in page.content()
        assert barriers(page) == []

        send("Save", classes="", max_fps="")
        eventually(lambda: cameras()["way.in"] == replace(added, classes=(), max_fps=None))
        press(page, "Change the camera way.in")
        dialog(page).get_by_label("It is on").uncheck()
        send("Save")
        expect(page.locator(".camera[data-key='way.in'] .badge")).to_have_text("Off")

    press(page, "Change the camera yard")
    send("Save", max_fps="")
    expect(dialog(page)).to_contain_text("cleared only there")
    press(dialog(page), "Cancel")
    expect(page.get_by_role("button", name="Remove the camera")).to_have_count(1)
    confirm(page, "Remove the camera way.in", "It stops counting")
    expect(page.locator(".camera h3")).to_have_text(["yard"])
    page.goto("/audit?action=change_settings")
    expect(page.locator("#list li").first).to_contain_text("for the device one, in change 4.")
