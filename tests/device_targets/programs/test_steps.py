"""The steps as a device runs them, with real models and no builder."""

import numpy as np
import onnx
import pytest

from edgefleet_common.errors import ModelError
from edgefleet_ota.release import read_release
from edgefleet_targets.pipeline import Pipeline, PipelineSpec, open_runtime
from edgefleet_targets.preprocess import ImageSpec
from edgefleet_targets.preprocess.files import decode_picture
from edgefleet_targets.profiles import find_target
from edgefleet_targets.programs import MAIN, Program, StepSpec, Stream
from edgefleet_targets.programs.python import load_code
from edgefleet_targets.programs.tile import TileOptions, merge
from edgefleet_targets.tasks import OutputSpec, Prediction, Tuning
from tests.support.chains import SIDE, patch_detector, scene
from tests.support.releases import make_release

MODEL, TILE, CROP = StepSpec("model"), StepSpec("tile"), StepSpec("crop", "colour")
BOX = (20, 30, 60, 70)
BLUE = scene(("blue", BOX))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    onnx.save(patch_detector(), folder / "model.onnx")
    runtime, _ = open_runtime(find_target("cpu"), folder / "model.onnx", on_cpu=True, threads=1)
    spec = PipelineSpec(
        task="detection",
        inputs=runtime.inputs,
        outputs=runtime.outputs,
        image=ImageSpec(size=(SIDE, SIDE), filter="linear"),
        output=OutputSpec(decoder="ssd"),
    )
    colour, _ = read_release(make_release(folder, "1"))["cpu"].open(on_cpu=True, threads=1)
    return {MAIN: Pipeline(spec, ["patch"], runtime), "colour": colour}


@pytest.fixture
def python(models, tmp_path):
    """A program with the function `step`, before or after the detector."""

    def make(when, code, *later):
        (tmp_path / "own.py").write_text(f"import sys\nimport numpy as np\n{code}")
        step = StepSpec("python", options={when: "own.py:step"})
        steps = [step, MODEL] if when == "before" else [MODEL, step]
        return Program(models, [*steps, *later], {"own.py": load_code(tmp_path / "own.py")})

    return make


