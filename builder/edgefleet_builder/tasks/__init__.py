"""What the builder knows of each task: how to recognise, check and score a model of it.

Each module here has its counterpart in `edgefleet_targets.tasks`, and is imported on use.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.spec import UNSET, Budget, Spec
from edgefleet_common.errors import InputError
from edgefleet_common.toml import suggestion
from edgefleet_targets.pipeline import Pipeline, PipelineSpec
from edgefleet_targets.preprocess import Geometry, ImageSpec
from edgefleet_targets.registry import Registry
from edgefleet_targets.tasks import TASKS, OutputSpec, Prediction
from edgefleet_targets.tensors import Tensors

if TYPE_CHECKING:
    from edgefleet_builder.data.samples import Dataset
    from edgefleet_builder.data.shapes import ShapeKind
    from edgefleet_builder.data.truths import Truths
    from edgefleet_builder.job import Job
    from edgefleet_builder.metrics import Metric
    from edgefleet_builder.source import Source

BUILD_TASKS: "Registry[BuildTask]" = Registry(
    "task",
    "edgefleet.build_tasks",
    {
        "anomaly": "edgefleet_builder.tasks.anomaly:AnomalyTask",
        "classification": "edgefleet_builder.tasks.classification:ClassificationTask",
        "detection": "edgefleet_builder.tasks.detection:DetectionTask",
        "embedding": "edgefleet_builder.tasks.embedding:EmbeddingTask",
        "pose": "edgefleet_builder.tasks.pose:PoseTask",
        "regression": "edgefleet_builder.tasks.regression:RegressionTask",
        "segmentation": "edgefleet_builder.tasks.segmentation:SegmentationTask",
        "tensor": "edgefleet_builder.tasks.tensor:TensorTask",
    },
)
ULTRALYTICS_PICTURES: dict[str | None, dict[str, str]] = {
    **{
        it: {"resize": "letterbox", "filter": "linear"}
        for it in ("detect", "segment", "pose", "obb")
    },
    "classify": {"resize": "crop"},
}

Size = tuple[int, int]


class Certainty(IntEnum):
    """How surely a model is one of a task."""

    NONE = 0
    LAST_RESORT = 1
    SHAPE = 2
    FAMILY = 3
    STATED = 4


@dataclass(frozen=True)
class Draft:
    """A task's part of the spec that `init` writes."""

    picture: dict[str, Any]  # The keys of `[input]` that can be told,
    origin: str  # and a sentence on where they come from.
    output: tuple[tuple[str, Any, str], ...] = ()  # Keys of `[output]`, with values and hints.
    evidence: str = ""  # What sample data showed.


