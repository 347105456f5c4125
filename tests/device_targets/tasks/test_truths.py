import numpy as np
import pytest

from edgefleet_common.errors import InputError
from edgefleet_ota.comparison.scores import rightness
from edgefleet_targets.rows.spec import Usual
from edgefleet_targets.tasks import TASKS, OutputSpec, Prediction, masks
from edgefleet_targets.tasks.truths import judges_all, read_truth

LABELS = ("person", "motorcycle", "dog")
PERSON, MOTORCYCLE = (0, 0, 10, 30), (20, 10, 50, 30)
FOUND = [Prediction(0, "person", 0.9, PERSON), Prediction(1, "motorcycle", 0.6, MOTORCYCLE)]
TURNED = ((31, 35.5), (37, 27.5), (17, 12.5), (11, 20.5))
POINTS = [(50, 10), (20, 60), (80, 110)]


def _task(name, **output):
    return TASKS.find(name)(OutputSpec(**output), LABELS)


@pytest.mark.parametrize(
    ("posted", "answer", "share"),
    [
        ("Motorcycle", FOUND, 1),
        (["motorcycle", "dog"], FOUND, 0.5),
        ([{"label": "person", "box": PERSON}, {"label": 1, "box": MOTORCYCLE}], FOUND, 1),
        ([{"label": "motorcycle", "box": MOTORCYCLE}], FOUND, 2 / 3),
        ([{"label": "person", "box": MOTORCYCLE}], FOUND, 0),
        ([], FOUND, 0),
        ([], [], 1),
        ("dog", [], 0),
    ],
)
def test_a_detector_is_scored_on_all_that_it_found(posted, answer, share):
    task = _task("detection")
    assert rightness(task, read_truth(task, posted), answer) == pytest.approx(share)


def test_several_labels_are_a_whole_answer():
    task = _task("classification", multi_label=True)
    answer = [
        Prediction(0, "person", 0.9),
        Prediction(2, "dog", 0.8),
        Prediction(1, "motorcycle", 0),
    ]
    shares = [rightness(task, read_truth(task, it), answer) for it in (["dog", 0], "dog", [])]
    assert shares == pytest.approx([1, 2 / 3, 0])


@pytest.mark.parametrize(
    ("task", "posted", "words"),
    [
        ("classification", [], "one class"),
        ("classification", True, "should be like"),
        ("detection", "moterbike", "no class"),
        ("detection", [{"label": "dog", "bbox": PERSON}], "bbox is not read"),
        ("detection", [{"label": "dog", "box": [10, 10, 5, 5]}], "x1, y1, x2, y2"),
        ("detection", [{"label": "dog", "box": PERSON}, "person"], "each object its place"),
        ("detection", [{"label": "dog", "corners": TURNED[:3]}], "four corners"),
        ("detection", [{"label": "dog", "box": [0, 0, 1e308, 1e308]}], "in pixels"),
        ("segmentation", [{"label": "dog", "corners": TURNED}], "only masks"),
        ("anomaly", "broken", '"normal" or "anomalous"'),
        ("regression", [], "0 values"),
        ("embedding", "dog", "like the reply's embedding"),
    ],
)
def test_a_truth_that_could_be_misread_is_refused(task, posted, words):
    with pytest.raises(InputError, match=words):
        read_truth(_task(task), posted)


def _share(task, posted, answer):
    return rightness(task, read_truth(task, posted), answer)


def test_a_verdict_and_a_quantity_are_given_as_people_would():
    task, alarm = _task("anomaly"), [Prediction(1, "anomalous", 7.5)]
    for posted in ("Anomalous", True, 1, {"anomalous": True}, {"score": 3, "anomalous": True}):
        assert read_truth(task, posted) == [Prediction(1, "anomalous", 1)]
    assert [_share(task, it, alarm) for it in (True, "normal", False)] == [1, 0, 0]
    task = _task("regression", options={"usual": [Usual(500, 40)]})
    answer = task.read_reply([510])
    assert [_share(task, it, answer) for it in (500, [500], {"values": [500]})] == [0.75] * 3
    with pytest.raises(InputError, match="has 2 values"):
        read_truth(task, [500, 1])


def test_a_pose_needs_no_box_or_scores_and_a_box_alone_judges_only_that():
    task, box = _task("pose", options={"keypoints": 3}), (15, 5, 85, 115)
    answer = [Prediction(0, "person", 0.9, box, keypoints=[(x + 1, y, 0.8) for x, y in POINTS])]
    for points in (POINTS, [(*it, 2) for it in POINTS], [(0, 0, 0), *POINTS[1:]]):
        assert _share(task, [{"label": "person", "keypoints": points}], answer) > 0.98
    boxed = [{"label": "person", "box": box}]
    assert _share(task, boxed, answer) == 1
    truths = (boxed, "person", [{"label": "person", "keypoints": POINTS}], [])
    whole = [judges_all(task, read_truth(task, it), answer) for it in truths]
    assert whole == [False, False, True, True]
    with pytest.raises(InputError, match="3 keypoints"):
        read_truth(task, [{"label": "person", "keypoints": POINTS[:2]}])


def test_corners_and_masks_get_the_box_around_them():
    (pixels := np.zeros((40, 60), bool))[10:30, 20:50] = True
    mask = {"size": [40, 60], "counts": masks.from_pixels(pixels).counts}
    posted = [{"label": "dog", "corners": TURNED}, {"label": "dog", "mask": mask}]
    boxes = [it.box for it in read_truth(_task("detection"), posted)]
    assert boxes == [(11, 12.5, 37, 35.5), MOTORCYCLE]
