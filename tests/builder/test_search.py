"""Models that plain INT8 ruins, and what the search makes of them."""

from itertools import pairwise

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

from edgefleet_builder import build
from edgefleet_builder.graph.layers import Op, find_layers, float_order
from edgefleet_builder.graph.ranges import Statistics
from edgefleet_builder.graph.weights import rounded_by_kernel, rounding_error
from edgefleet_builder.search.evaluator import Evaluator
from edgefleet_builder.search.recipes import RecipeChooser
from edgefleet_builder.search.stopwatch import Stopwatch
from edgefleet_ota.release import read_release
from edgefleet_targets.runtimes.onnx_runtime import AVOID_SATURATION
from tests.builder.models import classifier, classifier_project


def board(folder, precisions):
    path = folder / "board.toml"
    path.write_text(f'extends = "arm-cpu"\nname = "board"\nprecisions = {precisions}')
    return path


def test_the_layers_at_fault_stay_in_float_and_each_precision_is_judged_once(tmp_path, monkeypatch):
    scored, score = [], Evaluator.score
    monkeypatch.setattr(Evaluator, "score", lambda *given: scored.append(given[1]) or score(*given))
    targets = ["x86-cpu", "intel-npu", "jetson", "arm-litert"]
    report = build(classifier_project(tmp_path, classifier("outlier")), targets, tmp_path / "out")
    for artifact in report.artifacts:
        assert (artifact.status, artifact.precision) == ("passed", "mixed")
        assert "conv3" in (left := {layer.name for layer in artifact.float_layers})
        assert left <= {"conv2", "conv3"}
        assert artifact.int8_mac_share > 0.7
        assert [trial.precision for trial in artifact.trials] == ["int8", "mixed"]
        assert artifact.trials[0].drop > 30
    assert len(scored) == 2 * len(targets)


@pytest.mark.slow
def test_equalisation_keeps_a_depthwise_model_wholly_in_int8(tmp_path):
    spec = classifier_project(tmp_path, classifier("uneven"))
    (artifact,) = build(spec, ["arm-cpu"], tmp_path / "out").artifacts
    assert (artifact.status, artifact.precision) == ("passed", "int8")
    assert "equalisation" in artifact.recipe


@pytest.mark.slow
def test_a_dead_channel_keeps_its_bias(tmp_path):
    spec = classifier_project(tmp_path, classifier("dead"))
    report = build(spec, ["arm-cpu", "arm-litert"], tmp_path / "out")
    assert [(a.precision, a.agreement) for a in report.artifacts] == [("int8", 100)] * 2


@pytest.mark.slow
def test_float_is_used_where_no_int8_recipe_fits_and_that_is_said(tmp_path):
    spec = classifier_project(tmp_path, classifier("outlier"))
    report = build(spec, [board(tmp_path, ["int8", "fp32"])], tmp_path / "out")
    assert (report.artifacts[0].status, report.artifacts[0].precision) == ("passed", "fp32")
    assert any("No INT8 recipe fits" in line and "conv3" in line for line in report.remarks)


@pytest.mark.slow
def test_a_target_without_float_is_refused_naming_the_layers_and_others_are_kept(tmp_path):
    spec = classifier_project(tmp_path, classifier("outlier"))
    report = build(spec, [board(tmp_path, ["int8"]), "cpu"], tmp_path / "out")
    assert [artifact.status for artifact in report.artifacts] == ["refused", "passed"]
    assert "conv2" in report.artifacts[0].reason
    assert list(read_release(tmp_path / "out")) == ["cpu"]


@pytest.mark.slow
def test_the_previous_recipe_is_tried_first_and_dropped_when_it_fails(tmp_path):
    def version(number, flaw, previous):
        spec = classifier_project(tmp_path, classifier(flaw), version=number)
        return build(spec, ["arm-cpu"], tmp_path / number, previous=previous).artifacts[0]

    version("1", None, None)
    second = version("2", "outlier", tmp_path / "1")
    assert "previous release" in second.trials[0].recipe
    assert (second.status, second.precision) == ("passed", "mixed")
    third = version("3", None, tmp_path / "2")
    assert len(third.trials) == 1
    assert [x.name for x in third.float_layers] == [x.name for x in second.float_layers]


@pytest.mark.slow
def test_the_recipe_does_not_depend_on_the_evaluation_data(tmp_path):
    spec = classifier_project(tmp_path, classifier("outlier"))
    build(spec, ["arm-cpu"], tmp_path / "a")
    for file in sorted(tmp_path.glob("evaluation/*/*"))[::2]:
        file.unlink()
    build(spec, ["arm-cpu"], tmp_path / "b")
    assert onnx.load(tmp_path / "a/arm-cpu/model.onnx") == onnx.load(
        tmp_path / "b/arm-cpu/model.onnx"
    )


def test_a_tail_that_joins_boxes_and_scores_belongs_to_no_layer():
    ops = [
        Op("body", "Conv", ("x",), ("a",), 900, 900),
        Op("relu", "Relu", ("a",), ("b",)),
        Op("boxes", "Conv", ("b",), ("c",), 100, 100),
        Op("classes", "Conv", ("b",), ("d",), 100, 100),
        Op("stride", "Mul", ("c",), ("e",)),
        Op("scores", "Sigmoid", ("d",), ("f",)),
        Op("join", "Concat", ("e", "f"), ("y",)),
    ]
    members = {layer.name: [op.name for op in layer.others] for layer in find_layers(ops)}
    assert members == {"body": ["relu"], "boxes": [], "classes": []}


