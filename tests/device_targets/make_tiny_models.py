"""Writes the models in `edgefleet_targets.runtimes.tiny_models`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from onnx import TensorProto, helper, numpy_helper

from edgefleet_targets.profiles import find_target
from edgefleet_targets.runtimes.tiny_models import tiny_model

SIZE = 8  # Of the height, the width and the channels.
SHAPE = [1, SIZE, SIZE, SIZE]


def onnx_model():
    weights = numpy_helper.from_array(-np.eye(SIZE, dtype=np.float32)[..., None, None], "weights")
    ends = [[helper.make_tensor_value_info(it, TensorProto.FLOAT, SHAPE)] for it in "xy"]
    nodes = [helper.make_node("Conv", ["x", "weights"], ["y"])]
    graph = helper.make_graph(nodes, "negate", *ends, [weights])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


def quantised_model():
    model, grid = onnx_model(), ["step", "zero"]
    constants = {"step": np.float32(1), "zero": np.uint8(128), "fine": np.float32(1 / 64)}
    constants |= {"levels": -64 * np.eye(SIZE, dtype=np.int8)[..., None, None], "none": np.int8(0)}
    del model.graph.node[:], model.graph.initializer[:]
    model.graph.initializer.extend(numpy_helper.from_array(it, n) for n, it in constants.items())
    model.graph.node.extend(
        helper.make_node(kind, inputs, [output])
        for kind, inputs, output in (
            ("QuantizeLinear", ["x", *grid], "xq"),
            ("DequantizeLinear", ["xq", *grid], "xd"),
            ("DequantizeLinear", ["levels", "fine", "none"], "weights"),
            ("Conv", ["xd", "weights"], "exact"),
            ("QuantizeLinear", ["exact", *grid], "yq"),
            ("DequantizeLinear", ["yq", *grid], "y"),
        )
    )
    return model


def lite_model():
    def tensor(name, shape, kind, buffer, scale):
        levels = _table(schema.QuantizationParametersT, scale=[scale], zeroPoint=[0])
        fields = {"shape": shape, "type": kind, "buffer": buffer, "quantization": levels}
        return _table(schema.TensorT, name=name, **fields)

    int8, int32, conv = (
        schema.TensorType.INT8,
        schema.TensorType.INT32,
        schema.BuiltinOperator.CONV_2D,
    )
    constants = [-64 * np.eye(SIZE, dtype=np.int8), np.zeros(SIZE, np.int32)]
    operator = _table(
        schema.OperatorT,
        inputs=[0, 1, 2],
        outputs=[3],
        builtinOptionsType=schema.BuiltinOptions.Conv2DOptions,
        builtinOptions=_table(schema.Conv2DOptionsT, strideW=1, strideH=1),
    )
    tensors = [
        tensor("x", SHAPE, int8, 0, 1),
        tensor("weights", [SIZE, 1, 1, SIZE], int8, 1, 1 / 64),
        tensor("bias", [SIZE], int32, 2, 1 / 64),
        tensor("y", SHAPE, int8, 0, 1),
    ]
    graph = _table(schema.SubGraphT, tensors=tensors, inputs=[0], outputs=[3], operators=[operator])
    code = _table(schema.OperatorCodeT, builtinCode=conv, deprecatedBuiltinCode=conv, version=3)
    buffers = [_table(schema.BufferT, data=it.view(np.uint8).ravel()) for it in constants]
    model = _table(schema.ModelT, version=3, operatorCodes=[code], subgraphs=[graph])
    model.buffers = [schema.BufferT(), *buffers]
    return model


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return builder.Output()


def _table(kind, **fields):
    vars(table := kind()).update(fields)
    return table


def compile_for_imx93(plain, folder):
    board = find_target("ethos-u65").build
    vela = [sys.executable, "-m", "ethosu.vela", plain, "--config=Arm/vela.ini"]
    vela += ["--accelerator-config", board["accelerator"], "--memory-mode", board["memory_mode"]]
    vela += ["--system-config", board["system_config"], "--output-dir", folder]
    subprocess.run(vela, check=True)
    return Path(folder, f"{plain.stem}_vela.tflite")


def main():
    onnx.save(quantised_model(), tiny_model("onnxruntime", "qnn"))
    onnx.save(onnx_model(), tiny_model("onnxruntime", "cpu"))
    (plain := tiny_model("litert", "cpu")).write_bytes(packed(lite_model()))
    with tempfile.TemporaryDirectory() as folder:
        shutil.copyfile(compile_for_imx93(plain, folder), tiny_model("litert", "ethos-u"))


if __name__ == "__main__":
    main()
