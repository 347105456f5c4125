"""The smaller models that may be tried, each as a job that the usual search can quantise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import msgspec
import onnx

from edgefleet_builder.backends import Built
from edgefleet_builder.backends.onnx_runtime.graph import float_graph
from edgefleet_builder.data.samples import Sample
from edgefleet_builder.errors import RefusedError, one_line
from edgefleet_builder.formats.onnx_file import real_inputs, shape_of
from edgefleet_builder.job import Job, is_prepared, prepare
from edgefleet_builder.search.evaluator import Evaluator
from edgefleet_builder.shrinking.resizing import largest_stride, resized
from edgefleet_builder.shrinking.structure import find_blocks, without_blocks
from edgefleet_builder.source import open_source, reference_target
from edgefleet_common.errors import InputError, ModelError
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.pipeline_spec import ImageSpec
from edgefleet_targets.preprocess.geometry import place
from edgefleet_targets.tensors import TensorInfo

Size = tuple[int, int]

SCALES = [0.88**step for step in range(12)]  # Of each side. A step saves about a quarter.
RANKING_SAMPLES = 16


@dataclass(frozen=True, eq=False)
class Candidate:
    job: Job
    changes: tuple[str, ...] = ()
    trained_on: int = 0  # Samples.
    training: str | None = None  # How much it got, in words.

    @property
    def name(self) -> str:
        return ", ".join(self.changes) or "the source"

    @property
    def size(self) -> Size:
        return image_of(self.job).size

    @property
    def as_built(self) -> Built:
        return Built(reference_target(self.job.source.format), (self.job.source.path,))

    @property
    def model(self) -> onnx.ModelProto:
        if self.job.original:
            return onnx.load(self.job.source.path)
        model = float_graph(self.job).load(one_sample=True)
        del model.graph.value_info[:]
        return model

    def at(self, size: Size) -> "Candidate":
        if size == self.size:
            return self
        shape = list(shape_of(real_inputs(model := self.model)[0]))
        shape[slice(2, 4) if self.job.reference.spec.layout == "nchw" else slice(1, 3)] = size
        return self.changed(resized(model, tuple(shape)), "input {}x{}".format(*size), size)

    def changed(self, model: onnx.ModelProto, change: str, size: Size | None = None) -> "Candidate":
        """Makes a candidate of another graph. Raises RefusedError if that cannot answer."""
        job, spec = self.job, self.job.reference.spec
        original = job.original or job
        onnx.save(model, path := (folder := job.new_folder()) / "model.onnx")
        try:
            source = replace(open_source(path), origin=job.source.origin, config=job.source.config)
            spec = msgspec.structs.replace(
                spec,
                image=msgspec.structs.replace(image_of(job), size=size or self.size),
                inputs=_with_shapes(spec.inputs, source.inputs),
                outputs=_with_shapes(spec.outputs, source.outputs),
            )
            reference = Pipeline(spec, job.labels, source.runtime)
            reference.answer(prepare(reference, job.search_samples[0]))
        except (InputError, ModelError) as error:
            raise RefusedError(
                one_line(str(error)).removesuffix(" Export the model again.")
            ) from error
        given = (job.labels, None, job.calibration, job.evaluation, job.truths)
        smaller = Job(job.spec, source, reference, *given, folder, job.progress, original)
        return Candidate(smaller, (*self.changes, change))

    def with_fewer_blocks(self, samples: Sequence[Sample]) -> Iterator["Candidate"]:
        """Yields it without one residual block, then two, and so on. The least missed go first."""
        assert self.job.calibration is not None
        unseen = replace(self.job.calibration, samples=tuple(samples))
        blocks = find_blocks(model := self.model)
        evaluator = Evaluator(replace(self.job, calibration=unseen))
        errors = {}
        for block in self.job.progress.track(blocks, "ranking blocks"):
            trial = self.changed(without_blocks(model, [block]), "")
            pairs = evaluator.compare(trial.as_built, RANKING_SAMPLES)
            errors[block] = evaluator.metric.error(pairs)
            trial.job.source.path.unlink()
        blocks.sort(key=errors.__getitem__)
        for count in range(1, len(blocks) + 1):
            change = f"{count} of {len(blocks)} blocks removed"
            yield self.changed(without_blocks(model, blocks[:count]), change)


def why_not_smaller(job: Job) -> str | None:
    spec = job.reference.spec
    if job.source.format != "onnx":
        return "A TFLite source cannot be made smaller. Give the model as ONNX."
    if not job.source.is_float:
        return "A source that is quantised already cannot be made smaller. Give the float model."
    if not spec.image or is_prepared(job.search_samples[0].read()):
        return "Only a model of pictures can be made smaller, with picture files or video as data."
    if spec.batch != 1:
        return "Only a model with a batch of 1, or an open one, can be made smaller."
    return None


def smaller_sizes(source: Candidate) -> list[Size]:
    """The sizes to try, largest first. Letterboxing loses the padding that no sample needs."""
    job, image = source.job, image_of(source.job)
    if job.task.is_raw or job.reference.task.reads_input:  # Callers read their tensors.
        return []
    stride, used = largest_stride(source.model, image.size), image.size
    if image.resize == "letterbox":
        samples = (*islice(job.evaluation.shuffled(), 256), *job.search_samples)
        frames = (job.reference.input.decode(it.read()) for it in samples)
        placed = [place(image, it.height, it.width) for it in frames]
        used = max(it.y.resized for it in placed), max(it.x.resized for it in placed)
    sizes = []
    for scale in SCALES:
        longest = stride * round(scale * max(used) / stride)
        height, width = (stride * math.ceil(longest * it / max(used) / stride) for it in used)
        if min(height, width) >= 2 * stride and height * width < math.prod(image.size):
            sizes.append((height, width))
    return list(dict.fromkeys(sizes))


def image_of(job: Job) -> ImageSpec:
    assert job.reference.spec.image is not None
    return job.reference.spec.image


def _with_shapes(
    infos: tuple[TensorInfo, ...], actual: tuple[TensorInfo, ...]
) -> tuple[TensorInfo, ...]:
    """The source's tensors with the new sizes. A size that was open stays so."""
    shapes = {it.name: it.shape for it in actual}
    return tuple(
        msgspec.structs.replace(
            it,
            shape=tuple(
                -1 if old < 0 else new for old, new in zip(it.shape, shapes[it.name], strict=False)
            ),
        )
        for it in infos
    )
