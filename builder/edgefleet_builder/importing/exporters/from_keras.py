"""A Keras model, as .keras or .h5."""

import keras

from . import MODEL, Probe, Request, UnsuitableError, noise

TOOLS = ("keras", "tensorflow-cpu", "tf2onnx")


def export(request: Request) -> list[Probe]:
    safe = not request.allow_pickle
    try:
        model = keras.saving.load_model(request.source, compile=False, safe_mode=safe)
    except ValueError as error:
        if "safe_mode" not in str(error):
            raise
        problem = "it holds a Lambda layer's code. If you trust it, add --allow-pickle."
        raise UnsuitableError(problem) from error
    probes = []
    for batch in (2, 1):
        inputs = [noise(it.shape, it.dtype, request, batch) for it in model.inputs]
        structure = model.input if isinstance(model, keras.Function) else model.inputs[0]
        outputs = model(keras.tree.pack_sequence_as(structure, inputs), training=False)
        probes.append((inputs, keras.tree.flatten(outputs)))
    model.export(str(MODEL), format="onnx", verbose=False)
    return probes
