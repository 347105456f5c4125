"""Builds with `min_speedup`. Multiply-adds stand in for the clock, as no test is timed."""

import numpy as np
import onnx
import pytest
from PIL import Image

from edgefleet_builder import build
from edgefleet_builder.backends.onnx_runtime.graph import float_graph
from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress
from edgefleet_builder.search.evaluator import Evaluator
from edgefleet_builder.shrinking import examples
from edgefleet_builder.shrinking.scenes import scenes_in, unseen_samples
from edgefleet_builder.shrinking.speed import Speeds
from edgefleet_common.errors import InputError
from edgefleet_ota.comparison.contract import Side, check_contract
from edgefleet_ota.release import read_release
from tests.builder import real_models
from tests.builder.models import (
    LABELS,
    Graph,
    classifier,
    classifier_project,
    picture,
    sensor_project,
    write_spec,
)


@pytest.fixture(autouse=True)
def counted_time(monkeypatch):
    def macs(job):
        return sum(it.macs for it in float_graph(job).ops)

    def measured(self, job, pipeline):
        return round(macs(self._source.job) / macs(job), 2)

    monkeypatch.setattr(Speeds, "_measured", measured)
    monkeypatch.setattr(examples, "MOST_FOR_EACH_SAMPLE", 4)  # Epochs end the training, not time.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def project(folder, speedup, max_drop=5, model=None, **changes):
    budget = {"max_drop": max_drop, "min_speedup": speedup}
    return classifier_project(folder, model, budget=budget, **changes)


def opened(release, target="cpu"):
    artifact = read_release(release)[target]
    program, _ = artifact.open_program(on_cpu=True)
    artifact.prove(program)  # Raises for a wrong known answer.
    return artifact.manifest, program.main


def test_a_smaller_input_serves_all_targets_and_is_kept_by_the_cache(tmp_path):
    spec, out = project(tmp_path, 1.4), tmp_path / "release"
    report = build(spec, ["cpu", "jetson"], out, progress=(steps := []).append)
    assert report.passed
    assert [it.done for it in steps if it.activity == "scoring the source model"].count(1) == 1
    manifest, pipeline = opened(out)
    assert (manifest.shrunk.changes, manifest.shrunk.trained_on) == ("input 20x20", 0)
    assert manifest.source_sha256 == manifest.origin.sha256 != manifest.shrunk.sha256
    assert manifest.scores.scenes == 0
    assert [pipeline.predict(picture(it))[0].label for it in range(4)] == LABELS
    assert pipeline.infer({"image": np.zeros((2, 3, 20, 20), "f")})["logits"].shape == (2, 4)
    assert read_release(out)["jetson"].manifest.pipeline.inputs == manifest.pipeline.inputs
    assert "set size = [24, 24] under [shrink]" in report.warnings[-1]

    chosen = {it.target: it.estimated for it in report.tradeoff.points if it.chosen}
    assert chosen == {"cpu": False, "jetson": True}
    assert "jetson: It is an estimated 1.44 times as fast" in " ".join(report.remarks)
    assert (out / "report.html").read_text().count('<rect class="estimated"') == 1

    steps, before = [], (out / manifest.path).read_bytes()
    assert build(spec, ["cpu", "jetson"], out, progress=steps.append).tradeoff == report.tradeoff
    assert (out / manifest.path).read_bytes() == before
    assert not [it for it in steps if it.subject.startswith("input")]


@pytest.mark.slow
def test_a_release_keeps_the_tensors_of_the_one_before_where_it_can(tmp_path):
    def side(speedup, version, **options):
        spec = project(tmp_path, speedup, max_drop=30, version=version)
        assert build(spec, ["cpu"], tmp_path / version, **options).passed
        return Side(read_release(tmp_path / version)["cpu"].manifest, LABELS)

    plain, small = side(None, "1"), side(2, "2")
    verdicts = [(it.subject, it.outcome) for it in check_contract(plain, small)]
    assert verdicts == [("contract", "pass"), ("size", "fail")]
    later = side(1.2, "3", previous=tmp_path / "2")
    assert later.pipeline.image.size == (16, 16)
    assert [it.outcome for it in check_contract(small, later)] == ["pass"]


@pytest.mark.slow
def test_a_slower_runtime_is_timed_before_any_artifact_is_built(tmp_path, monkeypatch):
    counted = Speeds._measured

    def measured(self, job, pipeline):
        is_slow = "vino" in type(pipeline.runtime).__module__
        return counted(self, job, pipeline) / (1.5 if is_slow else 1)

    monkeypatch.setattr(Speeds, "_measured", measured)
    report = build(project(tmp_path, 1.4, max_drop=30), ["intel-cpu"], tmp_path / "release")
    built = [(it.model, it.chosen) for it in report.tradeoff.points if it.target]
    assert built == [("input 16x16", True)]


