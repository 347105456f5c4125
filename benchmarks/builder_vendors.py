"""Each vendor's quantiser as its own quick start calls it, on the builder's calibration data."""

import contextlib
import io
import logging
import shutil
import warnings
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace

from edgefleet_builder.backends import Built
from edgefleet_builder.backends.lite_rt.graph import lite_graph
from edgefleet_builder.formats import tflite_file
from edgefleet_builder.job import Job
from edgefleet_targets.profiles import Target


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    logging.disable(logging.WARNING)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        yield


@quietly()
def onnx_runtime(job: Job, target: Target) -> Built:
    from onnxruntime.quantization import quantize_static

    folder, inputs = job.new_folder(), job.calibration_inputs("", job.reference)
    source = shutil.copyfile(job.source.path, folder / "source.onnx")
    reader = SimpleNamespace(get_next=lambda: next(inputs, None))
    quantize_static(source, folder / "model.onnx", reader)
    return Built(target, (folder / "model.onnx",))


@quietly()
def nncf(job: Job, target: Target) -> Built:
    import openvino as ov
    from nncf import Dataset, quantize

    shapes = {info.name: list(info.least_shape) for info in job.reference.spec.inputs}
    model = ov.convert_model(job.source.path, input=shapes)
    path = job.new_folder() / "model.xml"
    ov.save_model(quantize(model, Dataset(list(job.calibration_inputs("", job.reference)))), path)
    return Built(target, (path,))


@quietly()
def ai_edge_quantizer(job: Job, target: Target) -> Built:
    from ai_edge_litert.schema_py_generated import SignatureDefT, TensorMapT
    from ai_edge_quantizer import quantizer, recipe

    graph = lite_graph(job)
    model, pipeline = graph.load(), graph.built.open(job)[0]
    main = model.subgraphs[0]
    inputs, outputs = (
        [TensorMapT(main.tensors[i].name, i) for i in ends] for ends in (main.inputs, main.outputs)
    )
    model.signatureDefs = [SignatureDefT(inputs, outputs, "main")]  # It calibrates through one.
    tool = quantizer.Quantizer(tflite_file.encode_model(model), recipe.static_wi8_ai8())
    ranges = tool.calibrate({"main": list(job.calibration_inputs("", pipeline))}, num_threads=2)
    path = job.new_folder() / "model.tflite"
    path.write_bytes(tool.quantize(ranges).quantized_model)
    return replace(graph.built, target=target, files=(path,))


DEFAULTS = {"arm-cpu": onnx_runtime, "intel-npu": nncf, "arm-litert": ai_edge_quantizer}
