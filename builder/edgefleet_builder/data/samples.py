"""A data set, whatever form it came in. It holds where the samples are, never their contents."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

from edgefleet_builder.data.files import ARRAYS
from edgefleet_builder.data.shapes import NO_SHAPE, Shape, ShapeKind, as_shares
from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_ota.formats import digest_of
from edgefleet_targets.inputs.arrays import Arrays, encode_arrays
from edgefleet_targets.preprocess.files import MAX_FILE_BYTES, decode_picture

Label = str | tuple[str, ...]  # A class's name or number, as the data spells it; or any number.
Size = tuple[float, float]  # Width and height.


@dataclass(frozen=True, slots=True)
class Box:
    label: str
    corners: tuple[float, float, float, float]  # x1, y1, x2, y2, as shares of the picture.
    crowd: bool = False  # Finding it or missing it does not count.
    shape: Shape = field(default=NO_SHAPE, repr=False)  # A digest of boxes leaves it out.

    @classmethod
    def around(
        cls,
        label: str,
        points: Iterable[Sequence[float]],
        size: Size,
        *,
        crowd: bool = False,
        outlines: ShapeKind | None = None,
    ) -> "Box":
        """Makes the box around points in pixels. Raises ValueError if they are not finite.

        `outlines` says whether the points are the outline of a mask, or a box's corners.
        """
        xs, ys = zip(*(shares := as_shares(points, size)), strict=True)
        if not all(map(math.isfinite, xs + ys)):
            raise ValueError("a coordinate is not a number")
        shape = Shape(
            (shares,) if outlines == "mask" else (), corners=shares if outlines == "corners" else ()
        )
        return cls(label, (min(xs), min(ys), max(xs), max(ys)), crowd, shape)


@dataclass(frozen=True, slots=True)
class Sample:
    name: str  # For messages.
    read: Callable[[], Arrays]
    label: Label | None = None
    boxes: tuple[Box, ...] | None = None


@dataclass(frozen=True)
class Dataset:
    path: Path
    samples: Sequence[Sample]
    class_names: dict[str, str] = field(default_factory=dict)  # By label, in the data's order.
    other_orders: tuple[tuple[str, ...], ...] = ()  # In which a model may have learnt the names.
    annotation: Path | None = None  # The first, where each picture has a file of its own.
    folders: Literal["classes", "perhaps classes"] | None = None  # If labels are folders' names.
    digested_names: dict[str, str] | None = None  # For the digest, if not `class_names`.
    used_shape: ShapeKind | None = None  # If the model is scored on one. It is then digested too.
    keypoint_names: dict[str, tuple[str, ...]] = field(default_factory=dict)  # By label.
    background: int | None = None  # As in `Truths`.
    warnings: tuple[str, ...] = ()
    source: str | None = None  # This and the next two are for samples from the field.
    pinned: str = ""  # The start of the digest that it must have.
    hidden: int = 0

    @property
    def labelled(self) -> bool:
        return any(it.label is not None or it.boxes is not None for it in self.samples)

    @property
    def holds_pictures(self) -> bool:
        return not self.samples[0].name.lower().partition("#")[0].endswith(ARRAYS)

    @cached_property
    def digests(self) -> list[str]:
        return [digest_of(_as_bytes(sample.read())) for sample in self.samples]

    @property
    def digest(self) -> str:
        truths = [(sample.label, sample.boxes) for sample in self.samples]
        names = self.class_names if self.digested_names is None else self.digested_names
        parts: tuple[object, ...] = (self.digests, truths, names)
        if self.used_shape:
            parts += ([box.shape for it in self.samples for box in it.boxes or ()],)
        return digest_of(repr(parts).encode())

    def shuffled(self) -> list[Sample]:
        """Orders the samples by hash, so that the first few stay the same as a set grows."""
        by_digest = dict(zip(self.digests, self.samples, strict=True))
        return [by_digest[digest] for digest in sorted(by_digest)]


def file_sample(
    path: Path, label: Label | None = None, boxes: tuple[Box, ...] | None = None
) -> Sample:
    return Sample(str(path), partial(read_sample_file, path), label, boxes)


def as_label(names: Iterable[object]) -> Label:
    found = tuple(str(int(it) if isinstance(it, bool) else it).strip() for it in names)
    return found[0] if len(found) == 1 else found


def names_of(label: Label | None) -> tuple[str, ...]:
    return (label,) if isinstance(label, str) else label or ()


def picture_size(path: Path, width: float | None, height: float | None) -> Size:
    """Returns a picture's size as an annotation gives it, or else from the picture."""
    if width and height:
        return width, height
    try:
        rows, columns = decode_picture(read_sample_file(path)).shape[:2]
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return columns, rows


def rotated(
    points: Iterable[Sequence[float]], centre: Sequence[float], degrees: float
) -> list[tuple[float, float]]:
    """Rotates points clockwise, as a picture is seen."""
    pivot, angle = complex(*centre), math.radians(degrees)
    turned = ((complex(*it) - pivot) * complex(math.cos(angle), math.sin(angle)) for it in points)
    return [((it + pivot).real, (it + pivot).imag) for it in turned]


def read_sample_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise TooLargeError(f"{path} is past the limit of {MAX_FILE_BYTES >> 20} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _as_bytes(content: Arrays) -> bytes:
    if isinstance(content, bytes):
        return content
    return encode_arrays(content if isinstance(content, dict) else {"": content})  # type: ignore[dict-item]
