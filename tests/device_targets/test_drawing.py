import numpy as np
import pytest
from faster_coco_eval.core import mask as coco
from msgspec.structs import replace
from PIL import Image

from edgefleet_targets.drawing import Canvas, scaled_view
from edgefleet_targets.tasks import Mask, OutputSpec, Prediction, masks
from edgefleet_targets.tracking.scene import Rules, Scene


def inked(*found, output=None):
    image = Image.new("RGB", (400, 200))
    Canvas(image, scaled_view((100, 200), (200, 400))).predictions(found, output)
    return np.asarray(image).any(axis=2)


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999, 1])
def test_run_lengths_are_those_of_coco(share):
    pixels = np.random.default_rng(0).random((150, 170)) < share
    mask = masks.from_pixels(pixels)
    assert mask.counts.encode() == coco.encode(np.asfortranarray(pixels, np.uint8))["counts"]
    assert np.array_equal(masks.sampled(mask, np.arange(150), np.arange(170)), pixels)
    assert masks.area(mask) == pixels.sum()
    assert masks.bounds(mask) == Image.fromarray(pixels).getbbox()


def test_a_mask_is_drawn_where_it_lies_and_a_damaged_one_is_left_out():
    pixels = np.zeros((100, 200), bool)
    pixels[60:90, 120:180] = True
    ink = inked(Prediction(0, "", 1, mask=masks.from_pixels(pixels)))
    assert np.array_equal(ink, pixels.repeat(2, 0).repeat(2, 1))
    assert not inked(Prediction(0, "", 1, mask=Mask((100, 200), "12"))).any()


def test_corners_take_the_place_of_the_box():
    diamond = (100, 10), (140, 50), (100, 90), (60, 50)
    ink = inked(Prediction(0, "", 1, (60, 10, 140, 90), corners=diamond))
    assert (ink[60, 240], ink[20, 280]) == (True, False)


@pytest.mark.parametrize(("count", "is_joined"), [(17, True), (16, False)])
def test_only_sure_keypoints_show_and_only_cocos_are_joined(count, is_joined):
    points = [(10, 10, 0.1)] * count
    points[5:7] = (50, 50, 0.9), (150, 50, 0.9)  # The shoulders.
    ink = inked(Prediction(0, "", 1, keypoints=tuple(points)))
    assert (ink[100, 100], ink[100, 200], ink[20, 20]) == (True, is_joined, False)


def test_a_cameras_overlay_has_each_tracks_keypoints():
    scene, person = Scene(), {"index": 0, "label": "person", "score": 0.9, "box": [1, 1, 50, 90]}
    for frame in range(5):
        scene.update(Rules(), [person | {"keypoints": [[5, frame, 1]]}], (200, 100), frame / 10)
    (shown,) = scene.overlay().predictions
    assert (shown.label, shown.keypoints) == ("person 1", ((5, 4, 1),))


def test_the_background_that_the_spec_names_is_the_one_left_out():
    left = np.indices((100, 200))[1] < 100
    found = [Prediction(n, str(n), 1, mask=masks.from_pixels(left != n)) for n in (0, 1)]
    ink = inked(*found, output=OutputSpec(options={"background": 1}))
    assert (ink[150, 100], ink[150, 300]) == (True, False)


def test_what_a_part_finds_in_a_box_is_drawn_also_for_a_camera():
    pose = {"index": 0, "label": "", "score": 1, "box": [0, 0, 9, 9], "keypoints": [[90, 70, 1]]}
    scene, person = Scene(), {"index": 0, "label": "", "score": 0.9, "box": [20, 20, 180, 90]}
    for frame in range(5):
        scene.update(Rules(), [person | {"pose": [pose], "n": [1]}], (200, 100), frame / 10)
    ink = inked(*scene.overlay().predictions)
    assert (ink[140, 180], ink[18, 18]) == (True, False)
    plain = Prediction(0, "bird", 1, (20, 20, 180, 90))
    named = replace(plain, extra={"species": [{"index": 3, "label": "jay", "score": 0.8}]})
    assert inked(named).sum() > inked(plain).sum()
