"""What every runtime adapter promises, on its real runtime."""

import numpy as np
import onnxruntime as ort
import pytest

from edgefleet_builder import build
from edgefleet_common.errors import ModelError, UnavailableError
from edgefleet_targets.runtimes import BUILTIN, NO_CPU, LoadRequest, load_adapter
from tests.builder.environments import new_cache
from tests.builder.models import sensor_inputs, sensor_model, sensor_project

TARGETS = {"onnxruntime": "x86-cpu", "openvino": "intel-cpu", "litert": "arm-litert"}

pytestmark = pytest.mark.parametrize("name", [it for it in BUILTIN if it not in NO_CPU])


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """One FP32 model, in each runtime's own format."""
    folder = tmp_path_factory.mktemp("contract")
    for name, target in TARGETS.items():
        profile = f'extends = "{target}"\nname = "{name}"\nprecisions = ["fp32"]'
        (folder / f"{name}.toml").write_text(profile)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEFLEET_CACHE", new_cache(tmp_path_factory.mktemp("cache")))
        profiles = [folder / f"{name}.toml" for name in TARGETS]
        assert build(sensor_project(folder), profiles, folder / "out").passed
    return folder / "out"


@pytest.fixture
def model(release, name):
    return next(p for p in (release / name).iterdir() if p.suffix in (".onnx", ".xml", ".tflite"))


@pytest.fixture
def runtime(name, model):
    return load_adapter(name).open_model(LoadRequest(model, threads=1))


def test_it_names_its_version_and_the_processor_in_use(name, runtime):
    info = load_adapter(name).probe()
    assert (runtime.version, runtime.processor) == (info.version, "cpu")
    assert "fp32" in info.processors["cpu"]


def test_tensors_keep_their_names_and_order(runtime):
    described = [(info.name, info.least_shape, info.dtype) for info in runtime.inputs]
    assert described == [("wave", (1, 3, 8), "float32"), ("level.1", (1, 4), "float32")]
    outputs = runtime.infer(sensor_inputs(1))
    assert list(outputs) == [info.name for info in runtime.outputs] == ["state", "z/map:0", "alarm"]


def test_it_computes_what_the_source_does(runtime):
    source = ort.InferenceSession(sensor_model().SerializeToString())
    outputs = runtime.infer(sensor_inputs(1))
    for output in ("state", "alarm"):
        assert outputs[output] == pytest.approx(source.run([output], sensor_inputs(1))[0], abs=1e-4)


def test_an_answer_and_its_input_outlive_the_next_call(runtime):
    first = runtime.infer(given := sensor_inputs(1))["state"]
    kept = first.copy()
    assert not np.array_equal(runtime.infer(sensor_inputs(1, seed=1))["state"], kept)
    assert np.array_equal(first, kept)
    assert np.array_equal(given["wave"], sensor_inputs(1)["wave"])


def test_a_wrong_shape_is_an_error_that_leaves_it_working(runtime):
    expected = runtime.infer(sensor_inputs(1))["state"]
    with pytest.raises(ModelError):
        runtime.infer(sensor_inputs(1) | {"level.1": np.zeros((1, 7), np.float32)})
    assert np.array_equal(runtime.infer(sensor_inputs(1))["state"], expected)


@pytest.mark.parametrize("kept", [0, 0.3, None])
def test_a_damaged_or_missing_file_is_a_model_error(name, model, tmp_path, kept):
    if kept is not None:
        (tmp_path / model.name).write_bytes(model.read_bytes()[: int(kept * model.stat().st_size)])
    with pytest.raises(ModelError, match=model.name):
        load_adapter(name).open_model(LoadRequest(tmp_path / model.name))


def test_a_processor_that_is_absent_is_refused_and_never_replaced(name, model):
    adapter = load_adapter(name)
    for processor in {"tensorrt", "cuda", "rocm", "npu", "ethos-u"} - set(
        adapter.probe().processors
    ):
        with pytest.raises(UnavailableError):
            adapter.open_model(LoadRequest(model, processor))
