"""Detectors of boxes, in the builder."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from builder.data.truths import Truths
from builder.metrics import Metric
from builder.metrics.boxes import SIDE, Boxes
from builder.source import Source
from builder.spec import Budget, Spec
from builder.tasks import BuildTask
from device_targets.errors import InputError
from device_targets.pipeline import Pipeline
from device_targets.settings import suggestion
from device_targets.tasks import OutputSpec, Prediction, label_of
from device_targets.tasks.decoders import BUILTIN, decoder_names, find_decoder
from device_targets.tensors import Tensors
from ota.formats import decoder_feature


class DetectionTask(BuildTask):
    truth = "boxes"
    needs_pictures = True

    def output_spec(self, spec: Spec, path: Path, source: Source) -> OutputSpec:
        given = spec.output.decoder or ("yolov8" if source.ultralytics_task == "detect" else "")
        decoder = given if given in decoder_names() else given.strip().lower()
        if decoder not in decoder_names():
            problem = f"there is no decoder {given!r}" if given else "[output] needs a decoder"
            raise InputError(f"{path}: {problem}. {suggestion(given, decoder_names())}")
        return msgspec.structs.replace(super().output_spec(spec, path, source), decoder=decoder)

    def settle(
        self, spec: Spec, source: Source, trial: Pipeline, seen: Sequence[Tensors]
    ) -> tuple[OutputSpec, int | None]:
        output, image = trial.spec.output, trial.spec.image
        assert image is not None
        return output, find_decoder(output.decoder)(seen[0], image.size, 1.0).class_count

    def requires(self, output: OutputSpec) -> tuple[str, ...]:
        return () if output.decoder in (None, *BUILTIN) else (decoder_feature(str(output.decoder)),)

    def metric(self, output: OutputSpec, budget: Budget, truths: Truths) -> Metric:
        return Boxes(output, budget, truths.boxes)

    def true_answer(
        self, truths: Truths, sample: int, labels: Sequence[str], size: tuple[int, int]
    ) -> list[Prediction] | None:
        if truths.boxes is None:
            return None
        y, x = size[0] / SIDE, size[1] / SIDE
        return [
            Prediction(int(n), label_of(int(n), labels), 1.0, (x1 * x, y1 * y, x2 * x, y2 * y))
            for x1, y1, x2, y2, is_crowd, n in truths.boxes[sample].tolist()
            if not is_crowd
        ]
