"""A room with a red figure in it, and a release of a tiny detector that finds the figure."""

from pathlib import Path

import av
import numpy as np
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from edgefleet_ota.formats import digest_of
from edgefleet_ota.known_answers import KnownAnswer, KnownAnswers
from edgefleet_ota.manifest import Manifest, Scores, encode_manifest
from edgefleet_ota.release import describe_file
from edgefleet_targets.pipeline import PipelineSpec
from edgefleet_targets.preprocess import ImageSpec
from edgefleet_targets.profiles import find_target
from edgefleet_targets.tasks import OutputSpec, Prediction
from edgefleet_targets.tensors import TensorInfo

PEOPLE, SIDE, HALF_WIDTH = "people", 64, 1 / 16
RULES = {
    "lines.exit.points": [[0.8, 0], [0.8, 1]],
    "zones.table.points": [[0.3, 0], [0.7, 0], [0.7, 1], [0.3, 1]],
    "zones.table.dwell": "1s",
    "zones.table.debounce": "0.2s",
}


def room(place, size=(160, 120)):
    """The figure's centre is at that share of the width. With None, the room is empty."""
    (width, height), pixels = size, np.full((size[1], size[0], 3), 90, np.uint8)
    if place is not None:
        left, right = (max(0, round((place + it) * width)) for it in (-HALF_WIDTH, HALF_WIDTH))
        pixels[height // 4 : 3 * height // 4, left:right] = 230, 20, 20
    return pixels


def video_frame(place, size=(160, 120)):
    return av.VideoFrame.from_ndarray(room(place, size), "rgb24")


def camera_table(name, source, more=""):
    rules = "".join(f"{key} = {value!r}\n" for key, value in RULES.items())
    return f"[cameras.{name}]\nsource = '{source}'\nmodel = '{PEOPLE}'\n{rules}{more}\n"


def people_release(folder, version):
    (folder := Path(folder) / f"{PEOPLE}-{version}").joinpath("cpu").mkdir(parents=True)
    (folder / "labels.txt").write_text("person")
    (folder / "cpu/model.onnx").write_bytes(_model(version))
    Image.fromarray(room(0.5, (SIDE, SIDE))).save(folder / "known.png")
    known = KnownAnswer("known.png", (Prediction(0, "person", 1.0, (28, 16, 36, 48)),))
    manifest = Manifest(
        name=PEOPLE,
        version=version,
        target=find_target("cpu"),
        precision="fp32",
        pipeline=PipelineSpec(
            task="detection",
            inputs=(TensorInfo("image", (1, 3, SIDE, SIDE), "float32"),),
            outputs=(TensorInfo("boxes", (1, 1, 6), "float32"),),
            image=ImageSpec(size=(SIDE, SIDE)),
            output=OutputSpec(decoder="yolov8"),
        ),
        model_files=(describe_file(folder, "cpu/model.onnx"),),
        labels=describe_file(folder, "labels.txt"),
        known_answer_files=(describe_file(folder, "known.png"),),
        known_answers=KnownAnswers((known,), 0.2, 0.1, synthetic=True),
        scores=Scores(metric="map", score=100, reference=100, samples=1, method="test"),
        source_sha256=digest_of(version.encode()),
    )
    (folder / manifest.path).write_bytes(encode_manifest(manifest))
    return folder


def _model(version):
    half = HALF_WIDTH * SIDE
    constants = {
        "redness": np.reshape([4, -8, 0], (1, 3, 1, 1)),
        "zero": 0,
        "one": 1,
        "tiny": 1e-6,
        "columns": np.arange(SIDE) + 0.5,
        "by_centre": [[[1, 0, 1, 0, 0, 0]]],
        "by_score": [[[0, 0, 0, 0, 1, 0]]],
        "fixed": [[[-half, SIDE / 4, half, 3 * SIDE / 4, 0, 0]]],
    }
    steps = [
        ("Conv", "image redness", "red"),
        ("Clip", "red zero one", "mask"),
        ("ReduceSum", "mask", "area"),
        ("Mul", "mask columns", "moments"),
        ("ReduceSum", "moments", "moment"),
        ("Add", "area tiny", "divisor"),
        ("Div", "moment divisor", "centre"),
        ("Min", "area one", "score"),
        ("Mul", "centre by_centre", "sides"),
        ("Mul", "score by_score", "scores"),
        ("Sum", "sides scores fixed", "boxes"),
    ]
    graph = helper.make_graph(
        [
            helper.make_node(op, given.split(), [made], **{"keepdims": 0} if "Reduce" in op else {})
            for op, given, made in steps
        ],
        version,
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, SIDE, SIDE])],
        [helper.make_tensor_value_info("boxes", TensorProto.FLOAT, [1, 1, 6])],
        [numpy_helper.from_array(np.array(it, "f4"), name) for name, it in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()
