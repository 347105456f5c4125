"""Exports a Keras model from a .keras or .h5 file."""

import keras

from . import MODEL, Example, ExportRequest, UnsupportedModelError, random_input

TOOLS = ("keras", "tensorflow-cpu", "tf2onnx")


def export(request: ExportRequest) -> list[Example]:
    safe = not request.allow_pickle
    try:
        model = keras.saving.load_model(request.source, compile=False, safe_mode=safe)
    except ValueError as error:
        if "safe_mode" not in str(error):
            raise
        problem = "it holds a Lambda layer's code. If you trust it, add --allow-pickle."
        raise UnsupportedModelError(problem) from error
    examples = []
    for batch in (2, 1):
        inputs = [random_input(it.shape, it.dtype, request, batch) for it in model.inputs]
        structure = model.input if isinstance(model, keras.Function) else model.inputs[0]
        outputs = model(keras.tree.pack_sequence_as(structure, inputs), training=False)
        examples.append((inputs, keras.tree.flatten(outputs)))
    model.export(str(MODEL), format="onnx", verbose=False)
    return examples
