"""Networks with Swish and channels of very unequal range, as a YOLO has."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from msgspec.structs import replace

from edgefleet_builder import build
from edgefleet_builder.backends import Recipe, open_backend
from edgefleet_builder.backends.rockchip import toolkit
from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress
from edgefleet_ota.release import read_release
from edgefleet_targets.profiles import find_target
from edgefleet_targets.runtimes import _native
from tests.builder.devices import error_against_this_machine, on_emulated_arm, on_old_runtimes
from tests.builder.environments import new_cache
from tests.builder.models import SIDE, Graph, as_input, classifier_project, write_spec

TARGETS = ["x86-cpu", "arm-cpu", "jetson"]


def network():
    g = Graph()

    def layer(name, x, weight, **attributes):
        bias, pads = g.random.uniform(-0.2, 0.2, len(weight)), [weight.shape[-1] // 2] * 4
        y = g.add("Conv", name, x, weight, bias, pads=pads, **attributes)
        return g.add("Mul", f"{name}.swish", y, g.add("Sigmoid", f"{name}.gate", y))

    gain = np.array([300.0, 300] + [1] * 22)
    x = layer("stem", "image", (g.weights(24, 3, 3, 3).T * gain).T)
    x = layer("depthwise", x, (g.weights(48, 1, 3, 3).T / gain.repeat(2)).T, group=24)
    halves = [layer(name, x, g.weights(16, 48, 1, 1)) for name in ("left", "right")]
    x = g.add("Concat", "both", *halves, axis=1)
    x = g.add("Flatten", "features", g.add("GlobalAveragePool", "pool", x))
    inputs = {"image": ["batch", 3, SIDE, SIDE]}
    features = run(g.model(inputs, {x: None}).SerializeToString(), range(5000, 5200))
    centred, wanted = features - features.mean(0), 6 * np.eye(4)[np.arange(200) % 4] - 1.5
    gram = centred.T @ centred
    head = np.linalg.solve(gram + np.trace(gram) / 100 * np.eye(32), centred.T @ wanted)
    g.add("Gemm", "logits", x, head.T, -features.mean(0) @ head, transB=1)
    return g.model(inputs, {"logits": ["batch", 4]})


def run(model, pictures, options=None):
    return ort.InferenceSession(model, options).run(None, {"image": as_input(pictures)})[0]


def error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swish")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEFLEET_CACHE", new_cache(tmp_path_factory.mktemp("cache")))
        build(classifier_project(folder, network()), TARGETS, folder / "release")
    return folder / "release"


def with_kernel(saved_to=None, threads=1):
    options = ort.SessionOptions()
    options.register_custom_ops_library(_native.__file__)
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.optimized_model_filepath, options.log_severity_level = str(saved_to or ""), 3
    options.intra_op_num_threads = threads
    return options


@pytest.mark.parametrize("target", TARGETS)
def test_every_layer_is_int8_and_the_small_channels_survive(release, target):
    artifact, pictures = read_release(release)[target], range(9000, 9020)
    assert artifact.manifest.precision == "int8"
    pipeline, _ = artifact.open(on_cpu=True)
    got = [pipeline.infer({"image": as_input([it])})["logits"][0] for it in pictures]
    assert error(np.array(got), run(release.with_name("model.onnx"), pictures)) < 0.08


def test_the_runtime_uses_the_kernel_and_needs_no_transpose_around_it(release, tmp_path):
    run(release / "x86-cpu/model.onnx", [0], with_kernel(saved := tmp_path / "optimised.onnx"))
    kinds = [node.op_type for node in onnx.load(saved).graph.node]
    assert (kinds.count("SwishU8"), kinds.count("QLinearConv")) == (4, 4)
    assert kinds.count("Transpose") <= 2


@pytest.mark.parametrize("target", ["x86-cpu", "arm-cpu"])
def test_a_runtime_without_the_kernel_gives_the_same_answers(release, target):
    model, plain = release / target / "model.onnx", ort.SessionOptions()
    plain.add_session_config_entry("session.x64quantprecision", "1")
    onnx.checker.check_model(model, full_check=True)
    fast = run(model, range(30), with_kernel(threads=2))
    assert error(run(model, range(30), plain), fast) < 0.02
    np.testing.assert_array_equal(run(model, range(30), with_kernel()), fast)


def test_the_oldest_runtime_has_the_kernel_too(require, release):
    for target, result in on_old_runtimes(require, release, TARGETS[:2]).items():
        assert result["version"] == "1.16.3"
        assert error_against_this_machine(release, target, result) < 0.03


@pytest.mark.slow
def test_so_has_aarch64(require, release, tmp_path):
    (result,) = on_emulated_arm(require, release, ["arm-cpu"], tmp_path).values()
    assert error_against_this_machine(release, "arm-cpu", result) < 0.03


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_dead_channels_shared_weights_and_a_swish_that_is_an_output(tmp_path, axes):
    g, kernel, shape = Graph(), [3] * axes, [4, *[round(400 ** (1 / axes))] * axes]

    def layer(name, x, weight, channels, **attributes):
        bias = g.random.uniform(-0.2, 0.2, channels)
        y = g.add("Conv", name, x, weight, bias, pads=[1] * 2 * axes, **attributes)
        return g.add("Mul", f"{name}.swish", g.add("Sigmoid", f"{name}.gate", y), y)

    first = layer("first", "x", (g.weights(8, 4, *kernel).T * (np.arange(8) > 1)).T, 8)
    x = layer("depthwise", first, g.weights(8, 1, *kernel), 8, group=8)
    shared = g.constant(g.weights(8, 8, *kernel))
    x = layer("again", layer("once", x, shared, 8), shared, 8)
    wide = ["n", 8, *shape[1:]]
    onnx.save(g.model({"x": ["n", *shape]}, {x: wide, first: wide}), tmp_path / "model.onnx")
    samples = g.random.randn(26, *shape).astype("f")
    np.save(tmp_path / "data.npy", samples[2:])
    spec = write_spec(tmp_path / "model.toml", task="tensor", data={"calibration": "data.npy"})
    job, given = open_job(spec, tmp_path, Progress(None)), {"x": samples[:2]}
    built = open_backend(job, find_target("x86-cpu")).make(Recipe("int8"), job.new_folder())
    got = built.open(job, threads=2)[0].infer(given)
    assert max(error(got[name], it) for name, it in job.reference.infer(given).items()) < 0.1


@pytest.mark.parametrize("name", ["qualcomm-npu", "rockchip-npu"])
def test_an_npu_is_never_given_the_kernel_that_only_a_cpu_has(tmp_path, monkeypatch, name):
    monkeypatch.setattr(toolkit, "environment", lambda: None)
    target = find_target(name)
    asking = replace(target, build=target.build | {"fuse_swish": True})
    job = open_job(classifier_project(tmp_path, network()), tmp_path, Progress(None))
    open_backend(job, asking).make(Recipe("int8"), folder := job.new_folder())
    assert {it.domain for file in folder.glob("*.onnx") for it in onnx.load(file).graph.node} == {
        ""
    }
