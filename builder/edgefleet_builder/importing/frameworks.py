"""The frameworks' virtual environments, and predictions that a framework makes itself.

An environment is installed on first use, and only then.
"""

import json
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.data.files import read_document
from edgefleet_builder.importing.exporters.checkpoints import needs_timm
from edgefleet_builder.source import Source
from edgefleet_builder.tool_environment import run_tool, tool_environment
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.tasks import Prediction, label_of, masks
from edgefleet_targets.tasks.segmentation.runs import ClassRuns
from edgefleet_targets.tasks.segmentation.semantic import Semantic

_TORCH, _ONNX = "torch==2.13.0", "onnx==1.24.0"
_TRANSFORMERS = (_TORCH, _ONNX, "onnxscript==0.7.2", "transformers==5.27.1", "pillow")
INSTALLS: dict[str, tuple[tuple[str, ...], ...]] = {
    # onnx2torch asks for torchvision, for two operators that cannot be trained through.
    "pytorch": (_TRANSFORMERS, ("--no-deps", "onnx2torch==1.5.15", "torch-pruning==1.6.1")),
    # Apart, because Transformers imports torchvision wherever it is, and that may not fit PyTorch.
    "timm": (_TRANSFORMERS, ("--no-deps", "timm==1.0.32", "torchvision==0.28.0")),
    "ultralytics": (
        (_TORCH, _ONNX, "matplotlib", "opencv-python-headless", "psutil", "pyyaml", "requests"),
        # It asks for an OpenCV that needs a screen's libraries, and for what only training uses.
        ("--no-deps", "ultralytics==8.4.190", "torchvision==0.28.0"),
    ),
    "tensorflow": (
        ("tensorflow-cpu==2.22.0", "keras==3.16.0", "tf2onnx==1.17.0", "jax==0.10.2", _ONNX),
    ),
}
ENVIRONMENT_OF = {
    "jax": "tensorflow",
    "keras": "tensorflow",
    "pytorch": "pytorch",
    "savedmodel": "tensorflow",
    "transformers": "pytorch",
    "ultralytics": "ultralytics",
}

EXPORTERS = Path(__file__).with_name("exporters")
FRAMEWORKS = {"transformers": "Transformers", "ultralytics": "Ultralytics"}


def framework_of(kind: str, checkpoint: Path) -> str:
    """Names the environment in which a source is exported."""
    if kind == "transformers" and needs_timm(read_document(checkpoint / "config.json")):
        return "timm"
    return ENVIRONMENT_OF[kind]


def environment(name: str) -> Path:
    return tool_environment(name, INSTALLS[name])


@dataclass(frozen=True)
class FrameworkAnswers:
    answers: list[list[Prediction]]
    levels: NDArray[Any] | None  # What the model gets for a pixel of each of PROBE_COLOURS.


def predict_with_framework(
    source: Source, pipeline: Pipeline, files: Sequence[bytes]
) -> FrameworkAnswers:
    """Gets answers from a checkpoint's own framework, with its own preprocessing.

    `files` are pictures, or texts as JSON. Raises RefusedError if the framework cannot answer.
    """
    kind, spec = source.origin.kind, pipeline.spec
    with tempfile.TemporaryDirectory(prefix="edgefleet-") as name:
        shutil.copytree(EXPORTERS, Path(name, "exporters"))
        for index, content in enumerate(files):
            Path(name, f"sample{index}").write_bytes(content)
        request = {
            "source": str(source.checkpoint),
            "samples": [f"sample{index}" for index in range(len(files))],
            "size": spec.image and spec.image.size,
            "max_length": spec.text and spec.text.max_length,
            "output": msgspec.to_builtins(spec.output),
        }
        python = environment(framework_of(kind, source.checkpoint or source.path))
        command = [str(python), "-Esm", "exporters.predict", kind, json.dumps(request)]
        run_tool(command, f"{FRAMEWORKS[kind]} cannot answer the samples", Path(name))
        with np.load(Path(name, "answers.npz")) as arrays:
            answers = [_answer(pipeline, arrays, index, it) for index, it in enumerate(files)]
            return FrameworkAnswers(answers, arrays.get("levels"))


def _answer(pipeline: Pipeline, arrays: Any, index: int, file: bytes) -> list[Prediction]:
    task, geometry = pipeline.task, pipeline.prepare(file).geometry
    if isinstance(task, Semantic) and (classes := arrays.get(f"classes{index}")) is not None:
        return task.listed(ClassRuns.of_pixels(classes), lambda _: 1.0)
    if (output := arrays.get(f"output{index}")) is not None:
        return task.decode({pipeline.spec.outputs[0].name: output}, geometry)
    found = [
        Prediction(int(number), label_of(int(number), pipeline.task.labels), score, (a, b, c, d))
        for a, b, c, d, score, number in arrays[f"found{index}"].tolist()
    ]
    for field in ("keypoints", "corners"):
        for at, points in enumerate(arrays.get(f"{field}{index}", ())):
            given = {field: tuple(map(tuple, points.tolist()))}
            found[at] = msgspec.structs.replace(found[at], **given)
    for at, it in enumerate(found):
        if geometry and (edges := arrays.get(f"edges{index}.{at}")) is not None:
            mask = masks.encode(edges, (geometry.y.source, geometry.x.source))
            found[at] = msgspec.structs.replace(it, mask=mask)
    return found
