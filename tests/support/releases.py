"""Small releases of a real model, made in milliseconds. It names a picture's strongest colour."""

import io
from pathlib import Path

import msgspec
import numpy as np
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from edgefleet_ota.formats import digest_of, encode_readably
from edgefleet_ota.known_answers import KnownAnswer, KnownAnswers
from edgefleet_ota.manifest import Manifest, Scores, TensorMap, TensorSpan, encode_manifest
from edgefleet_ota.release import describe_file
from edgefleet_targets.pipeline import PipelineSpec
from edgefleet_targets.preprocess import ImageSpec
from edgefleet_targets.profiles import find_target
from edgefleet_targets.tasks import Prediction
from edgefleet_targets.tensors import TensorInfo

MODEL = "colours"
LABELS = ("red", "green", "blue")
SIDE = 16


def picture(colour, size=(24, 24), form="PNG"):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, form)
    return file.getvalue()


RED, GREEN, BLUE = (picture(colour) for colour in ("red", "lime", "blue"))
BLACK = picture("black")


def make_release(
    folder,
    version,
    *,
    name=MODEL,
    targets=("cpu",),
    fault=None,
    ballast=0,
    seed=0,
    requires=(),
    labels=LABELS,
    color="rgb",
    framing=None,
    input_name="image",
    side=SIDE,
):
    """`ballast` is bytes of weights that only add size.

    The faults: "swapped" mixes up the channels, and "garbage" is no model. Three pass their known
    answers: "nan" gives NaN for a black picture, "hangs" never answers for one, and "needs light"
    calls every dim one red.
    With "reordered" its outputs are in reverse, and its known answers say so.
    """
    folder = Path(folder) / f"{name}-{version}"
    (folder / "known").mkdir(parents=True, exist_ok=True)
    (folder / "labels.txt").write_text("\n".join(labels))
    cases = []
    for index, data in enumerate((RED, GREEN, BLUE)):
        (folder / f"known/{index}.png").write_bytes(data)
        said = 2 - index if (color == "bgr") != (fault == "reordered") else index
        cases.append(KnownAnswer(f"known/{index}.png", (Prediction(said, labels[said], 1.0),)))
    weights = np.random.default_rng(seed).integers(-128, 128, ballast, np.int8)
    for target in targets:
        (folder / target).mkdir(exist_ok=True)
        manifest = Manifest(
            requires=requires,
            name=name,
            version=version,
            target=find_target(target),
            precision="fp32",
            pipeline=PipelineSpec(
                task="classification",
                inputs=(TensorInfo(input_name, (-1, 3, side, side), "float32"),),
                outputs=(TensorInfo("logits", (-1, 3), "float32"),),
                image=ImageSpec(size=(side, side), color=color, **framing or {}),
            ),
            model_files=(_write_model(folder, target, version, fault, weights, input_name, side),),
            labels=describe_file(folder, "labels.txt"),
            known_answer_files=tuple(describe_file(folder, case.file) for case in cases),
            known_answers=KnownAnswers(tuple(cases), 0.2, 0.1, synthetic=True),
            scores=Scores(metric="top1", score=100, reference=100, samples=3, method="test"),
            source_sha256=digest_of(version.encode()),
        )
        (folder / manifest.path).write_bytes(encode_manifest(manifest))
    return folder


def _spin_while_dark():
    kinds = {"turn": TensorProto.INT64, "again": TensorProto.BOOL, "held": TensorProto.FLOAT}
    shapes = {"turn": [], "again": [], "held": ["n", 3]}
    given = [helper.make_tensor_value_info(it, kinds[it], shapes[it]) for it in kinds]
    kept = [helper.make_tensor_value_info(f"{it} on", kinds[it], shapes[it]) for it in [*kinds][1:]]
    steps = [helper.make_node("Identity", [it], [f"{it} on"]) for it in ("again", "held")]
    body = helper.make_graph(steps, "spin", given, kept)
    return [
        helper.make_node("ReduceMax", ["most"], ["brightest"], keepdims=0),
        helper.make_node("Less", ["brightest", "dark"], ["is dark"]),
        helper.make_node("Loop", ["", "is dark", "ready"], ["logits"], body=body),
    ]


def _write_model(folder, target, version, fault, weights, input_name, side):
    mix = 20 * np.eye(3, dtype=np.float32)
    floor = np.float32(0 if fault == "nan" else 1e-6)
    constants = {
        "mix": mix[::-1] if fault in ("swapped", "reordered") else mix,
        "floor": floor,
        "ballast": weights,
    }
    constants |= {
        "one": np.float32(1),
        "leaning": np.float32([99 * (fault == "needs light"), 0, 0]),
    }
    nodes = [
        helper.make_node("ReduceMean", [input_name], ["means"], axes=[2, 3], keepdims=0),
        helper.make_node("ReduceMax", ["means"], ["most"], axes=[1]),
        helper.make_node("Add", ["most", "floor"], ["scale"]),
        helper.make_node("Div", ["means", "scale"], ["shares"]),
        helper.make_node("MatMul", ["shares", "mix"], ["plain"]),
        helper.make_node("Sub", ["one", "most"], ["dimness"]),
        helper.make_node("Mul", ["dimness", "leaning"], ["bias"]),
        helper.make_node("Add", ["plain", "bias"], ["ready" if fault == "hangs" else "logits"]),
    ]
    if fault == "hangs":
        constants["dark"] = np.float32(0.01)
        nodes += _spin_while_dark()
    graph = helper.make_graph(
        nodes,
        f"{target} {version}",
        [helper.make_tensor_value_info(input_name, TensorProto.FLOAT, ["n", 3, side, side])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["n", 3])],
        [numpy_helper.from_array(np.array(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    data = b"This is no model." if fault == "garbage" else model.SerializeToString()
    (folder / target / "model.onnx").write_bytes(data)
    spans = [
        TensorSpan("ballast", at, weights.size, "int8", weights.shape)
        for at in [data.find(weights.tobytes())]
        if at > 0
    ]
    (folder / target / "tensors.json").write_bytes(encode_readably(TensorMap(tuple(spans))))
    return msgspec.structs.replace(
        describe_file(folder, f"{target}/model.onnx"),
        tensor_map=describe_file(folder, f"{target}/tensors.json"),
    )
