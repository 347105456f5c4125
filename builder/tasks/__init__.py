"""What the builder knows of each task: how to recognise, check and score a model of it.

Each module here has its counterpart in `device_targets.tasks`, and is imported on use.
"""

from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal

import msgspec

from builder.spec import Budget, Spec
from device_targets.pipeline import Pipeline
from device_targets.tasks import OutputSpec, Prediction
from device_targets.tensors import Tensors

if TYPE_CHECKING:
    from builder.data.truths import Truths
    from builder.metrics import Metric
    from builder.source import Source

TASKS = {
    "classification": "builder.tasks.classification:ClassificationTask",
    "detection": "builder.tasks.detection:DetectionTask",
    "embedding": "builder.tasks.embedding:EmbeddingTask",
    "tensor": "builder.tasks.tensor:TensorTask",
}


class BuildTask:
    truth: Literal["class", "boxes"] | None = None  # What labelled data holds for each sample.
    needs_pictures = False
    is_raw = False  # Callers get the outputs as they are, and may send the inputs so too.

    def output_spec(self, spec: Spec, path: Path, source: "Source") -> OutputSpec:
        """From the spec at `path`, and from what the model says of itself."""
        given = msgspec.structs.asdict(spec.output)
        return OutputSpec(**{key: value for key, value in given.items() if value is not None})

    def settle(
        self, spec: Spec, source: "Source", trial: Pipeline, seen: Sequence[Tensors]
    ) -> tuple[OutputSpec, int | None]:
        """Given the outputs for a few samples: how to read them, and how many classes they have.

        Raises ModelError if they do not suit the task.
        """
        return trial.spec.output, None

    def requires(self, output: OutputSpec) -> tuple[str, ...]:
        """The features, beyond the task itself, that an agent needs to read the outputs so."""
        return ()

    def metric(self, output: OutputSpec, budget: Budget, truths: "Truths") -> "Metric":
        raise NotImplementedError

    def true_answer(
        self, truths: "Truths", sample: int, labels: Sequence[str], size: tuple[int, int]
    ) -> list[Prediction] | None:
        """What a perfect model would answer, given the picture's height and width."""
        return None


def build_task(name: str) -> BuildTask:
    task: BuildTask = resolve_name(TASKS[name])()
    return task
