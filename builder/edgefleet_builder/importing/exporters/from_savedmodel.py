"""A TensorFlow SavedModel's serving signature."""

import tensorflow as tf
import tf2onnx

from . import MODEL, Probe, Request, UnsuitableError, noise

TOOLS = ("tensorflow-cpu", "tf2onnx")
SIGNATURE = "serving_default"


def export(request: Request) -> list[Probe]:
    loaded = tf.saved_model.load(request.source)
    if SIGNATURE not in loaded.signatures:
        raise UnsuitableError(f"it has no signature named {SIGNATURE}. Save it with one.")
    serve = loaded.signatures[SIGNATURE]
    specs = dict(sorted(serve.structured_input_signature[1].items()))
    function = tf.function(lambda *inputs: serve(**dict(zip(specs, inputs, strict=True))))
    probes = []
    for batch in (2, 1):
        inputs = [noise(tuple(it.shape), it.dtype.name, request, batch) for it in specs.values()]
        probes.append((inputs, tf.nest.flatten(function(*inputs))))
    tf2onnx.convert.from_function(function, list(specs.values()), output_path=str(MODEL))
    return probes