def with_blocks():
    """The classifier, with two residual blocks that add nothing."""
    model, g = classifier(), Graph()
    x = "conv3.relu"
    for name in ("first", "second"):
        branch = g.conv(name, x, g.weights(48, 48, 5, 5) / 1e4, np.zeros(48))
        x = g.add("Add", f"{name}.add", x, branch)
    nodes = list(model.graph.node)
    at = next(at for at, it in enumerate(nodes) if it.name == "conv4")
    nodes[at].input[0] = x
    graph = model.graph
    nodes, weights = [*nodes[:at], *g.nodes, *nodes[at:]], [*graph.initializer, *g.constants]
    graph.CopyFrom(onnx.helper.make_graph(nodes, "test", graph.input, graph.output, weights))
    return model


@pytest.mark.slow
def test_blocks_that_are_not_missed_go_without_training(tmp_path, monkeypatch):
    ranked_on, compare = set(), Evaluator.compare

    def spy(self, *given):
        ranked_on.update(it.name for it in self._job.search_samples)
        return compare(self, *given)

    monkeypatch.setattr(Evaluator, "compare", spy)
    spec = project(tmp_path, 2, model=with_blocks(), shrink={"size": 24})
    Image.fromarray(picture(0)).save(tmp_path / "calibration/judged.png")
    assert build(spec, ["cpu"], tmp_path / "release").passed
    assert (len(ranked_on), [it for it in ranked_on if "judged" in it]) == (40, [])
    shrunk = opened(tmp_path / "release")[0].shrunk
    assert (shrunk.changes, shrunk.trained_on) == ("2 of 2 blocks removed", 0)


def with_constant_nodes():
    """The classifier as some exporters write it, with no initialisers."""
    model = classifier()
    nodes = [
        onnx.helper.make_node("Constant", [], [it.name], value=it) for it in model.graph.initializer
    ]
    graph = model.graph
    graph.CopyFrom(onnx.helper.make_graph([*nodes, *graph.node], "test", graph.input, graph.output))
    return model


