"""Models of poses, in the builder."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.data.keypoint_names import are_names, common_names, in_order_of
from edgefleet_builder.data.samples import Dataset
from edgefleet_builder.data.shapes import ShapeKind
from edgefleet_builder.data.truths import Truths
from edgefleet_builder.metrics import Metric
from edgefleet_builder.metrics.points import Poses, true_keypoints
from edgefleet_builder.source import Source
from edgefleet_builder.spec import Budget, Spec, how_to_accept
from edgefleet_builder.tasks import BuildTask, Certainty, Draft, Size
from edgefleet_builder.tasks.detection import DetectionTask
from edgefleet_builder.tasks.detector_families import Family
from edgefleet_builder.tasks.pose_families import (
    contradiction,
    declared_family,
    family_of,
    fitting_outputs,
    keypoint_names,
    keypoint_shape,
)
from edgefleet_common.errors import InputError, ModelError
from edgefleet_common.toml import suggestion
from edgefleet_targets.pipeline import Pipeline, PipelineSpec
from edgefleet_targets.preprocess import Geometry, ImageSpec
from edgefleet_targets.tasks import OutputSpec, Prediction
from edgefleet_targets.tasks.pose import COCO_SIGMAS, Pose
from edgefleet_targets.tasks.pose_decoders import POSE_DECODERS, SURE_POINT
from edgefleet_targets.tensors import Tensors


class PoseTask(BuildTask):
    truth = "boxes"
    coco_files, ultralytics_tasks = ("person_keypoints", "keypoints"), ("pose",)
    needs_pictures = may_find_nothing = True
    good_score, clear_gain = DetectionTask.good_score, DetectionTask.clear_gain
    crop_margin = 0.125  # SimpleBaseline and its heirs are trained on 1.25 times a person's box.
    advice_on_scores = "Check the decoder, and `keypoints` and `values` under [output.options]."
    labelled_metric = "OKS mAP"
    example_of_evaluation = '"data.yaml"  # Or COCO keypoints as JSON.'

    def recognise(self, source: Source, size: Size | None) -> Certainty:
        return Certainty.STATED if size and family_of(source, size) else Certainty.NONE

    def stated_picture(self, source: Source) -> dict[str, Any]:
        family = declared_family(source)
        return source.config.input | (family.picture if family else {})

    def draft(self, source: Source, size: Size | None) -> Draft:
        family = size and family_of(source, size)
        assert family
        output = (
            ("decoder", family.decoder, f"For {family.name}"),
            ("score_threshold", _usual_threshold(family.decoder), ""),
        )
        stated = super().draft(source, size)
        origin = stated.origin if source.config.has_scaling else f"As {family.name} has it."
        return Draft(_picture(family, source) | stated.picture, origin, output)

    def output_spec(self, spec: Spec, path: Path, source: Source) -> OutputSpec:
        family = declared_family(source)
        given = (spec.output.decoder or (family.decoder if family else "")).strip().lower()
        if given not in POSE_DECODERS:
            problem = (
                f"there is no decoder {given!r} of poses" if given else "[output] needs a decoder"
            )
            raise InputError(f"{path}: {problem}. {suggestion(given, POSE_DECODERS)}")
        output = super().output_spec(spec, path, source)
        count, values, sigmas = (output.options[it] for it in ("keypoints", "values", "sigmas"))
        are_numbers = all(isinstance(it, int | float) and 0 < it < math.inf for it in sigmas)
        if count < 0 or values not in (0, 2, 3) or not are_numbers:
            raise InputError(
                f"{path}: under [output.options], keypoints is their number, values is 2 or 3, and "
                "sigmas has a number above 0 for each keypoint."
            )
        if spec.output.score_threshold is None:
            output = msgspec.structs.replace(output, score_threshold=_usual_threshold(given))
        return msgspec.structs.replace(output, decoder=given)

    def outputs_to_read(
        self, source: Source, pipeline: PipelineSpec, seen: Iterable[Tensors], labels: int
    ) -> Sequence[str]:
        assert pipeline.image is not None
        shapes = {name: it.shape for name, it in next(iter(seen)).items()}
        names = fitting_outputs(pipeline.output.decoder, shapes, pipeline.image.size)
        if len(names) > 1:
            raise ModelError(
                f"Each of the outputs {', '.join(map(repr, names))} could hold its keypoints. Name "
                'the right one under [output], as tensors = ["NAME"].'
            )
        return names

    def resolve_output(
        self, spec: Spec, source: Source, trial: Pipeline, seen: Sequence[Tensors]
    ) -> tuple[OutputSpec, int | None]:
        output, image = trial.spec.output, trial.spec.image
        assert image is not None
        tables = [next(iter(outputs.values())) for outputs in seen]
        count, values = shape = keypoint_shape(output, source, tables[0].shape, image.size)
        if len(output.options["sigmas"]) not in (0, count):
            raise ModelError(f"It has {count} keypoints, so give as many sigmas.")
        names = output.options["keypoint_names"]
        if names and not (are_names(names) and len(names) == count):
            raise ModelError(f"It has {count} keypoints, so give as many different keypoint_names.")
        try:
            found = POSE_DECODERS[output.decoder or ""](seen[0], image.size, 1.0, shape)
        except ModelError as error:
            advice = f"It was read as {count} keypoints of {values} values. {self.advice_on_scores}"
            raise ModelError(f"{error} {advice}") from error
        if (
            problem := contradiction(output.decoder, tables)
        ) and "decoder" not in spec.checks.accept:
            raise ModelError(
                f"The decoder {output.decoder} would misread it: {problem} "
                f"{how_to_accept('decoder')}"
            )
        names = names or list(keypoint_names(output, source, count))
        options = output.options | {"keypoints": count, "values": values, "keypoint_names": names}
        return msgspec.structs.replace(output, options=options), found.class_count

    def usual_labels(self, output: OutputSpec, classes: int | None) -> list[str]:
        return ["person"] if (classes, output.options["keypoints"]) == (1, len(COCO_SIGMAS)) else []

    def fit_to_labels(
        self, output: OutputSpec, data: Dataset, labels: Sequence[str]
    ) -> tuple[OutputSpec, Dataset]:
        """A model that names no keypoints gets the data's names, for the next release to keep."""
        options = output.options
        names = options["keypoint_names"] or common_names(data.keypoint_names, options["keypoints"])
        output = msgspec.structs.replace(output, options=options | {"keypoint_names": list(names)})
        return output, in_order_of(names, data) if data.used_shape else data

    def scores(
        self, pipeline: Pipeline, outputs: Tensors, geometry: Geometry | None
    ) -> NDArray[Any]:
        found = Pose(pipeline.spec.output, ()).candidates(outputs, geometry, -math.inf)
        assert found.points is not None
        return np.append(found.scores, found.points[..., 2])

    def highest_class(self, pipeline: Pipeline, outputs: Tensors, geometry: Geometry | None) -> int:
        found = Pose(pipeline.spec.output, ()).candidates(outputs, geometry, 0.0)
        return round(float(found.classes.max(initial=0)))

    def family_picture(self, source: Source, pipeline: Pipeline) -> ImageSpec | None:
        image, family = pipeline.spec.image, declared_family(source)
        keys = _picture(family, source) if family else {}
        if image is None or image.color == "gray" or "range" not in keys:
            return None
        return msgspec.structs.replace(image, mean=(0.0,), std=(1.0,), **keys)

    def true_shape(self, output: OutputSpec) -> ShapeKind:
        return "keypoints"

    def metric(self, output: OutputSpec, budget: Budget, truths: Truths) -> Metric:
        return Poses(output, budget, truths)

    def true_answer(
        self, truths: Truths, sample: int, labels: Sequence[str], size: tuple[int, int]
    ) -> list[Prediction] | None:
        """It leaves out those with no labelled keypoint."""
        boxes = DetectionTask().true_answer(Truths(boxes=truths.boxes), sample, labels, size)
        if boxes is None or truths.shapes is None:
            return None
        answer = []
        for box, shape in zip(boxes, truths.counted_shapes(sample), strict=True):
            (points,) = true_keypoints([shape], len(shape.keypoints), np.array(size[::-1]))
            if points[:, 2].any():
                answer.append(
                    msgspec.structs.replace(box, keypoints=tuple(map(tuple, points.tolist())))
                )
        return answer


def _usual_threshold(decoder: str) -> float:
    """A model of one person gives a pose for any picture, and only its score tells."""
    return OutputSpec().score_threshold if decoder == "yolov8" else SURE_POINT


def _picture(family: Family, source: Source) -> dict[str, Any]:
    """An input of bytes takes the pixels as they are."""
    is_raw = source.inputs[0].dtype in ("uint8", "int8")
    return {key: it for key, it in family.picture.items() if not (is_raw and key == "range")}