@pytest.mark.parametrize(
    ("method", "least", "most"), [("minmax", 12, 12), ("percentile", 4, 5), ("mse", 3.5, 4.5)]
)
def test_ranges_treat_one_stray_value_by_their_method(method, least, most):
    seen, random = Statistics(), np.random.RandomState(0)
    for _ in range(40):
        seen.add(random.standard_normal(30_000).astype(np.float32))
    seen.add(np.float32([12]))
    low, high = seen.range(method)
    assert -6 < low < -3.5
    assert least <= high <= most


@pytest.mark.parametrize(("speedup", "flaw"), [(0.9, None), (1.1, "outlier")])
@pytest.mark.slow
def test_int8_that_gains_no_time_gives_way_to_small_weights(tmp_path, monkeypatch, speedup, flaw):
    monkeypatch.setattr(Stopwatch, "speedup", lambda *_: speedup)
    monkeypatch.setattr(RecipeChooser, "mixed", lambda *_, **__: pytest.fail("It gains nothing."))
    spec = classifier_project(tmp_path, classifier(flaw))
    report = build(spec, ["x86-cpu", "intel-cpu"], tmp_path / "out")
    for artifact in report.artifacts:
        assert (artifact.status, artifact.int8_mac_share) == ("passed", 0)
        assert artifact.recipe == "INT8 weights, with float arithmetic"
        assert ("times as long as float" in artifact.notes[0]) == (speedup < 1)
    files = (tmp_path / "out/x86-cpu/model.onnx", tmp_path / "out/intel-cpu/model.bin")
    assert all(it.stat().st_size < 0.6 * report.reference.bytes for it in files)


def test_seven_bits_are_tried_despite_their_forecast_where_only_they_gain_time(
    tmp_path, monkeypatch
):
    def speedup(_, built):
        return 0.9 if AVOID_SATURATION in built.target.options.get("session", {}) else 1.5

    monkeypatch.setattr(Stopwatch, "speedup", speedup)
    monkeypatch.setattr(RecipeChooser, "with_savings", lambda _, recipe: recipe)
    spec = classifier_project(tmp_path, classifier("outlier"))
    (artifact,) = build(spec, ["x86-cpu"], tmp_path / "out").artifacts
    assert (artifact.status, artifact.speedup) == ("passed", 1.5)
    assert "7-bit weights" in artifact.recipe
    assert "conv3" in {layer.name for layer in artifact.float_layers}


@pytest.mark.slow
def test_a_near_miss_gets_few_float_layers_first_and_more_if_those_fail(tmp_path, monkeypatch):
    monkeypatch.setattr(Stopwatch, "speedup", lambda *_: 1.5)
    monkeypatch.setattr("edgefleet_builder.search.JUST_MISSED", 100)
    mixed = RecipeChooser.mixed

    def too_few_at_first(chooser, *, lightly):
        found = mixed(chooser, lightly=lightly)
        return replace(found, float_layers=("conv1",)) if lightly else found

    monkeypatch.setattr(RecipeChooser, "mixed", too_few_at_first)
    spec = classifier_project(tmp_path, classifier("outlier"))
    (artifact,) = build(spec, ["x86-cpu"], tmp_path / "out").artifacts
    assert artifact.status == "passed"
    assert "conv3" in {layer.name for layer in artifact.float_layers}
    assert next(it for it in artifact.trials if it.precision == "mixed").drop > 30


@pytest.mark.slow
def test_only_a_target_whose_processor_is_at_hand_is_timed(tmp_path, monkeypatch):
    monkeypatch.setattr("edgefleet_builder.search.stopwatch.LEAST_SECONDS", 0)
    report = build(
        classifier_project(tmp_path, classifier()), ["x86-cpu", "arm-cpu"], tmp_path / "o"
    )
    assert [bool(it.trials[0].speedup) for it in report.artifacts] == [True, False]


@pytest.mark.slow
def test_the_fastest_kernels_are_allowed_only_with_weights_that_cannot_saturate(tmp_path):
    build(classifier_project(tmp_path, classifier()), ["x86-cpu", "arm-cpu"], tmp_path / "out")
    largest = {}
    for target in ("x86-cpu", "arm-cpu"):
        stored = onnx.load(tmp_path / "out" / target / "model.onnx").graph.initializer
        weights = [onnx.numpy_helper.to_array(it) for it in stored if len(it.dims) > 1]
        largest[target] = max(abs(it.astype(int)).max() for it in weights if it.shape[1] > 1)
    assert largest == {"x86-cpu": 64, "arm-cpu": 127}
    assert read_release(tmp_path / "out")["x86-cpu"].manifest.target.options == {"session": {}}


def test_a_layer_beside_one_in_float_is_cheaper_to_leave_there():
    ops = [Op(it, "Conv", (was,), (it,), 100, 100, (9, 9)) for was, it in pairwise("xabcde")]
    order = float_order(find_layers(ops), {"a": 0.1, "b": 1, "c": 0.1, "d": 9, "e": 0.9}, 1)
    assert order[:3] == ["d", "e", "b"]


def test_a_range_before_swish_leaves_out_what_that_flattens():
    seen = Statistics()
    seen.add(3 * np.random.RandomState(0).standard_normal(30_000).astype(np.float32) - 2)
    (low, high), (own_low, own_high) = seen.range("mse"), seen.range("mse", "Swish")
    assert low < -10 < -8 < own_low < -4
    assert own_high == pytest.approx(high, rel=0.3)


def test_a_kernels_rounding_errors_cancel_and_survive_the_quantiser():
    weight = np.random.RandomState(0).standard_normal((8, 16, 3, 3))
    rounded, level = rounded_by_kernel(weight, 64), abs(weight).max((1, 2, 3))[:, None] / 64
    assert (abs((rounded - weight).sum((2, 3))) <= 0.5001 * level).all()
    assert (abs(rounded - weight).max((2, 3)) < level).all()
    assert abs(rounding_error(rounded, 64)).max() < 1e-12
