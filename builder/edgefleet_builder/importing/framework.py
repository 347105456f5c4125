"""Asks a checkpoint's own framework, with its own processing, for its answers to some samples."""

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

from edgefleet_builder.importing.environments import ENVIRONMENT_OF, environment
from edgefleet_builder.importing.export import EXPORTERS
from edgefleet_builder.side_environment import run_tool
from edgefleet_builder.source import Source
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.tasks import Prediction, label_of

FRAMEWORKS = {"transformers": "Transformers", "ultralytics": "Ultralytics"}


@dataclass(frozen=True)
class FrameworkAnswers:
    answers: list[list[Prediction]]
    levels: NDArray[Any] | None  # What the model gets for a pixel of each of PROBE_COLOURS.


def ask_framework(source: Source, pipeline: Pipeline, files: Sequence[bytes]) -> FrameworkAnswers:
    """Raises RefusedError if it cannot answer. `files` are pictures, or texts as JSON."""
    kind, spec = source.origin.kind, pipeline.spec
    with tempfile.TemporaryDirectory(prefix="edgefleet-") as name:
        shutil.copytree(EXPORTERS, Path(name, "exporters"))
        for index, content in enumerate(files):
            Path(name, f"sample{index}").write_bytes(content)
        question = {
            "source": str(source.checkpoint),
            "samples": [f"sample{index}" for index in range(len(files))],
            "size": spec.image and spec.image.size,
            "max_length": spec.text and spec.text.max_length,
            "output": msgspec.to_builtins(spec.output),
        }
        python = environment(ENVIRONMENT_OF[kind])
        command = [str(python), "-Esm", "exporters.answers", kind, json.dumps(question)]
        run_tool(command, f"{FRAMEWORKS[kind]} cannot answer the samples", Path(name))
        with np.load(Path(name, "answers.npz")) as arrays:
            answers = [_answer(pipeline, arrays, index) for index in range(len(files))]
            return FrameworkAnswers(answers, arrays.get("levels"))


def _answer(pipeline: Pipeline, arrays: Any, index: int) -> list[Prediction]:
    if (output := arrays.get(f"output{index}")) is not None:
        return pipeline.task.decode({pipeline.spec.outputs[0].name: output}, None)
    return [
        Prediction(int(number), label_of(int(number), pipeline.task.labels), score, (a, b, c, d))
        for a, b, c, d, score, number in arrays[f"found{index}"].tolist()
    ]
