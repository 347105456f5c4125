"""Rockchip's NPUs. Its two packages are faked, except in the heavy cases."""

import os
import sys

import msgspec
import numpy as np
import onnx
import pytest
from msgspec.structs import replace

import edgefleet
from edgefleet.fleet_targets import choose_targets
from edgefleet_builder import build
from edgefleet_builder.backends import Recipe, open_backend
from edgefleet_builder.backends.rockchip import COMPILED_FROM, check_placement, toolkit
from edgefleet_builder.cache_folder import cache_folder
from edgefleet_builder.errors import RefusedError
from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress
from edgefleet_common.errors import ModelError, UnavailableError
from edgefleet_ota.known_answers import check_known_answers
from edgefleet_ota.release import read_release
from edgefleet_targets import pipeline, probe
from edgefleet_targets.capabilities import Capabilities, Hardware, why_unsuitable
from edgefleet_targets.profiles import find_target
from edgefleet_targets.runtimes import LoadRequest, RuntimeInfo, rknn
from tests.builder import models
from tests.builder.environments import new_cache
from tests.support.vendors.rk3588 import VENDORS, lay_out, toolkit_python

OWN_ENVIRONMENTS = cache_folder() / "environments"
MIXED = Recipe("mixed", float_layers=("left",))
RUNTIMES = {
    "onnxruntime": RuntimeInfo("1.32.0", {"cpu": ("int8", "fp32")}),
    "rknn": RuntimeInfo("2.5.0", {"npu": ("int8", "fp16")}),
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rockchip")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEFLEET_CACHE", new_cache(tmp_path_factory.mktemp("cache")))
        patch.setattr(toolkit, "environment", lambda: toolkit_python(folder))
        report = build(models.classifier_project(folder), ["rockchip-npu"], folder / "out")
    return folder / "out", report.artifacts[0]


@pytest.fixture
def board(tmp_path, monkeypatch):
    """Makes this machine an RK3588, and returns the class of its runtime."""
    root = lay_out(tmp_path / "board", "rk3588s")
    monkeypatch.syspath_prepend(VENDORS)
    monkeypatch.setattr(rknn, "ROOT", root)
    monkeypatch.setattr(rknn, "version", lambda _: "2.5.0")
    monkeypatch.setattr(probe.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(pipeline, "missing_hardware", lambda it: probe.missing_hardware(it, root))
    from rknnlite.api import RKNNLite

    yield RKNNLite
    for name in ("rknn", "rknn.api", "rknnlite", "rknnlite.api"):
        del sys.modules[name]


@pytest.mark.parametrize("accepted", ["", "yes", "1", "qualcomm"])
def test_nothing_is_downloaded_until_the_terms_are_accepted(tmp_path, monkeypatch, accepted):
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path))
    monkeypatch.setenv(toolkit.ACCEPTANCE, accepted)
    ran = []
    monkeypatch.setattr("edgefleet_builder.tool_environment.run_tool", lambda *it: ran.append(it))
    with pytest.raises(RefusedError, match=r"LICENSE.*EDGEFLEET_ACCEPT_TERMS=rockchip"):
        toolkit.environment()
    assert ran == []


def test_the_report_names_the_simulator_and_what_is_left_on_the_cpu(built):
    _, report = built
    assert (report.status, report.precision) == ("passed", "int8")
    assert report.method == "on Rockchip's simulator (rknn-toolkit2 2.5.0)"
    assert "1 of 2 operators run on the CPU: exDataConvert." in report.notes
    assert any("B that its CPU runs" in it for it in report.notes)


@pytest.mark.parametrize(("on_cpu", "runtime"), [(False, "rknn"), (True, "onnxruntime")])
def test_both_the_npu_and_the_cpu_give_the_known_answers(built, board, on_cpu, runtime):
    artifact = read_release(built[0])["rockchip-npu"]
    opened, execution = artifact.open(on_cpu=on_cpu)
    assert (execution.runtime, execution.stand_in) == (runtime, on_cpu)
    check_known_answers(artifact.manifest.known_answers, opened, built[0])
    assert [opened.predict(models.picture(200 + i))[0].label for i in range(4)] == models.LABELS


def test_a_computer_without_rockchips_packages_runs_the_release(built):
    opened = edgefleet.Pipeline.open(built[0])
    assert (opened.execution.runtime, opened.execution.stand_in) == ("onnxruntime", True)


@pytest.mark.parametrize(
    ("call", "result", "message"),
    [
        ("load_rknn", -1, "cannot load"),
        ("init_runtime", -1, "cannot start"),
        ("inference", None, "failed to run"),
        ("inference", [np.zeros(5)], "other sizes"),
    ],
)
def test_a_failure_that_is_only_returned_is_raised(
    built, board, monkeypatch, call, result, message
):
    monkeypatch.setattr(board, call, lambda *_, **__: result)
    with pytest.raises((ModelError, UnavailableError), match=message):
        read_release(built[0])["rockchip-npu"].open(on_cpu=False)


def test_a_file_for_another_chip_is_not_loaded(built, board):
    lay_out(rknn.ROOT, "rk3576")
    with pytest.raises(UnavailableError, match=r"compiled for rk3588.*RK3576"):
        rknn.open_model(LoadRequest(built[0] / "rockchip-npu/model.rknn", "npu"))


