"""A data set, whatever form it came in. It holds where the samples are, never their contents."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from builder.data.files import ARRAYS
from device_targets.arrays import Arrays, encode_arrays
from device_targets.errors import InputError, TooLargeError
from device_targets.preprocess.files import MAX_FILE_BYTES
from ota.formats import digest_of


@dataclass(frozen=True, slots=True)
class Box:
    label: str
    corners: tuple[float, float, float, float]  # x1, y1, x2, y2, as shares of the picture.
    crowd: bool = False


@dataclass(frozen=True, slots=True)
class Sample:
    name: str  # For messages.
    read: Callable[[], Arrays]
    label: str | None = None  # A class's name or number, as the data spells it.
    boxes: tuple[Box, ...] | None = None


@dataclass(frozen=True)
class Dataset:
    path: Path
    samples: Sequence[Sample]
    class_names: dict[str, str] = field(default_factory=dict)  # By label, in the data's order.

    @property
    def holds_pictures(self) -> bool:
        return not self.samples[0].name.lower().partition("#")[0].endswith(ARRAYS)

    @cached_property
    def digests(self) -> list[str]:
        return [digest_of(_as_bytes(sample.read())) for sample in self.samples]

    @property
    def digest(self) -> str:
        truths = [(sample.label, sample.boxes) for sample in self.samples]
        return digest_of(repr((self.digests, truths, self.class_names)).encode())

    def shuffled(self) -> list[Sample]:
        """In the order of their hashes, so that the first few stay the same as a set grows."""
        by_digest = dict(zip(self.digests, self.samples, strict=True))
        return [by_digest[digest] for digest in sorted(by_digest)]


def file_sample(
    path: Path, label: str | None = None, boxes: tuple[Box, ...] | None = None
) -> Sample:
    return Sample(str(path), partial(read_sample_file, path), label, boxes)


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