class BuildTask:
    """One task, as the builder sees it. A subclass needs only `metric`."""

    truth: Literal["class", "boxes"] | None = None  # What labelled data holds for each sample.
    coco_files: tuple[str, ...] = ("instances",)  # Which it reads, of several in one folder.
    ultralytics_tasks: tuple[str, ...] = ()  # Those of `source.UNDECODABLE` that it decodes.
    reads_values = False  # Its labels are no classes, and `fitted` reads them.
    needs_pictures = False
    is_raw = False  # Callers get the outputs as they are, and may send the inputs so too.
    may_find_nothing = False  # An answer may be empty.
    crop_margin: float | None = None  # As a part, it wants this, in a crop of its own shape.
    good_score, clear_gain = 100.0, 5.0  # In points of its metric, with labels.
    advice_on_scores = (
        "If they are logits, set softmax = true under [output]. If the graph scales them, such as "
        "to percentages, export it without that step."
    )
    labelled_metric = "top-1"
    example_of_evaluation = '"evaluation.csv"  # Rows of path,label. Or a folder for each class.'

    def can_read(self, source: "Source") -> bool:
        """False for a model that says it is of a kind whose outputs this task would misread."""
        is_own = source.ultralytics_task in self.ultralytics_tasks
        return self.is_raw or is_own or not source.undecodable_task

    def recognise(self, source: "Source", size: Size | None) -> Certainty:
        """How surely the model is of this task. `size` is that of its picture, if it takes one."""
        return Certainty.LAST_RESORT if self.is_raw else Certainty.NONE

    def stated_picture(self, source: "Source") -> dict[str, Any]:
        """The defaults for `[input]` that the model's metadata or configuration gives."""
        return ULTRALYTICS_PICTURES.get(source.ultralytics_task, {}) | source.config.input

    def draft(self, source: "Source", size: Size | None) -> Draft:
        config, picture = source.config, self.stated_picture(source)
        if config.has_scaling:
            # A checkpoint's build measures whether the nearest setting is near enough.
            doubted = {
                it: UNSET for it in config.unsupported.values() if it and not source.checkpoint
            }
            picture = {"color": "rgb"} | picture | config.scaling | doubted
            return Draft(picture, "From what the model's maker recorded.")
        if source.ultralytics_task:
            return Draft({"color": "rgb", "range": (0, 1)} | picture, "As Ultralytics has it.")
        return Draft(picture, "The model does not record how it was trained.")

    def output_spec(self, spec: Spec, path: Path, source: "Source") -> OutputSpec:
        """Reads `[output]` from the spec at `path`, and from what the model says of itself."""
        given = msgspec.structs.asdict(spec.output)
        del given["tensors"]  # That becomes the order of the pipeline's outputs.
        given["options"] = _options(spec, path)
        return OutputSpec(**{key: value for key, value in given.items() if value is not None})

    def outputs_to_read(
        self, source: "Source", pipeline: PipelineSpec, seen: Iterable[Tensors], labels: int
    ) -> Sequence[str]:
        """The names of the outputs that a device must find first, in the order that it reads them.

        `seen` runs the model on one more sample at each step, and `labels` is how many are known.
        Raises ModelError if it is not clear.
        """
        return ()

    def outputs_kept(self, output: OutputSpec, read: int) -> int | None:
        """How many outputs a release has, if devices cannot pass over those after the `read`."""
        return None

    def resolve_output(
        self, spec: Spec, source: "Source", trial: Pipeline, seen: Sequence[Tensors]
    ) -> tuple[OutputSpec, int | None]:
        """Works out how to read the outputs, and how many classes they have, from a few samples'.

        Raises ModelError if they do not suit the task.
        """
        return trial.spec.output, None

    def check_artifact(self, job: "Job", artifact: Pipeline) -> None:
        """Raises ModelError for a fault that its score cannot show. The search then goes on."""

    def usual_labels(self, output: OutputSpec, classes: int | None) -> list[str]:
        """The names of the classes, where neither the spec, the model nor the data gives any."""
        return []

    def scores(
        self, pipeline: Pipeline, outputs: Tensors, geometry: Geometry | None
    ) -> NDArray[Any]:
        """The scores in the outputs, which must lie between 0 and 1."""
        answer = pipeline.task.decode(outputs, geometry) if pipeline.task.has_classes else ()
        return np.array([prediction.score for prediction in answer])

    def highest_class(self, pipeline: Pipeline, outputs: Tensors, geometry: Geometry | None) -> int:
        """The highest class number in the outputs, where they do not show the count of classes."""
        return -1

    def family_picture(self, source: "Source", pipeline: Pipeline) -> ImageSpec | None:
        """The pipeline's picture as models of this family take it, where the family shows."""
        return None

    def requires(self, output: OutputSpec) -> tuple[str, ...]:
        """The features, beyond the task itself, that an agent needs to read the outputs so."""
        return ()

    def takes_mask_images(self, spec: Spec, source: "Source") -> bool:
        """Whether labelled data may be pictures in which each pixel's value is its class."""
        return False

    def fit_to_labels(
        self, output: OutputSpec, data: "Dataset", labels: Sequence[str]
    ) -> tuple[OutputSpec, "Dataset"]:
        """Settles what depends on the classes' names, in `[output]` and in the evaluation data."""
        return output, data

    def true_shape(self, output: OutputSpec) -> "ShapeKind | None":
        """What labelled data must hold for each box. The metric finds it in `Truths.shapes`."""
        return None

    def fitted(self, job: "Job") -> "Job":
        """The job with what the task learns from the source's answers to the data."""
        return job

    def metric(self, output: OutputSpec, budget: Budget, truths: "Truths") -> "Metric":
        raise NotImplementedError

    def true_answer(
        self, truths: "Truths", sample: int, labels: Sequence[str], size: tuple[int, int]
    ) -> list[Prediction] | None:
        """What a perfect model would answer, given the picture's height and width."""
        return None


def recognise_task(source: "Source", size: Size | None) -> str:
    names = [it for it in BUILD_TASKS.names() if build_task(it).can_read(source)]
    return max(names, key=lambda name: build_task(name).recognise(source, size))


def build_task(name: str) -> BuildTask:
    return BUILD_TASKS.find(name)()


def _options(spec: Spec, path: Path) -> dict[str, Any]:
    """The task's own settings. Its defaults are written out, so a later plugin cannot move them."""
    options = dict(TASKS.find(spec.task).default_options)
    for key, value in spec.output.options.items():
        if key not in options:
            advice = suggestion(key, options) if options else f"The task {spec.task} has none."
            raise InputError(f"{path} has the unknown key output.options.{key}. {advice}")
        try:
            options[key] = msgspec.convert(value, type(options[key]))
        except msgspec.ValidationError as error:
            raise InputError(f"{path}: output.options.{key}: {error}.") from error
    return options
