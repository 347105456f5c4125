"""The pipeline hides how an artifact differs from its source."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgefleet_common.errors import InputError, ModelError, UnavailableError
from edgefleet_targets.inputs.arrays import encode_arrays
from edgefleet_targets.pipeline import Binding, Pipeline, PipelineSpec, open_runtime
from edgefleet_targets.profiles import builtin_targets
from edgefleet_targets.tensors import Quantisation, TensorInfo

HALVES = Quantisation(0.5, -3)
SPEC = PipelineSpec(
    task="tensor",
    inputs=(TensorInfo("x", (-1, 2, 3), "float32"),),
    outputs=(TensorInfo("y", (-1, 2, 3), "float32"),),
    bindings={"x": Binding("in", (0, 2, 1)), "y": Binding("out", (0, 2, 1))},
)
X = np.arange(12, dtype=np.float32).reshape(2, 2, 3)


class AddsOne:
    """To one quantised sample, with other names and axes."""

    inputs = (TensorInfo("in", (1, 3, 2), "int8", HALVES),)
    outputs = (TensorInfo("out", (1, 3, 2), "int8", HALVES),)

    def infer(self, inputs):
        assert (inputs["in"].shape, inputs["in"].dtype) == ((1, 3, 2), np.int8)
        return {"out": inputs["in"] + 2}


def npy(value):
    np.save(file := io.BytesIO(), value)
    return file.getvalue()


def test_a_batch_in_the_sources_terms_runs_on_a_static_quantised_artifact():
    assert np.array_equal(Pipeline(SPEC, [], AddsOne()).infer({"x": X})["y"], X + 1)


@pytest.mark.parametrize(
    "form",
    [X[0], X[:1], X[0].astype(int), {"x": X[0].tolist()}, npy(X[0]), encode_arrays({"x": X[0]})],
)
def test_one_sample_may_come_in_any_form(form):
    (answer,) = Pipeline(SPEC, [], AddsOne()).predict(form)
    assert (answer.label, answer.shape, answer.values) == ("y", (1, 2, 3), (1, 2, 3, 4, 5, 6))


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (X[0].T, r"shape \[3, 2\] does not fit 'x'"),
        (X[0] * np.nan, "finite numbers"),
        (X[0].astype(str), "finite numbers"),
        (X[:0], "is empty"),
        (X, "one sample"),
        ({"a": X, "b": X}, "No array is given for the input 'x'"),
        (b"a picture", r"Send a \.npy or \.npz"),
        (npy(np.array([{}])), r"Send a \.npy or \.npz"),
    ],
)
def test_a_wrong_input_is_the_callers_fault(form, message):
    with pytest.raises(InputError, match=message):
        Pipeline(SPEC, [], AddsOne()).predict(form)


@given(at=st.integers(0, 180), byte=st.integers(0, 255))
def test_a_damaged_file_is_refused_or_read_rightly(at, byte):
    file = bytearray(encode_arrays({"x": X[0]}))
    file[at] = byte
    try:
        values = Pipeline(SPEC, [], AddsOne()).predict(file)[0].values
    except InputError:
        return
    assert values == (1, 2, 3, 4, 5, 6)


def test_an_artifact_that_lacks_a_tensor_is_a_model_error():
    with pytest.raises(ModelError, match="no tensor named 'x'"):
        Pipeline(PipelineSpec(task="tensor", inputs=SPEC.inputs, outputs=()), [], AddsOne())


def test_another_machines_artifact_runs_here_only_when_asked(tmp_path):
    with pytest.raises(UnavailableError, match="The target ethos-u65 needs"):
        open_runtime(builtin_targets()["ethos-u65"], tmp_path / "model.tflite", on_cpu=False)
