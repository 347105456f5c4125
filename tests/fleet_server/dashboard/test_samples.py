"""Reviewing samples in Chromium, by keyboard, mouse and touch."""

import io
import wave

import numpy as np
import pytest
from playwright.sync_api import expect

from edgefleet_ota.samples import OtherAnswer
from edgefleet_server.dashboard.pages import samples as samples_page
from edgefleet_targets.tasks import Mask, Prediction, masks
from tests.support.browser import NARROW, barriers, dialog, press
from tests.support.releases import MODEL
from tests.support.samples import Sender, scene
from tests.support.workers import ThreadWorker

HOSTILE = "\"'><img src=x id=planted onerror=alert(1)>"
CAT, DOG = (
    Prediction(0, "cat", 0.9, (40, 30, 200, 150)),
    Prediction(1, "dog", 0.4, (240, 180, 360, 270)),
)


def labels(site, model=MODEL):
    """In the order of the grid."""
    found = site.client.samples(model)
    return [
        it["state"] if it["label"] is None else [p["label"] for p in it["label"]] for it in found
    ]


def send_boxes(sender, seed, **fields):
    usual = {"model": "pets", "task": "detection", "predictions": (CAT, DOG)}
    return sender.send(scene(seed, (400, 300)), **usual | fields)


def drag(page, start, end):
    area = page.locator("#board").bounding_box()
    for step, (x, y) in ((page.mouse.down, start), (page.mouse.up, end)):
        page.mouse.move(
            area["x"] + x / 400 * area["width"], area["y"] + y / 300 * area["height"], steps=3
        )
        step()


def test_the_keyboard_labels_a_classifiers_samples_and_no_page_skips_one(site, page, monkeypatch):
    monkeypatch.setattr(samples_page, "TILES", 7)
    site.publish("1")
    one = Sender(site)
    other = OtherAnswer("2", (Prediction(2, "blue", 0.7),))
    sent = [one.send(scene(seed), other=other).id for seed in range(9)]
    page.goto("/samples?state=unlabelled")
    for key in (
        "ArrowRight",
        "y",
        "2",
        "o",
        "n",
        "x",
        "x",
        "ArrowLeft",
        "u",
        "ArrowRight",
        "Enter",
    ):
        page.keyboard.press(key)
    expect(dialog(page).get_by_label("Class")).to_be_focused()
    page.keyboard.type("bleu\n")
    expect(dialog(page)).to_contain_text("no class “bleu”")
    dialog(page).get_by_label("Class").fill("blue")
    page.keyboard.press("Enter")
    expect(dialog(page)).to_have_count(0)
    assert labels(site)[:7] == [
        ["red"],
        ["green"],
        ["blue"],
        [],
        "rejected",
        "unlabelled",
        ["blue"],
    ]
    expect(page.locator(".sample").nth(1)).to_contain_text("green by token:admin")

    expect(page.locator(".view").last).to_be_focused()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    expect(page.locator(".sample")).to_have_count(2)
    expect(page.locator(".sample").first).to_have_attribute("data-key", sent[1])
    page.locator("#filters [name=state]").select_option("labelled")
    page.locator("#filters [name=class]").fill("green")
    expect(page.locator("h1")).to_have_text("Samples 1")


@pytest.mark.slow
def test_boxes_are_moved_sized_drawn_and_removed(site, page):
    one = Sender(site)
    for seed in range(2):
        send_boxes(one, seed, rule="disagree", other=OtherAnswer("2", (DOG,)))
    page.goto("/samples")
    first = page.locator(".sample").first
    assert [first.locator(f"g.{it}").count() for it in ("said", "other")] == [2, 1]
    first.get_by_role("button").click()
    expect(page.get_by_role("button", name="Box of cat")).to_be_focused()
    for key in ("ArrowRight", "Shift+ArrowDown", "Tab", "Delete", "a", "c", *"fox", "Enter"):
        page.keyboard.press(key)
    expect(first).to_contain_text("cat, fox")
    expect(page.get_by_role("button", name="Box of dog")).to_be_visible()
    drag(page, (100, 100), (80, 120))
    drag(page, (180, 170), (220, 160))
    drag(page, (380, 20), (300, 100))
    assert barriers(page) == []
    press(page, "Save")
    expect(dialog(page)).to_have_count(0)
    by_keys, by_mouse = ([p["box"] for p in it["label"]] for it in site.client.samples("pets"))
    assert np.allclose(by_keys, [[44, 30, 204, 153], [140, 105, 260, 195]])
    assert np.allclose(by_mouse, [[20, 50, 220, 160], DOG.box, [300, 20, 380, 100]], atol=2)


