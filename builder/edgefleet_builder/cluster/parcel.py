"""A job as it travels to a node that shares no disk with this machine.

The data goes as the samples that were read from it, so a node never meets the user's paths.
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

Ticket = Any  # Stands for a piece in the cluster's store.
Store = Callable[[Any], Ticket]
Fetch = Callable[[Ticket], Any]


@dataclass(frozen=True)
class _Data:
    empty: Dataset  # Without its samples.
    pieces: list[Ticket]


@dataclass(frozen=True)
class Parcel:
    spec: Spec
    model: dict[str, list[Ticket]]  # Each file, by its path from the first one's folder.
    pipeline: PipelineSpec
    labels: list[str]
    calibration: _Data | None
    evaluation: _Data | None  # None where the calibration data serves for both.
    truths: Truths
    origin: Origin
    tokenizer: bytes


def pack(job: Job, store: Store) -> Parcel:
    def data(dataset: Dataset) -> _Data:
        pieces = [store(piece) for piece in _pieces(job, dataset)]
        return _Data(replace(dataset, samples=()), pieces)

    model = {}
    for path in (job.source.path, *job.source.contents.other_files):
        with path.open("rb") as file:
            blocks = iter(partial(file.read, PIECE_BYTES), b"")
            model[str(path.relative_to(job.source.path.parent))] = list(map(store, blocks))
    return Parcel(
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


def unpack(parcel: Parcel, fetch: Fetch, folder: Path) -> Job:
    for name, tickets in parcel.model.items():
        (path := folder / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(map(fetch, tickets))
    source = replace(open_source(folder / "model" / next(iter(parcel.model))), origin=parcel.origin)
    calibration = _dataset(parcel.calibration, fetch, folder / "calibration")
    evaluation = _dataset(parcel.evaluation, fetch, folder / "evaluation") or calibration
    assert evaluation is not None
    (scratch := folder / "scratch").mkdir()
    tokenizer = folder / "tokenizer.json" if parcel.tokenizer else None
    if tokenizer:
        tokenizer.write_bytes(parcel.tokenizer)
    reference = Pipeline(parcel.pipeline, parcel.labels, source.runtime, tokenizer)
    given = (parcel.labels, tokenizer, calibration, evaluation, parcel.truths)
    return Job(parcel.spec, source, reference, *given, scratch, Progress())


def _pieces(job: Job, dataset: Dataset) -> Iterator[list[tuple[Any, ...]]]:
    piece, size = [], 0
    for sample in job.progress.track(dataset.samples, "sending the data"):
        content = pickle.dumps(sample.read())  # As Ray itself does with all that it sends.
        piece.append((sample.name, content, sample.label, sample.boxes))
        if (size := size + len(content)) >= PIECE_BYTES:
            yield piece
            piece, size = [], 0
    yield piece


def _dataset(data: _Data | None, fetch: Fetch, path: Path) -> Dataset | None:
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
