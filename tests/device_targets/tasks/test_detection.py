import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgefleet_common.errors import ModelError, UnavailableError
from edgefleet_targets.preprocess import ImageSpec
from edgefleet_targets.preprocess.geometry import place
from edgefleet_targets.tasks import OutputSpec, Prediction, boxes
from edgefleet_targets.tasks.detection import Detection

# A picture 256 wide and 96 high, halved and laid 8 rows down in an input of 128 by 64.
GEOMETRY = place(ImageSpec(size=(64, 128), resize="letterbox"), 96, 256)
CELLS = 8 * 16 + 4 * 8 + 2 * 4
LABELS = ["cat", "dog", "bird"]
DOG = Prediction(1, "dog", 0.72, (48.0, 16.0, 112.0, 48.0))  # 24, 16, 56, 32 in the input.


def table(rows, row, index=5):
    values = np.zeros((1, rows, len(row)), np.float32)
    values[0, index] = row
    return values


OUTPUTS = {
    # The cell in row 1 and column 2 of stride 16.
    "yolox": [table(CELLS, [0.5, 0.5, np.log(2), 0, 0.9, 0.1, 0.8, 0], 128 + 8 + 2)],
    "yolov5": [table(3 * CELLS, [40, 24, 32, 16, 0.9, 0.1, 0.8, 0])],
    "yolov8": [table(CELLS, [40, 24, 32, 16, 0.1, 0.72, 0]).swapaxes(1, 2)],
    "yolov8 in shares": [table(CELLS, [0.3125, 0.375, 0.25, 0.25, 0.1, 0.72, 0]).swapaxes(1, 2)],
    "yolov8 without NMS": [table(300, [24, 16, 56, 32, 0.72, 1])],
    "ssd": [
        table(9, [0.25, 0.1875, 0.5, 0.4375], 0),
        np.ones((1, 9)),
        np.full((1, 9), 0.72),
        np.ones(1),
    ],
}
OUTPUTS["ssd of TensorFlow 2"] = [OUTPUTS["ssd"][i] for i in (2, 0, 3, 1)]


def decode(decoder, outputs, labels=LABELS):
    task = Detection(OutputSpec(decoder=decoder), labels)
    return task.decode({str(i): value for i, value in enumerate(outputs)}, GEOMETRY)


@pytest.mark.parametrize("form", OUTPUTS)
def test_each_decoder_maps_its_box_back_to_the_original(form):
    assert decode(form.split()[0], OUTPUTS[form]) == [DOG]


@pytest.mark.parametrize("decoder", ["yolox", "yolov5", "yolov8", "ssd"])
def test_an_empty_scene_gives_nothing_and_a_misfit_is_named(decoder):
    assert decode(decoder, [0 * value for value in OUTPUTS[decoder]]) == []
    with pytest.raises(ModelError, match=rf"{decoder} cannot read the outputs '0' \[1, 10\]"):
        decode(decoder, [np.zeros((1, 10))])


def test_nan_and_a_wrong_number_of_labels_are_errors():
    with pytest.raises(ModelError, match="NaN"):
        decode("yolov5", [OUTPUTS["yolov5"][0] * np.nan])
    with pytest.raises(ModelError, match="3 classes for 2 labels"):
        decode("yolov5", OUTPUTS["yolov5"], ["cat", "dog"])


def test_duplicates_go_within_a_class_only():
    (rows,) = OUTPUTS["yolov5"][0].copy()
    rows[6], rows[7] = [41, 24, 32, 16, 0.9, 0, 0.7, 0], [41, 24, 32, 16, 0.9, 0.6, 0, 0]
    assert [p.label for p in decode("yolov5", [rows[None]])] == ["dog", "cat"]


@given(seed=st.integers(0, 1000), count=st.integers(0, 80))
def test_both_ways_of_suppression_agree(seed, count):
    random = np.random.RandomState(seed)
    found = boxes.from_centres(random.uniform(0, 50, (count, 2)), random.uniform(0, 40, (count, 2)))
    arguments = found, random.randint(0, 3, count), 0.45, 30
    few = boxes.suppress(*arguments)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(boxes, "MAX_COMPARED_AT_ONCE", -1)
        assert boxes.suppress(*arguments) == few


def test_a_marginal_box_may_come_and_go_but_a_sure_one_may_not():
    distance = Detection(OutputSpec(decoder="ssd"), LABELS).distance
    marginal = Prediction(0, "cat", 0.26, (0, 0, 20, 20))
    assert distance([DOG], [DOG, marginal]) < 0.05
    assert distance([DOG], [Prediction(1, "dog", 0.7, (49, 16, 112, 49))]) < 0.1
    assert distance([DOG], [Prediction(2, "bird", 0.72, DOG.box)]) == distance([DOG], []) == 1


def test_a_plugin_adds_a_decoder(tmp_path, monkeypatch):
    with pytest.raises(UnavailableError, match="Install its plugin"):
        decode("mine", OUTPUTS["ssd"])
    (folder := tmp_path / "mine-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: mine\nVersion: 1")
    entry = "[edgefleet.decoders]\nmine = edgefleet_targets.tasks.decoders:ssd"
    (folder / "entry_points.txt").write_text(entry)
    monkeypatch.syspath_prepend(tmp_path)
    assert decode("mine", OUTPUTS["ssd"]) == [DOG]


def test_releases_agree_by_boxes_of_one_name_and_empty_frames_are_no_evidence():
    task = Detection(OutputSpec(), ())
    cat, near, dog, renumbered = (
        Prediction(index, name, 0.9, (x, 0, x + 100, 100))
        for index, name, x in ((0, "cat", 0), (0, "cat", 9), (0, "dog", 0), (1, "cat", 0))
    )
    cases = [([], []), ([cat], []), ([cat], [near]), ([cat], [dog]), ([cat], [renumbered])]
    assert [task.agreement(*case) for case in cases] == [None, 0, 1, 0, 1]
    assert task.agreement([cat, dog], [near]) == pytest.approx(2 / 3)
    assert task.paired_labels([cat], [dog]) == [("cat", "dog")]