def test_masks_and_keypoints_are_seen_before_they_are_confirmed(site, page):
    one, pixels = Sender(site), np.zeros((300, 400), bool)
    pixels[75:150, 100:300] = True
    areas = [
        Prediction(1, "road", 0.9, mask=masks.from_pixels(pixels)),
        Prediction(2, "damaged", 0.9, mask=Mask((2**62, 0), "?")),
        Prediction(0, "background", 0.9, mask=masks.from_pixels(~pixels)),
    ]
    pose = Prediction(0, "cat", 0.9, CAT.box, keypoints=((50, 50, 0.4), (90, 90, 0.1)))
    row = {"input_kind": "rows", "suffix": ".json", "model": "pets", "task": "regression"}
    values = (Prediction(0, "values", 1, values=(512,)),)
    one.send(b'[{"flow": 1.5, "load": 7}, {"flow": 2, "load": 8}]', predictions=values, **row)
    send_boxes(one, 1, task="segmentation", predictions=areas)
    send_boxes(one, 2, task="pose", predictions=(pose,))
    page.goto("/samples")
    drawn = page.locator(".area").evaluate(
        "it => ['x', 'y', 'width', 'height'].map(k => it.getBBox()[k])"
    )
    assert drawn == [100, 75, 200, 75]
    expect(page.locator(".excerpt")).to_have_text("flow: 1.5 2 load: 7 8")
    expect(page.locator(".about p").last).to_have_text("1 values 512")
    expect(page.locator(".points")).to_have_attribute("d", "M50 50h0")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("y")
    expect(page.locator(".given")).to_have_count(1)
    assert site.client.samples("pets")[0]["label"][0]["keypoints"] == [[50, 50, 1], [90, 90, 0]]

    alarm = {"task": "anomaly", "predictions": (Prediction(1, "anomalous", 3),)}
    one.send(b'{"flow": 9}', **row | alarm)
    page.reload()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("n")
    expect(page.locator(".sample").first).to_contain_text("normal by")


@pytest.mark.slow
def test_a_phone_shows_each_kind_of_input_and_runs_none(site, visit):
    one, sound, arrays = Sender(site, labels={"site": HOSTILE}), io.BytesIO(), io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes((np.sin(np.arange(16_000)) * 9000).astype("<i2").tobytes())
    np.savez_compressed(arrays, load=np.array([[1.5, 2.25]]))
    text = HOSTILE.replace('"', "") + " word" * 200 + " end"
    one.send(sound.getvalue(), input_kind="sound", suffix=".wav", model="pets")
    one.send(arrays.getvalue(), input_kind="tensors", suffix=".npz", model="pets", task="tensor")
    one.send(f'{{"text": "{text}"}}'.encode(), input_kind="text", suffix=".json", model="pets")
    send_boxes(one, 1, predictions=(Prediction(0, HOSTILE, 0.5, CAT.box),), rule=HOSTILE)
    page = visit(viewport=NARROW, color_scheme="dark", has_touch=True, is_mobile=True)
    page.goto("/samples")
    expect(page.locator("#grid")).to_contain_text("load [1, 2]: 1.5 2.25")
    assert page.locator("audio").evaluate("it => it.play().then(() => it.duration)") == 2
    found = barriers(page)
    page.locator(".view").first.tap()
    press(page, "Remove the box")
    found += barriers(page)
    page.get_by_role("button", name="Save").tap()
    expect(page.locator("#board")).to_have_text(text)
    found += barriers(page) + page.locator("#planted").all()
    page.get_by_role("button", name="green 0.30").tap()
    expect(dialog(page).get_by_role("button", name="Confirm")).to_be_visible()
    assert (found, labels(site, "pets")[:2]) == ([], [[], ["green"]])


@pytest.mark.slow
def test_capture_is_steered_from_its_page_and_a_devices(site, visit):
    site.add(launch=ThreadWorker)
    site.deploy("1")
    Sender(site, "two").send(scene(1))
    page = visit()
    page.goto("/samples/capture")
    press(page, "Start capture")
    page.get_by_label("Two releases disagree").uncheck()
    page.get_by_label("Random share, %").fill("2")
    found = barriers(page)
    press(page, "Start")
    row = page.get_by_role("row", name="one").filter(has_text="Does not share")
    expect(row).to_contain_text("Capturing")
    expect(row).to_contain_text("flagged, uncertain, novel, random=0.02")
    found += barriers(page)
    page.goto("/devices/one")
    press(page, f"Stop capturing {MODEL}")
    press(page, "Stop")
    expect(page.locator("#capture")).to_contain_text("Stopped")
    assert found + barriers(page) == []

    without = visit(site.client.create_api_token("ci", "operator")["token"])
    without.goto("/samples")
    expect(without.locator("main")).to_contain_text("You cannot see the samples")
    assert without.locator(".sample").all() == without.get_by_text("Start capture").all() == []
    viewer = visit(site.client.create_api_token("eyes", "viewer", samples=True)["token"])
    viewer.goto("/samples")
    viewer.locator(".view").click()
    expect(dialog(viewer)).to_contain_text("Sample 1 of 1From two")
    expect(dialog(viewer).get_by_role("button")).to_have_text(["Close"])
