import math

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

from edgefleet_ota.comparison import FLOOR
from edgefleet_targets.programs.crop import moved
from edgefleet_targets.programs.tile import merge
from edgefleet_targets.tasks import ORIENTED, OutputSpec, Prediction, oriented
from edgefleet_targets.tasks.detection import Detection
from tests.device_targets.tasks.test_detection import CELLS, LABELS, decode, table

ANGLE = math.atan2(3, 4)
CORNERS = ((94, 55), (106, 39), (66, 9), (54, 25))  # 25 by 10 in the input.
DOG = Prediction(1, "dog", 0.72, (54, 9, 106, 55), corners=CORNERS)
TASK = Detection(OutputSpec(decoder=ORIENTED), LABELS)


def turned(x, y, width, height, angle):
    corners = oriented.from_angles(
        np.array([[x, y]]), np.array([[width, height]]), np.array([angle])
    )
    box = tuple(oriented.upright_boxes(corners)[0])
    return Prediction(1, "dog", 0.9, box, corners=tuple(map(tuple, corners[0])))


@pytest.mark.parametrize(
    "output",
    [
        table(CELLS, [40, 24, 25, 10, 0.1, 0.72, 0, ANGLE]).swapaxes(1, 2),
        table(CELLS, [40 / 128, 24 / 64, 25 / 128, 10 / 64, 0.1, 0.72, 0, ANGLE]).swapaxes(1, 2),
        table(300, [40, 24, 25, 10, 0.72, 1, ANGLE]),
    ],
)
def test_corners_and_the_box_around_them_are_in_the_original(output):
    assert decode(ORIENTED, [output]) == [DOG]
    assert decode(ORIENTED, [0 * output]) == []


def test_only_the_upright_box_is_cut_at_the_edge():
    (found,) = decode(ORIENTED, [table(300, [0, 24, 25, 10, 0.72, 1, ANGLE])])
    assert (found.box[0], found.corners[3]) == (0, (-26, 25))


def test_crossing_boxes_both_stay_and_a_duplicate_goes():
    rows = np.zeros((1, CELLS, 8), np.float32)
    for at, angle in enumerate((0.8, -0.8, 0.82)):
        rows[0, at] = 40, 32, 40, 4, 0, 0.9 - at / 10, 0, angle
    assert [it.score for it in decode(ORIENTED, [rows.swapaxes(1, 2)])] == [0.9, 0.8]


@pytest.mark.parametrize("threshold", [0.001, 0.05, 0.45, 1])
def test_suppression_of_many_boxes_is_that_of_the_whole_table(threshold):
    random = np.random.RandomState(0)
    places, sizes = random.uniform(0, 300, (600, 2)), random.uniform(3, 60, (600, 2))
    corners, classes = (
        oriented.from_angles(places, sizes, random.uniform(-1, 2, 600)),
        random.randint(2, size=600),
    )
    alike = oriented.overlap(corners[:, None], corners) * (classes[:, None] == classes)
    wanted = np.flatnonzero(np.triu(alike, 1).max(axis=0) <= threshold).tolist()
    assert oriented.suppress(corners, classes, threshold, 1000) == wanted
    assert oriented.suppress(corners, classes, threshold, 1) == [0]


@pytest.mark.parametrize("count", [1, 2, 4, 40])
def test_the_smallest_box_is_that_of_opencv(count):
    points = np.random.RandomState(count).uniform(0, 100, (count, 2)).astype(np.float32)
    theirs, ours = cv2.boxPoints(cv2.minAreaRect(points)), oriented.smallest_box(points)
    assert np.abs(theirs[:, None] - ours).sum(axis=2).min(axis=1).max() < 0.01


def test_a_wrong_angle_is_another_answer_even_for_a_square():
    bar, square = [turned(50, 50, 60, 10, 0.6)], [turned(50, 50, 30, 30, 0)]
    assert TASK.distance(bar, [turned(50, 50, 10, 60, 0.6 + math.pi / 2)]) < 1e-3
    assert TASK.distance(bar, [turned(50, 50, 60, 10, -0.6)]) > 0.7
    assert TASK.agreement(bar, [turned(50, 50, 60, 10, -0.6)]) == 0
    assert TASK.distance(square, [turned(50, 50, 30, 30, math.pi / 4)]) > 0.3
    flat = [turned(50, 50, 30, 0, 0)]
    assert TASK.distance(flat, flat) == 0


def test_stout_boxes_with_their_angles_negated_agree_little_and_a_slight_turn_agrees():
    def stout(angles):
        return [turned(100 * at, 50, 40, 20, it) for at, it in enumerate(angles)]

    angles = np.linspace(0, math.pi, 24, endpoint=False)
    assert TASK.agreement(stout(angles), stout(-angles)) < FLOOR
    assert TASK.agreement(stout(angles), stout(angles + 0.1)) == 1


def test_crops_and_tiles_move_and_join_corners():
    assert moved([DOG], 100, 10)[0].corners[0] == (194, 65)
    left, right = turned(35, 50, 50, 10, 0), turned(65, 50, 50, 10, 0)
    seen = [(left, (0, 0, 60, 100)), (replace(right, score=0.8), (40, 0, 100, 100))]
    (whole,) = merge(seen, (0, 0, 100, 100))
    assert sorted(whole.corners) == [(10, 45), (10, 55), (90, 45), (90, 55)]
