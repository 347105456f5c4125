"""Exports the serving signature of a TensorFlow SavedModel."""

import tensorflow as tf
import tf2onnx

from . import MODEL, Example, ExportRequest, UnsupportedModelError, random_input

TOOLS = ("tensorflow-cpu", "tf2onnx")
SIGNATURE = "serving_default"


def export(request: ExportRequest) -> list[Example]:
    loaded = tf.saved_model.load(request.source)
    if SIGNATURE not in loaded.signatures:
        raise UnsupportedModelError(f"it has no signature named {SIGNATURE}. Save it with one.")
    serve = loaded.signatures[SIGNATURE]
    specs = dict(sorted(serve.structured_input_signature[1].items()))
    function = tf.function(lambda *inputs: serve(**dict(zip(specs, inputs, strict=True))))
    examples = []
    for batch in (2, 1):
        inputs = [
            random_input(tuple(it.shape), it.dtype.name, request, batch) for it in specs.values()
        ]
        examples.append((inputs, tf.nest.flatten(function(*inputs))))
    tf2onnx.convert.from_function(function, list(specs.values()), output_path=str(MODEL))
    return examples