@pytest.mark.parametrize(
    ("chip", "driver", "target"),
    [
        ("rk3588s", "RKNPU", "rockchip-npu"),
        ("rk3576", "RKNPU", "rockchip-rk3576"),
        ("rk3568", "RKNPU", "rockchip-rk3566"),
        ("rk3562", "RKNPU", "rockchip-rk3562"),
        ("rk3588", "rocket", "arm-cpu"),
        ("rk3399", "RKNPU", "arm-cpu"),
    ],
)
def test_each_chip_is_given_its_own_target(tmp_path, chip, driver, target):
    hardware = Hardware("aarch64", accelerators=rknn.accelerators(lay_out(tmp_path, chip, driver)))
    found = Capabilities(hardware, RUNTIMES)
    assert choose_targets([{"capabilities": msgspec.to_builtins(found)}], None) == [target]
    assert bool(why_unsuitable(find_target("rockchip-npu"), found)) == (target != "rockchip-npu")


def test_a_refused_npu_gives_way_to_the_cpu_and_a_refused_cpu_to_nothing():
    found = Capabilities(Hardware("aarch64", accelerators={"rk3588": "NPU"}), RUNTIMES)
    fleet = [{"capabilities": msgspec.to_builtins(found)}]
    for refused in (["rockchip-npu"], ["rockchip-npu", "arm-cpu"]):
        assert choose_targets(fleet, None, refused) == ["arm-cpu"]


def test_a_board_with_nothing_to_fall_back_on_is_not_given_the_npus_artifact():
    found = Capabilities(Hardware("aarch64", accelerators={"rk3588": "NPU"}), RUNTIMES)
    alone = replace(found, runtimes={"rknn": RUNTIMES["rknn"]})
    assert "needs onnxruntime" in why_unsuitable(find_target("rockchip-npu"), alone)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [(" NPU ", " CPU ", "no part"), ("exDataConvert", "exMatMul", "exMatMul layers on the CPU")],
)
def test_work_that_the_compiler_leaves_on_the_cpu_is_refused(board, old, new, message):
    from rknn.api import TABLE

    with pytest.raises(RefusedError, match=message):
        check_placement(TABLE.replace(old, new))


def two_branches(folder):
    g = models.Graph()
    x = g.conv("stem", "image", g.weights(16, 3, 3, 3))
    both = [g.conv(it, x, g.weights(16, 16, 3, 3)) for it in ("left", "right")]
    x = g.add("Conv", "wide", g.add("Add", "sum", *both), 4 * g.weights(16, 16, 3, 3))
    x = g.conv("last", g.add("Clip", "six", x, 0.0, 6.0), g.weights(4, 16, 3, 3))
    g.add("Flatten", "logits", g.add("GlobalAveragePool", "pool", x))
    model = g.model({"image": [1, 3, models.SIDE, models.SIDE]}, {"logits": [1, 4]})
    job = open_job(models.classifier_project(folder, model), folder, Progress(None))
    return job, open_backend(job, find_target("rockchip-npu"))


def test_no_activation_is_left_to_a_range_which_the_toolkit_may_drop(tmp_path, monkeypatch):
    monkeypatch.setattr(toolkit, "environment", lambda: None)
    job, backend = two_branches(tmp_path)
    backend.make(MIXED, folder := job.new_folder())
    onnx.checker.check_model(model := onnx.load(folder / COMPILED_FROM), full_check=True)
    kinds = [it.op_type for it in model.graph.node]
    assert (kinds.count("Relu"), kinds.count("Clip")) == (4, 1)


@pytest.fixture
def real_toolkit(require, cache):
    """It is installed in the user's own cache, and never among the environments that CI keeps."""
    accepted = "rockchip" in os.environ.get(toolkit.ACCEPTANCE, "")
    require(accepted, f"{toolkit.ACCEPTANCE}=rockchip, which accepts {toolkit.TERMS}")
    OWN_ENVIRONMENTS.mkdir(parents=True, exist_ok=True)
    (cache / "environments").unlink()
    (cache / "environments").symlink_to(OWN_ENVIRONMENTS)


@pytest.mark.heavy
@pytest.mark.parametrize("target", ["rockchip-npu", "rockchip-rk3566"])
@pytest.mark.parametrize("project", [models.classifier_project, models.sensor_project])
def test_the_real_toolkit_compiles_and_scores(real_toolkit, tmp_path, project, target):
    (report,) = build(project(tmp_path), [target], tmp_path / "out").artifacts
    assert (report.status, report.precision, report.reason) == ("passed", "int8", None)
    compiled = (tmp_path / "out" / target / "model.rknn").read_bytes()
    assert compiled.startswith(b"RKNN")
    assert find_target(target).needs.accelerator.encode() in compiled


@pytest.mark.heavy
@pytest.mark.parametrize("recipe", [MIXED, Recipe("fp16")])
def test_the_real_simulator_answers_as_the_cpu_does(real_toolkit, tmp_path, recipe):
    job, backend = two_branches(tmp_path)
    built = backend.compile(backend.make(recipe, job.new_folder()))
    given = {"image": models.as_input([300])}
    wanted, got = (it.open(job)[0].infer(given)["logits"] for it in (built, built.twin))
    assert np.linalg.norm(got - wanted) < 0.02 * np.linalg.norm(wanted)
