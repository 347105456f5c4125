"""A runtime's refusal names the operator that it lacks, in the builder and on a device."""

import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema

from edgefleet_builder.formats.tflite_file import read_model, write_model
from edgefleet_builder.source import open_source
from edgefleet_common.errors import InputError, ModelError
from edgefleet_targets.runtimes import LoadRequest, load_adapter
from edgefleet_targets.runtimes.tiny_models import tiny_model


def with_custom_operator(runtime, folder):
    if runtime == "litert":
        model = read_model(tiny_model("litert", "cpu"))
        for code in model.operatorCodes:
            code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
            code.customCode = b"acme.Sharpen"
        write_model(model, path := folder / "model.tflite")
        return path
    model = onnx.load(tiny_model("onnxruntime", "cpu"))
    model.graph.node[0].domain, model.graph.node[0].op_type = "acme", "Sharpen"
    model.opset_import.add(domain="acme", version=1)
    onnx.save(model, path := folder / "model.onnx")
    return path


@pytest.mark.parametrize("runtime", ["onnxruntime", "litert", "openvino"])
def test_a_custom_operator_is_named(runtime, tmp_path):
    path, message = with_custom_operator(runtime, tmp_path), r"has no operator acme.Sharpen, which"
    with pytest.raises(ModelError, match=message):
        load_adapter(runtime).open_model(LoadRequest(path))
    with pytest.raises(InputError, match=message):
        open_source(path)
