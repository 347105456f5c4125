"""Packs a job for a node that shares no disk with this machine, and unpacks it there.

The data is sent as the samples that were read from it, so a node never sees the user's paths.
"""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from edgefleet_builder.data.samples import Dataset, Sample
from edgefleet_builder.data.truths import Truths
from edgefleet_builder.job import Job
from edgefleet_builder.progress import Progress
from edgefleet_builder.source import open_source
from edgefleet_builder.spec import Spec
from edgefleet_ota.manifest import Origin
from edgefleet_targets.inputs.arrays import Arrays
from edgefleet_targets.pipeline import Pipeline, PipelineSpec

PIECE_BYTES = 16 * 2**20  # Neither end holds much more than this at once.

ObjectRef = Any  # Ray's reference to one piece in the cluster's object store.
Store = Callable[[Any], ObjectRef]
Fetch = Callable[[ObjectRef], Any]


@dataclass(frozen=True)
class _PackedDataset:
    empty: Dataset  # Without its samples.
    pieces: list[ObjectRef]


@dataclass(frozen=True)
class PackedJob:
    spec: Spec
    model: dict[str, list[ObjectRef]]  # Each file, by its path from the first one's folder.
    pipeline: PipelineSpec
    labels: list[str]
    calibration: _PackedDataset | None
    evaluation: _PackedDataset | None  # None where the calibration data serves for both.
    truths: Truths
    origin: Origin
    tokenizer: bytes


def pack(job: Job, store: Store) -> PackedJob:
    def data(dataset: Dataset) -> _PackedDataset:
        pieces = [store(piece) for piece in _pieces(job, dataset)]
        return _PackedDataset(replace(dataset, samples=()), pieces)

    model = {}
    for path in (job.source.path, *job.source.contents.other_files):
        with path.open("rb") as file:
            blocks = iter(partial(file.read, PIECE_BYTES), b"")
            model[str(path.relative_to(job.source.path.parent))] = list(map(store, blocks))
    return PackedJob(
        job.spec,
        model,
        job.reference.spec,
        job.labels,
        data(job.calibration) if job.calibration else None,
        None if job.evaluation is job.calibration else data(job.evaluation),
        job.truths,
        job.source.origin,
        job.tokenizer_file,
    )


def unpack(packed: PackedJob, fetch: Fetch, folder: Path) -> Job:
    for name, refs in packed.model.items():
        (path := folder / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(map(fetch, refs))
    source = replace(open_source(folder / "model" / next(iter(packed.model))), origin=packed.origin)
    calibration = _dataset(packed.calibration, fetch, folder / "calibration")
    evaluation = _dataset(packed.evaluation, fetch, folder / "evaluation") or calibration
    assert evaluation is not None
    (scratch := folder / "scratch").mkdir()
    tokenizer = folder / "tokenizer.json" if packed.tokenizer else None
    if tokenizer:
        tokenizer.write_bytes(packed.tokenizer)
    reference = Pipeline(packed.pipeline, packed.labels, source.runtime, tokenizer)
    given = (packed.labels, tokenizer, calibration, evaluation, packed.truths)
    return Job(packed.spec, source, reference, *given, scratch, Progress())


def _pieces(job: Job, dataset: Dataset) -> Iterator[list[tuple[Any, ...]]]:
    piece, size = [], 0
    for sample in job.progress.track(dataset.samples, "sending the data"):
        content = pickle.dumps(sample.read())  # As Ray itself does with all that it sends.
        piece.append((sample.name, content, sample.label, sample.boxes))
        if (size := size + len(content)) >= PIECE_BYTES:
            yield piece
            piece, size = [], 0
    yield piece


def _dataset(data: _PackedDataset | None, fetch: Fetch, path: Path) -> Dataset | None:
    if data is None:
        return None
    samples = []
    with path.open("wb") as file:
        for piece in map(fetch, data.pieces):
            for name, content, label, boxes in piece:
                samples.append(Sample(name, partial(_read, path, file.tell()), label, boxes))
                file.write(content)
    return replace(data.empty, samples=samples)


def _read(path: Path, offset: int) -> Arrays:
    with path.open("rb") as file:
        file.seek(offset)
        content: Arrays = pickle.load(file)
    return content
