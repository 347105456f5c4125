import pytest

from edgefleet_common.errors import InputError
from edgefleet_ota.comparison.scores import rightness
from edgefleet_targets.tasks import TASKS, OutputSpec, Prediction
from edgefleet_targets.tasks.truths import read_truth

LABELS = ("person", "motorcycle", "dog")
PERSON, MOTORCYCLE = (0, 0, 10, 30), (20, 10, 50, 30)
FOUND = [Prediction(0, "person", 0.9, PERSON), Prediction(1, "motorcycle", 0.6, MOTORCYCLE)]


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
        ("embedding", "dog", "like the reply's embedding"),
    ],
)
def test_a_truth_that_could_be_misread_is_refused(task, posted, words):
    with pytest.raises(InputError, match=words):
        read_truth(_task(task), posted)
