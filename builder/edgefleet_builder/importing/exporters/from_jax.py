"""Exports a JAX function that `jax.export.export(...).serialize()` wrote.

JAX has no exporter to ONNX. Its own way leads through TensorFlow to TFLite, which tf2onnx reads.
"""

from pathlib import Path

import jax
import tensorflow as tf
import tf2onnx
from jax.experimental import jax2tf

from . import MODEL, Example, ExportRequest, random_input

TOOLS = ("jax", "tensorflow-cpu", "tf2onnx")


def export(request: ExportRequest) -> list[Example]:
    exported = jax.export.deserialize(bytearray(Path(request.source).read_bytes()))

    def call(*inputs: object) -> list[object]:
        arguments, keywords = jax.tree.unflatten(exported.in_tree, inputs)
        return list(jax.tree.leaves(exported.call(*arguments, **keywords)))

    inputs = [
        random_input(
            tuple(n if isinstance(n, int) else None for n in it.shape), it.dtype.name, request, 1
        )
        for it in exported.in_avals
    ]
    specs = [tf.TensorSpec(it.shape, it.dtype, f"input{i}") for i, it in enumerate(inputs)]
    function = tf.function(jax2tf.convert(call, with_gradient=False), specs, autograph=False)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function.get_concrete_function()])
    Path("model.tflite").write_bytes(converter.convert())
    tf2onnx.convert.from_tflite("model.tflite", output_path=str(MODEL))
    return [(inputs, call(*inputs))]
