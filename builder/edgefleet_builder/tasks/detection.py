"""Detectors of boxes, in the builder."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.data.shapes import ShapeKind
from edgefleet_builder.data.truths import Truths
from edgefleet_builder.metrics import Metric
from edgefleet_builder.metrics.boxes import SIDE, Boxes
from edgefleet_builder.metrics.points import OrientedBoxes, true_corners
from edgefleet_builder.source import Source
from edgefleet_builder.spec import Budget, Spec, how_to_accept
from edgefleet_builder.tasks import BuildTask, Certainty, Draft, Size
from edgefleet_builder.tasks.detector_families import LETTERBOXED, declared_family, family_of
from edgefleet_builder.tasks.detector_outputs import SSD_OUTPUTS, contradiction, outputs_for
from edgefleet_builder.tasks.detr_outputs import settle_softmax
from edgefleet_common.errors import InputError, ModelError
from edgefleet_common.toml import suggestion
from edgefleet_ota.formats import plugin_feature
from edgefleet_targets.pipeline import Pipeline, PipelineSpec
from edgefleet_targets.preprocess import Geometry, ImageSpec
from edgefleet_targets.tasks import (
    DECODER_PLUGINS,
    LATER_DECODERS,
    ORIENTED,
    OutputSpec,
    Prediction,
    label_of,
)
from edgefleet_targets.tasks.decoders import decoder_names, find_decoder, is_builtin
from edgefleet_targets.tasks.detection import Detection
from edgefleet_targets.tensors import Tensors


class DetectionTask(BuildTask):
    truth = "boxes"
    ultralytics_tasks = ("obb",)
    needs_pictures = may_find_nothing = True
    good_score, clear_gain = 30.0, 3.0  # A good mAP is far below 100.
    advice_on_scores = "Check the decoder, and that the export ends with the model's sigmoid."
    labelled_metric = "COCO mAP"
    example_of_evaluation = '"data.yaml"  # Or YOLO folders, or COCO JSON.'

    def recognise(self, source: Source, size: Size | None) -> Certainty:
        return Certainty.FAMILY if size and family_of(source, size) else Certainty.NONE

    def stated_picture(self, source: Source) -> dict[str, Any]:
        family = declared_family(source)
        keys = {key: family.picture[key] for key in LETTERBOXED if family and key in family.picture}
        return keys | source.config.input

    def draft(self, source: Source, size: Size | None) -> Draft:
        family, stated = size and family_of(source, size), super().draft(source, size)
        assert family
        output = (
            ("decoder", family.decoder, f"For {family.name}"),
            ("score_threshold", OutputSpec().score_threshold, ""),
            ("iou_threshold", OutputSpec().iou_threshold, ""),
        )[: 2 if family.decoder == "detr" else 3]  # A DETR suppresses nothing.
        if source.config.has_scaling or not family.picture:
            return Draft(stated.picture, stated.origin, output)
        return Draft(family.picture | stated.picture, f"As {family.name} has it.", output)

    def output_spec(self, spec: Spec, path: Path, source: Source) -> OutputSpec:
        family = declared_family(source)
        given = spec.output.decoder or (family.decoder if family else "")
        decoder = given if given in decoder_names() else given.strip().lower()
        if decoder not in decoder_names():
            problem = f"there is no decoder {given!r}" if given else "[output] needs a decoder"
            raise InputError(f"{path}: {problem}. {suggestion(given, decoder_names())}")
        is_unlike = (
            family and (decoder == it) != (family.decoder == it) for it in (ORIENTED, "detr")
        )
        if family and is_builtin(decoder) and any(is_unlike):
            raise InputError(
                f'{path}: {decoder} would misread this model. Set decoder = "{family.decoder}".'
            )
        return msgspec.structs.replace(super().output_spec(spec, path, source), decoder=decoder)

    def outputs_to_read(
        self, source: Source, pipeline: PipelineSpec, seen: Iterable[Tensors], labels: int
    ) -> Sequence[str]:
        assert pipeline.image is not None
        return outputs_for(pipeline.output.decoder, source, pipeline.image.size, seen)

    def outputs_kept(self, output: OutputSpec, read: int) -> int | None:
        if output.decoder == "detr" and is_builtin("detr"):
            return read
        return SSD_OUTPUTS if output.decoder == "ssd" else None

    def resolve_output(
        self, spec: Spec, source: Source, trial: Pipeline, seen: Sequence[Tensors]
    ) -> tuple[OutputSpec, int | None]:
        output, image = trial.spec.output, trial.spec.image
        assert image is not None
        problem = contradiction(output.decoder, image.size, seen)
        if problem and "decoder" not in spec.checks.accept:
            raise ModelError(
                f"The decoder {output.decoder} would misread it: {problem} "
                f"{how_to_accept('decoder')}"
            )
        if output.decoder == "detr" and is_builtin("detr"):
            trusted = "decoder" in spec.checks.accept
            softmax = settle_softmax(spec.output.softmax, source, seen, trusted=trusted)
            output = msgspec.structs.replace(output, softmax=softmax)
        return output, find_decoder(output)(seen[0], image.size, 1.0).class_count

    def scores(
        self, pipeline: Pipeline, outputs: Tensors, geometry: Geometry | None
    ) -> NDArray[Any]:
        found = Detection(pipeline.spec.output, ()).candidates(outputs, geometry, -math.inf)
        return found.scores[found.scores != -1] if found.final else found.scores  # -1 is padding.

    def highest_class(self, pipeline: Pipeline, outputs: Tensors, geometry: Geometry | None) -> int:
        found = Detection(pipeline.spec.output, ()).candidates(outputs, geometry, 0.0)
        return round(float(found.classes[found.scores > 0].max(initial=0)))

    def family_picture(self, source: Source, pipeline: Pipeline) -> ImageSpec | None:
        image = pipeline.spec.image
        if image is None or image.color == "gray" or not source.inputs[0].dtype.startswith("float"):
            return None
        family = family_of(source, image.size)
        if family is None or "range" not in family.picture:
            return None
        return msgspec.structs.replace(image, **{"mean": (0.0,), "std": (1.0,)} | family.picture)

    def requires(self, output: OutputSpec) -> tuple[str, ...]:
        if output.decoder and not is_builtin(output.decoder):
            return (plugin_feature(DECODER_PLUGINS, output.decoder),)
        return (LATER_DECODERS[output.decoder],) if output.decoder in LATER_DECODERS else ()

    def true_shape(self, output: OutputSpec) -> ShapeKind | None:
        return "corners" if output.decoder == ORIENTED else None

    def metric(self, output: OutputSpec, budget: Budget, truths: Truths) -> Metric:
        if output.decoder == ORIENTED:
            return OrientedBoxes(output, budget, truths)
        return Boxes(output, budget, truths.boxes)

    def true_answer(
        self, truths: Truths, sample: int, labels: Sequence[str], size: tuple[int, int]
    ) -> list[Prediction] | None:
        if truths.boxes is None:
            return None
        y, x = size[0] / SIDE, size[1] / SIDE
        boxes = [
            Prediction(int(n), label_of(int(n), labels), 1.0, (x1 * x, y1 * y, x2 * x, y2 * y))
            for x1, y1, x2, y2, is_crowd, n in truths.boxes[sample].tolist()
            if not is_crowd
        ]
        if truths.shapes is None:
            return boxes
        corners = (true_corners(it, np.array(size[::-1])) for it in truths.counted_shapes(sample))
        return [
            msgspec.structs.replace(box, corners=tuple(map(tuple, it.tolist())))
            for box, it in zip(boxes, corners, strict=True)
        ]