def test_a_pruned_model_is_distilled_and_then_quantised(tmp_path):
    spec = project(tmp_path, 8, model=with_constant_nodes(), shrink={"size": 24})
    changes = "75% of channels removed"
    Image.fromarray(picture(0) // 2 * 2).save(tmp_path / "calibration/nearly judged.png")
    report = build(spec, ["x86-cpu"], tmp_path / "release")
    assert report.passed, report.remarks
    manifest, pipeline = opened(tmp_path / "release", "x86-cpu")
    assert manifest.shrunk.changes == f"{changes}, distilled"
    assert (manifest.precision, manifest.shrunk.trained_on) == ("int8", 40)
    assert manifest.pipeline.inputs[0].shape == (-1, 3, 24, 24)
    assert [pipeline.predict(picture(it))[0].label for it in range(1000, 1004)] == LABELS
    drops = {it.model: it.drop for it in report.tradeoff.points}
    assert drops[changes] > 5
    assert "Training used 40 of the 41" in " ".join(report.remarks)
    assert "had turned down 1 other model," in " ".join(report.remarks)


@pytest.mark.slow
def test_a_refusal_names_the_nearest_points_and_trains_on_nothing_that_judges(tmp_path):
    spec = project(tmp_path, 8, max_drop=0, data={"calibration": "evaluation"})
    report = build(spec, ["cpu"], out := tmp_path / "release")
    (artifact,) = report.artifacts
    assert artifact.status == "refused"
    assert sorted(it.name for it in out.iterdir()) == ["report.html", "report.json"]
    fastest = max((it for it in report.tradeoff.points if it.drop <= 0), key=lambda it: it.speedup)
    assert f"The fastest within it is {fastest.speedup:g} times as fast" in artifact.reason
    assert "The best that could be fast enough loses" in artifact.reason
    assert "only 0 of the 80 calibration samples" in artifact.notes[0]


@pytest.mark.slow
def test_the_time_limit_ends_the_search(tmp_path):
    spec = project(tmp_path, 2, shrink={"time_limit": "0s"})
    (artifact,) = build(spec, ["cpu"], tmp_path / "release").artifacts
    assert artifact.status == "refused"
    assert "The time limit of 0s ended the search" in artifact.notes[0]


@pytest.mark.slow
def test_a_model_that_cannot_shrink_is_only_timed(tmp_path):
    spec = sensor_project(tmp_path, budget={"min_speedup": 2})
    (artifact,) = build(spec, ["cpu"], tmp_path / "release").artifacts
    assert artifact.status == "refused"
    assert "Only a model of pictures" in artifact.notes[0]


@pytest.mark.parametrize(
    ("speedup", "changes", "options", "said"),
    [
        (0.5, {}, {}, "min_speedup"),
        (None, {"shrink": {"size": 16}}, {}, "needs min_speedup"),
        (2, {"shrink": {"time_limit": "soon"}}, {}, "time_limit: 'soon' is not a duration"),
        (2, {"shrink": {"time_limit": "30d"}}, {}, "at most 7d"),
        (2, {"shrink": {"size": 48}}, {}, "larger than the source's"),
        (2, {}, {"ray": "ray://127.0.0.1:1"}, "Build without --ray"),
    ],
)
def test_what_cannot_be_done_is_said_at_once(tmp_path, speedup, changes, options, said):
    with pytest.raises(InputError, match=said):
        build(project(tmp_path, speedup, **changes), ["cpu"], tmp_path / "release", **options)


def spot_detector():
    """YOLOX's table, with a box of three cells' width around each cell that is bright."""
    g, levels = Graph(), []
    for stride in (8, 16, 32):
        weight = np.zeros((6, 3, stride, stride))
        weight[4] = 40 / weight[4].size * (stride == 8)
        bias = [0.5, 0.5, np.log(3), np.log(3), -30, 9]
        x = g.add("Conv", f"conv{stride}", "image", weight, bias, strides=[stride] * 2)
        scores = g.add("Sigmoid", f"p{stride}", g.add("Slice", f"s{stride}", x, [4], [6], [1]))
        box = g.add("Slice", f"b{stride}", x, [0], [4], [1])
        x = g.add("Concat", f"c{stride}.all", box, scores, axis=1)
        levels.append(g.add("Reshape", f"flat{stride}", x, [1, 6, (128 // stride) ** 2]))
    g.add("Transpose", "table", g.add("Concat", "rows", *levels, axis=2), perm=[0, 2, 1])
    return g.model({"image": [1, 3, 128, 128]}, {"table": [1, 336, 6]})


def spot_project(tmp_path, speedup, threshold=0.25):
    """Returns the spec, and the last frame with the place of its spot."""
    room = (
        np.random.RandomState(0).randint(0, 120, (8, 16, 3), np.uint8).repeat(16, 0).repeat(16, 1)
    )
    (tmp_path / "frames").mkdir()
    for index in range(28):
        frame, top, left = room.copy(), 32 + 32 * (index // 14), 16 + 16 * (index % 14)
        frame[top : top + 16, left : left + 16] = 255
        Image.fromarray(frame).save(tmp_path / f"frames/{index}.png")
    onnx.save(spot_detector(), tmp_path / "model.onnx")
    spec = write_spec(
        tmp_path / "model.toml",
        task="detection",
        input={"resize": "letterbox", "anchor": "top-left"},
        output={"decoder": "yolox", "score_threshold": threshold},
        data={"calibration": "frames"},
        budget={"min_speedup": speedup},
        checks={"accept": ["decoder"]},
    )
    return spec, frame, left, top


@pytest.mark.slow
@pytest.mark.parametrize(("threshold", "is_said"), [(0.25, False), (0.9, True)])
def test_a_refusal_says_when_boxes_lie_at_the_threshold(tmp_path, threshold, is_said):
    spec, *_ = spot_project(tmp_path, 100, threshold)
    (artifact,) = build(spec, ["cpu"], tmp_path / "release").artifacts
    assert artifact.status == "refused"
    assert ("100% of the source's boxes score just over" in artifact.notes[-1]) == is_said


@pytest.mark.slow
def test_a_detector_for_one_scene_says_so_and_answers_in_the_pictures_pixels(tmp_path):
    spec, frame, left, top = spot_project(tmp_path, 1.9)
    report = build(spec, ["cpu"], tmp_path / "release")
    manifest, pipeline = opened(tmp_path / "release")
    assert (manifest.pipeline.image.size, manifest.scores.scenes) == ((64, 128), 1)
    assert len(manifest.usual_looks) == 3
    assert any("made smaller for one scene" in it for it in report.warnings)
    (found,) = pipeline.predict(frame)
    assert found.box == pytest.approx((left - 16, top - 16, left + 32, top + 32), abs=0.1)


@pytest.mark.slow
def test_a_fixed_camera_is_one_scene_and_photos_are_none(tmp_path, test_data):
    def job(name, **data):
        (tmp_path / name).mkdir()
        spec = real_models.yolox(test_data, tmp_path / name, data=data)
        return open_job(spec, tmp_path / name, Progress())

    video = test_data / "video/visitors.mp4"
    door = job("door", calibration=f"{video}#t=0,40", evaluation=f"{video}#t=30.1")
    assert scenes_in(door) == 1
    times = [float(it.name.rpartition("=")[2]) for it in unseen_samples(door, door.calibration)]
    assert len(times) > 50
    assert max(times) < 30
    assert scenes_in(job("belt", calibration=str(test_data / "video/bottles.mp4"))) >= 1
    assert scenes_in(job("photos", calibration=str(test_data / "coco/images"))) == 0


@pytest.mark.slow
def test_a_tflite_source_is_told_why_it_stays_as_it_is(tmp_path, test_data, monkeypatch):
    monkeypatch.setattr(Speeds, "_measured", lambda *_: 1.0)
    data = {"calibration": str(test_data / "coco_masks")}
    spec = real_models.mobilenet(test_data, tmp_path, data=data, budget={"min_speedup": 2})
    (artifact,) = build(spec, ["cpu"], tmp_path / "release").artifacts
    assert artifact.status == "refused"
    assert "A TFLite source cannot be made smaller" in artifact.notes[0]
