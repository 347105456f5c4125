import numpy as np
import pytest
from msgspec.structs import replace

from edgefleet_common.errors import ModelError
from edgefleet_targets.programs.crop import CropOptions, moved
from edgefleet_targets.programs.tile import merge
from edgefleet_targets.tasks import OutputSpec, Prediction, Tuning
from edgefleet_targets.tasks.pose import Pose
from tests.device_targets.tasks.test_detection import CELLS, GEOMETRY, table

# In the input, which is half the original's size and 8 rows down.
POINTS = np.array([(40, 16, 0.9), (56, 32, 0.8), (24, 32, 0.7)])
IN_SHARES = POINTS / [128, 64, 1]
KEYPOINTS = ((80, 16, 0.9), (112, 48, 0.8), (48, 48, 0.7))
FIGURE = Prediction(0, "figure", 0.8, (48, 16, 112, 48), keypoints=KEYPOINTS)


def maps_of(points, height=16, width=32):
    """Gaussians, as such models are trained to give. `points` are in cells."""
    y, x = np.indices((height, width))
    return np.array([[s * np.exp(-((x - a) ** 2 + (y - b) ** 2) / 8) for a, b, s in points]], "f")


OUTPUTS = {
    "yolov8": table(CELLS, [40, 24, 32, 16, 0.8, *POINTS.flat]).swapaxes(1, 2),
    "yolov8 in shares": table(CELLS, [0.3125, 0.375, 0.25, 0.25, 0.8, *IN_SHARES.flat]).swapaxes(
        1, 2
    ),
    "yolov8 without NMS": table(300, [24, 16, 56, 32, 0.8, 0, *POINTS.flat]),
    "movenet": IN_SHARES[None, None, :, [1, 0, 2]],
    "movenet multipose": table(6, [*IN_SHARES[:, [1, 0, 2]].flat, 0.25, 0.1875, 0.5, 0.4375, 0.8]),
    "heatmaps": maps_of(POINTS / [4, 4, 1]),
    "heatmaps with the keypoints last": maps_of(POINTS / [4, 4, 1]).transpose(0, 2, 3, 1),
}


def pose(decoder="yolov8", count=3, values=3):
    return Pose(
        OutputSpec(decoder=decoder, options={"keypoints": count, "values": values}), ["figure"]
    )


@pytest.mark.parametrize("form", OUTPUTS)
def test_each_decoder_maps_its_keypoints_back_to_the_original(form):
    task, output = pose(form.split()[0]), OUTPUTS[form]
    assert task.decode({"out": output}, GEOMETRY) == [FIGURE]
    assert task.decode({"out": 0 * output}, GEOMETRY) == []
    assert task.decode_tuned({"out": output}, GEOMETRY, Tuning(score_threshold=0.85)) == []
    with pytest.raises(ModelError, match="cannot read"):
        pose(form.split()[0], count=100).decode({"out": output}, GEOMETRY)
    with pytest.raises(ModelError, match="NaN"):
        task.decode({"out": output * np.nan}, GEOMETRY)


def test_keypoints_without_scores_count_as_seen_and_stay_in_the_picture():
    output = table(CELLS, [40, 24, 32, 16, 0.8, 40, 16, 200, 0]).swapaxes(1, 2)
    (found,) = pose(count=2, values=2).decode({"out": output}, GEOMETRY)
    assert found.keypoints == ((80, 16, 1), (256, 0, 1))


def test_suppression_keeps_each_box_with_its_own_keypoints():
    rows = table(CELLS, [40, 24, 32, 16, 0.8, *POINTS.flat], 9)
    rows[0, 2], rows[0, 3] = (
        [41, 24, 32, 16, 0.7, *[1] * 9],
        [100, 24, 8, 8, 0.9, *[100, 24, 1] * 3],
    )
    first, second = pose().decode({"out": rows.swapaxes(1, 2)}, GEOMETRY)
    assert (first.keypoints[0], second) == ((200, 32, 1), FIGURE)


@pytest.mark.parametrize(
    ("decoder", "cell", "error"), [("heatmaps", (4, 4), 2), ("vitpose", (128 / 31, 64 / 15), 0.1)]
)
def test_a_peak_between_cells_is_found(decoder, cell, error):
    points = POINTS + np.array([1.3, -1.7, 0])
    (found,) = pose(decoder).decode({"out": maps_of(points / [*cell, 1])}, GEOMETRY)
    wanted = (points[:, :2] - [0, 8]) * 2
    assert np.abs(np.array(found.keypoints)[:, :2] - wanted).max() < error


def test_a_lone_pose_has_its_box_around_the_keypoints_that_are_seen():
    output = np.vstack([IN_SHARES, (0.9, 0.8, 0.1)])[None, None, :, [1, 0, 2]]
    task = pose("movenet", 4)
    (found,) = task.decode({"out": output}, GEOMETRY)
    assert (found.box, found.score, task.cells(found)[-1]) == (FIGURE.box, 0.625, "3 of 4")


@pytest.mark.parametrize(
    "keypoints",
    [
        (KEYPOINTS[0], KEYPOINTS[2], KEYPOINTS[1]),
        tuple((y, x, score) for x, y, score in KEYPOINTS),
        KEYPOINTS[:2],
        None,
    ],
)
def test_the_same_box_with_other_keypoints_is_another_answer(keypoints):
    task, other = pose(), [replace(FIGURE, keypoints=keypoints)]
    assert (task.distance([FIGURE], [FIGURE]), task.agreement([FIGURE], [FIGURE])) == (0, 1)
    assert task.distance([FIGURE], other) > 0.6
    assert task.agreement([FIGURE], other) == 0


def test_agreement_falls_with_a_small_shift_and_passes_over_unseen_keypoints():
    task, shifted = pose(), moved([FIGURE], 1, 0)
    assert 0.9 < task.agreement([FIGURE], shifted) < 0.99
    hidden = [[replace(FIGURE, keypoints=(*KEYPOINTS[:2], (x, 0, 0.1)))] for x in (0, 200)]
    assert task.agreement(*hidden) > 0.99
    assert (task.agreement([], []), task.agreement([FIGURE], []), task.agreement([], shifted)) == (
        None,
        0,
        0,
    )
    assert task.signals(shifted).found == 1


def test_a_crop_grows_to_its_aspect_and_moves_the_keypoints_back():
    assert CropOptions(margin=0.125, aspect=0.75).around((0, 0, 16, 64)) == (-22, -8, 38, 72)
    assert CropOptions(aspect=1).around((0, 0, 64, 16)) == (0, -24, 64, 40)
    assert moved([FIGURE], 100, 10)[0].keypoints == ((180, 26, 0.9), (212, 58, 0.8), (148, 58, 0.7))


def test_tiles_give_the_keypoints_of_the_whole_sighting_or_else_the_surest_of_each():
    left = replace(
        FIGURE,
        score=0.9,
        box=(48, 16, 90, 48),
        keypoints=(KEYPOINTS[0], (90, 0, 0.1), KEYPOINTS[2]),
    )
    right = replace(FIGURE, box=(70, 16, 112, 48), keypoints=(*KEYPOINTS[:2], (70, 0, 0.1)))
    picture, best = (0, 0, 200, 100), [replace(FIGURE, score=0.9)]
    assert merge([(left, (0, 0, 90, 100)), (FIGURE, picture)], picture) == best
    assert merge([(left, (0, 0, 90, 100)), (right, (70, 0, 200, 100))], picture) == best