def test_tiles_find_small_things_once_each_wherever_the_edges_fall(models):
    tiled = Program(models, [TILE, CROP])
    for left in range(30, 130, 7):
        small = (left, left // 2, left + 12, left // 2 + 12)
        picture = scene(("blue", small), size=(401, 263))
        assert Program(models).predict(picture) == []
        (found,) = tiled.predict(picture)
        assert found.box == pytest.approx(small, abs=1.1)
        assert found.extra["colour"][0]["label"] == "blue"


@pytest.mark.parametrize("whole", [True, False])
def test_something_larger_than_a_tile_is_one_box(models, whole):
    tiled = Program(models, [StepSpec("tile", options={"whole": whole})])
    (found,) = tiled.predict(scene(("red", large := (20, 24, 180, 120)), size=(256, 192)))
    assert found.box == pytest.approx(large, abs=2)


def test_merging_keeps_neighbours_other_classes_and_a_small_thing_in_a_large_one():
    picture, tile = (0, 0, 400, 400), (100, 100, 300, 300)
    seen = [
        (Prediction(0, "car", 0.9, (50, 50, 350, 350)), picture),
        (Prediction(0, "car", 0.8, (150, 150, 170, 170)), tile),
        (Prediction(0, "car", 0.7, (154, 150, 174, 170)), tile),
        (Prediction(1, "van", 0.6, (150, 150, 170, 170)), picture),
    ]
    assert merge(seen, picture) == [it for it, _ in seen]


def test_tiles_cover_the_picture_and_grow_rather_than_pass_their_limit():
    for height, width in ((4320, 7680), (71, 1001), (20, 30)):
        windows = TileOptions(whole=False, max_tiles=12).windows((64, 64), height, width)
        covered = np.zeros((height, width), bool)
        for x1, y1, x2, y2 in windows:
            covered[y1:y2, x1:x2] = True
        assert covered.all()
        assert len(windows) <= 12


def test_a_camera_frame_gets_the_answers_of_the_same_picture(models, python):
    frame = np.full((128 * 3 // 2, 128), 128, np.uint8)
    frame[128 + 15 : 128 + 35, 20:60:2] = 240  # Blue, in NV12's plane of colours.
    unchanged = python("before", "def step(picture): return picture", CROP)
    for program in (Program(models, [TILE, CROP]), unchanged):
        (found,) = program.predict(frame, "nv12")
        assert found.box == pytest.approx(BOX, abs=2.1)
        assert found.extra["colour"][0]["label"] == "blue"


def test_a_part_gives_its_boxes_in_the_original_picture(models):
    again = StepSpec("crop", "inner", {"margin": 0.3})
    (found,) = Program(models | {"inner": models[MAIN]}, [MODEL, again]).predict(BLUE)
    assert found.extra["inner"][0]["box"] == pytest.approx(BOX, abs=1)


@pytest.mark.parametrize("first", [MODEL, TILE])
def test_a_site_threshold_changes_the_answer_and_not_what_gates_see(models, first):
    program = Program(models, [first, CROP])
    (item := program.read(BLUE)).tuning = Tuning(score_threshold=0.95)
    assert program.answer(item) == []
    assert item.untuned == program.predict(BLUE) != []


def test_a_step_before_changes_what_every_model_sees_and_not_the_callers_array(python):
    program = python("before", "def step(it):\n it[:] = it[:, :, ::-1]\n return it", CROP)
    given = decode_picture(BLUE).copy()
    assert program.predict(given)[0].extra["colour"][0]["label"] == "red"
    assert (given == decode_picture(BLUE)).all()


def test_a_class_keeps_its_state_for_one_session_also_under_thresholds(python):
    code = """class step:
    frames = 0
    def __call__(self, found, picture):
        self.frames += 1
        print("a line")
        return [it | {"frame": np.int64(self.frames), "size": picture.shape} for it in found]"""
    session = (program := python("after", code)).open()
    for frame in (1, 2):
        (item := program.read(BLUE)).tuning = Tuning(score_threshold=0.5)
        assert session.feed(item, Stream())[0].extra == {"frame": frame, "size": [128, 128, 3]}
    assert program.predict(BLUE)[0].extra["frame"] == 1


@pytest.mark.parametrize(
    ("when", "result", "said"),
    [
        ("after", "1 / 0", "own.py:step failed at line 3, with ZeroDivisionError"),
        ("after", "sys.exit(0)", "SystemExit"),
        ("after", "None", "must return a list"),
        ("after", "['patch']", "Expected `object`"),
        ("after", "[{'label': 'patch'}]", "missing required field `score`"),
        ("after", "[it[0] | {'score': 90}]", "between 0 and 1"),
        ("after", "[it[0] | {'area': float('nan')}]", "Out of range float"),
        ("after", "[it[0] | {'file': sys.stdin}]", "no JSON value"),
        ("after", "[it[0] | {'box': [9, 9, 1, 1]}]", "left, top, right, bottom"),
        ("after", "it * 1001", "limit is 1000"),
        ("before", "None", "must return ndarray"),
        ("before", "it / 255", "uint8"),
        ("before", "it[10:]", "changed the picture's size"),
    ],
)
def test_a_step_that_fails_or_returns_rubbish_is_the_releases_fault(python, when, result, said):
    with pytest.raises(ModelError, match=said):
        python(when, f"def step(it): return {result}").predict(BLUE)


def test_answers_differ_by_their_parts_and_fields(models):
    metrics = Program(models, [MODEL, CROP]).metrics

    def answer(colour="blue", **fields):
        extra = {"colour": [{"index": len(colour), "label": colour, "score": 1}]} | fields
        return [Prediction(0, "patch", 0.9, BOX, extra=extra)]

    assert metrics.distance(answer(metres=2.0), answer(metres=2.02)) < 0.02
    for other in (answer("red", metres=2), answer(), answer(metres="far")):
        assert metrics.distance(answer(metres=2), other) == 1
        assert metrics.agreement(answer(metres=2), other) == 0
    assert metrics.agreement(answer(), answer(metres=2)) == 1  # An added field breaks nobody.
