"""Semantic and instance segmentation, in the builder."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from numpy.typing import NDArray

from edgefleet_builder.data.mask_files import masks_of
from edgefleet_builder.data.other_classes import without_other_classes
from edgefleet_builder.data.samples import Dataset
from edgefleet_builder.data.shapes import HOW_TO_GIVE, ShapeKind
from edgefleet_builder.data.true_masks import true_classes, true_mask
from edgefleet_builder.data.truths import Truths
from edgefleet_builder.metrics import Metric
from edgefleet_builder.metrics.masks import ObjectMasks
from edgefleet_builder.metrics.pixels import Pixels
from edgefleet_builder.source import Source
from edgefleet_builder.spec import Budget, Spec
from edgefleet_builder.spec.pictures import image_layout
from edgefleet_builder.tasks import BuildTask, Certainty, Draft, Size
from edgefleet_builder.tasks import segmentation_outputs as found
from edgefleet_builder.tasks.detection import DetectionTask
from edgefleet_builder.tasks.detector_families import ULTRALYTICS, outputs_for_noise
from edgefleet_common.errors import InputError, ModelError
from edgefleet_common.toml import suggestion
from edgefleet_targets.pipeline import Pipeline, PipelineSpec
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.preprocess.geometry import place
from edgefleet_targets.tasks import OutputSpec, Prediction
from edgefleet_targets.tasks.decoders import FINAL_COLUMNS, grid_cells
from edgefleet_targets.tasks.segmentation import BACKGROUND, INSTANCE, SEMANTIC
from edgefleet_targets.tasks.segmentation.instances import Instances
from edgefleet_targets.tasks.segmentation.semantic import Semantic
from edgefleet_targets.tensors import Tensors


class SegmentationTask(BuildTask):
    truth = "boxes"
    ultralytics_tasks = ("segment", "semantic")
    needs_pictures = may_find_nothing = True
    good_score, clear_gain = 30.0, 3.0
    advice_on_scores = "If they are logits, remove softmax from [output]."
    labelled_metric = "mIoU, or of mask mAP for objects,"
    example_of_evaluation = '"data/"  # With images/ and masks/. Or COCO JSON, or YOLO outlines.'

    def recognise(self, source: Source, size: Size | None) -> Certainty:
        is_named = source.config.architecture.endswith("ForSemanticSegmentation")
        if size and (is_named or source.ultralytics_task in self.ultralytics_tasks):
            return Certainty.STATED
        if size is None or not any(len(it.shape) in (3, 4) for it in source.outputs):
            return Certainty.NONE
        try:
            outputs = outputs_for_noise(source, size)
            if names := found.table_and_prototypes(outputs):
                shape = outputs[names[0]].shape
                is_final = shape[2] - FINAL_COLUMNS in outputs[names[1]].shape[1::2]
                if is_final or grid_cells(size, shape[2]) is not None:
                    return Certainty.STATED  # A detector would pass over the prototypes.
            first = outputs[found.map_to_read(source, outputs, size)]
        except ModelError:
            return Certainty.NONE
        values = found.channels(first, found.layouts_of(first.shape, size)[0])
        if values.shape[-1] == len(source.config.labels):
            return Certainty.FAMILY
        is_doubtful = found.seems_a_picture(values) or len(outputs) > 2
        return Certainty.NONE if is_doubtful else Certainty.SHAPE

    def stated_picture(self, source: Source) -> dict[str, Any]:
        own = {"resize": "letterbox", "filter": "linear"} if source.ultralytics_task else {}
        return own | source.config.input

    def draft(self, source: Source, size: Size | None) -> Draft:
        stated = super().draft(source, size)
        if not _has_instances(source):
            return stated
        output = (
            ("decoder", INSTANCE, "A mask for each object"),
            ("score_threshold", OutputSpec().score_threshold, ""),
            ("iou_threshold", OutputSpec().iou_threshold, ""),
        )
        return Draft(ULTRALYTICS.picture | stated.picture, "As Ultralytics has it.", output)

    def takes_mask_images(self, spec: Spec, source: Source) -> bool:
        return spec.output.decoder in SEMANTIC or not (
            spec.output.decoder or _has_instances(source)
        )

    def output_spec(self, spec: Spec, path: Path, source: Source) -> OutputSpec:
        decoder, known = spec.output.decoder, (*SEMANTIC, INSTANCE)
        if decoder not in (None, *known):
            advice = suggestion(decoder or "", known)
            raise InputError(f"{path}: segmentation has no decoder {decoder!r}. {advice}")
        if spec.output.multi_label:
            raise InputError(f"{path}: a pixel has one class. Remove multi_label from [output].")
        decoder = decoder or (INSTANCE if _has_instances(source) else None)
        return msgspec.structs.replace(super().output_spec(spec, path, source), decoder=decoder)

    def outputs_to_read(
        self, source: Source, pipeline: PipelineSpec, seen: Iterable[Tensors], labels: int
    ) -> Sequence[str]:
        assert pipeline.image is not None
        outputs = next(iter(seen))
        if pipeline.output.decoder == INSTANCE:
            return found.table_and_prototypes(outputs)
        return [found.map_to_read(source, outputs, pipeline.image.size)]

    def resolve_output(
        self, spec: Spec, source: Source, trial: Pipeline, seen: Sequence[Tensors]
    ) -> tuple[OutputSpec, int | None]:
        output, image = trial.spec.output, trial.spec.image
        assert image is not None
        if output.decoder == INSTANCE:
            is_cube = any(it.ndim == 4 and len({*it.shape[1:]}) == 1 for it in seen[0].values())
            if is_cube and image_layout(source.inputs[0]) == "nhwc":
                raise ModelError("Its prototypes' axes cannot be told apart. Export another size.")
            geometry = place(image, *image.size)
            return output, Instances(output, ()).candidates(seen[0], geometry, 1.0).class_count
        firsts = [next(iter(it.values())) for it in seen]
        layout = found.layout_of(source, firsts, image.size)
        if output.decoder not in (None, *found.layouts_of(firsts[0].shape, image.size), layout):
            raise ModelError(f'The decoder {output.decoder} would misread it. Use "{layout}".')
        output = msgspec.structs.replace(output, decoder=output.decoder or layout)
        if output.decoder != "classes":
            maps = [
                found.channels(it, "nhwc" if output.decoder == "nhwc" else "nchw") for it in firsts
            ]
            output = msgspec.structs.replace(output, softmax=_are_logits(spec, maps))
        return output, Semantic(output, ()).scores(seen[0]).count

    def fit_to_labels(
        self, output: OutputSpec, data: Dataset, labels: Sequence[str]
    ) -> tuple[OutputSpec, Dataset]:
        if output.decoder == INSTANCE:
            _refuse_mask_images(data)
            return output, data
        if (background := output.options["background"]) < 0:
            named = (n for n, it in enumerate(labels or ["0"]) if BACKGROUND.fullmatch(it))
            background = next(named, -1)
        elif labels and background >= len(labels):
            raise InputError(f"The model has no class {background}, to be the background.")
        output = msgspec.structs.replace(output, options={"background": background})
        return output, replace(without_other_classes(data, labels), background=background)

    def scores(
        self, pipeline: Pipeline, outputs: Tensors, geometry: Geometry | None
    ) -> NDArray[Any]:
        if not isinstance(task := pipeline.task, Instances):
            return super().scores(pipeline, outputs, geometry)
        return task.candidates(outputs, geometry, -math.inf).scores

    def highest_class(self, pipeline: Pipeline, outputs: Tensors, geometry: Geometry | None) -> int:
        return max((it.index for it in pipeline.task.decode(outputs, geometry)), default=-1)

    def true_shape(self, output: OutputSpec) -> ShapeKind:
        return "mask"

    def metric(self, output: OutputSpec, budget: Budget, truths: Truths) -> Metric:
        return (ObjectMasks if output.decoder == INSTANCE else Pixels)(output, budget, truths)

    def true_answer(
        self, truths: Truths, sample: int, labels: Sequence[str], size: tuple[int, int]
    ) -> list[Prediction] | None:
        if truths.boxes is None or truths.shapes is None:
            return None
        if truths.background is not None:
            runs = true_classes(truths, sample, size)
            output = OutputSpec(options={"background": truths.background})
            return Semantic(output, labels).listed(runs, lambda _: 1.0)
        boxes = DetectionTask().true_answer(Truths(boxes=truths.boxes), sample, labels, size) or []
        return [
            msgspec.structs.replace(it, mask=true_mask(shape, size))
            for it, shape in zip(boxes, truths.counted_shapes(sample), strict=True)
        ]


def _has_instances(source: Source) -> bool:
    if source.ultralytics_task:
        return source.ultralytics_task == "segment"
    tables = [it for it in source.outputs if len(it.shape) == 3]
    is_pair = sorted(len(it.shape) for it in source.outputs) == [3, 4]
    # A table of boxes has not the sides of the map beside it, as a map of its classes would.
    return is_pair and not any(
        tables[0].shape[1:] in (it.shape[2:], it.shape[1:3])
        for it in source.outputs
        if it != tables[0]
    )


def _refuse_mask_images(data: Dataset) -> None:
    if data.used_shape and data.holds_pictures and not data.labelled:
        for file in masks_of([Path(it.name) for it in data.samples]).values():
            raise InputError(
                f"Mask images, such as {file}, do not tell one object from another, as this model "
                f"does. {HOW_TO_GIVE['mask']}"
            )


def _are_logits(spec: Spec, maps: Sequence[NDArray[Any]]) -> bool:
    """Decides by the values, of which a few samples have many thousands."""
    given, are_shares = spec.output.softmax, found.are_shares(maps)
    if are_shares and maps[0].shape[-1] > 1 and not found.add_up_to_one(maps):
        if given is None and spec.output.multi_label is None:
            raise ModelError(
                "Each class has a score of its own from 0 to 1, so a pixel may have several "
                "classes or none. To give each pixel its best class, set multi_label = false "
                'under [output]. Or use task = "tensor".'
            )
    elif are_shares and given:
        raise ModelError("Its scores are already probabilities. Remove softmax from [output].")
    if given is False and not are_shares:
        raise ModelError("Its scores are not probabilities. Remove softmax from [output].")
    return not are_shares if given is None else given
