"""Makes a delta: tensors against those of the same name in the old file, and the rest by zstd."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from edgefleet_ota.delta.codecs import CODECS, RESIDUAL_BITS
from edgefleet_ota.delta.layout import (
    LENGTH_BYTES,
    MAGIC,
    MAX_PART_BYTES,
    MAX_SPANS,
    Part,
    Span,
    gather,
    total,
)
from edgefleet_ota.manifest import TensorSpan

SMALLEST_TENSOR_BYTES = 1024  # Below this, a part's header costs more than its codec saves.
THOROUGH_BELOW_BYTES = 4 * 2**20  # zstd's best level does only a few megabytes a second.
WIDTHS = {"float16": 2, "int16": 2, "uint16": 2, "float32": 4, "int32": 4, "float64": 8, "int64": 8}


@dataclass(frozen=True)
class ModelFile:
    path: Path
    tensors: Sequence[TensorSpan] = ()
    opener: Callable[[], AbstractContextManager[BinaryIO]] | None = None  # If it is encrypted.

    def open(self) -> AbstractContextManager[BinaryIO]:
        return self.opener() if self.opener else self.path.open("rb")

    def size(self) -> int:
        with self.open() as file:
            return file.seek(0, os.SEEK_END)


@dataclass(frozen=True)
class _Piece:
    new: tuple[Span, ...]
    old: tuple[Span, ...]
    codecs: tuple[tuple[str, int], ...]  # The codecs to try, each with its unit.


def make_delta(new: ModelFile, old: ModelFile | None, out: BinaryIO) -> None:
    """Write a delta from `old` to `new`. Without an old file, it is the new one compressed.

    Each part is also tried without the old bytes, so a delta is never larger than that.
    """
    with ExitStack() as stack:
        new_file = stack.enter_context(new.open())
        old_file = stack.enter_context(old.open()) if old else None
        out.write(MAGIC)
        for piece in _plan(new, old):
            part, payload = _shortest(
                piece, gather(new_file, piece.new), gather(old_file, piece.old)
            )
            header = msgspec.json.encode(part)
            out.write(len(header).to_bytes(LENGTH_BYTES, "big") + header + payload)


def _shortest(piece: _Piece, new: bytes, old: bytes) -> tuple[Part, bytes]:
    if new == old:
        return Part("copy", 1, 0, piece.new, piece.old), b""
    tries = [(codec, old) for codec in piece.codecs if old]
    tries += [(codec, b"") for codec in piece.codecs if codec[0] != "residuals"]
    payload, (codec, unit), base = min(
        ((CODECS[codec[0]].encode(new, base, codec[1]), codec, base) for codec, base in tries),
        key=lambda result: len(result[0]),
    )
    return Part(codec, unit, len(payload), piece.new, piece.old if base else ()), payload


def _plan(new: ModelFile, old: ModelFile | None) -> Iterator[_Piece]:
    tensors, rest = _divide(new)
    old_tensors, old_rest = _divide(old) if old else ([], [])
    by_name = {(t.name, t.dtype, t.length): t for t in old_tensors}
    for tensor in tensors:
        yield from _tensor_pieces(tensor, by_name.get((tensor.name, tensor.dtype, tensor.length)))
    level = 19 if sum(map(total, rest)) < THOROUGH_BELOW_BYTES else 3
    for i, spans in enumerate(rest):
        # The neighbouring blocks too, because bytes shift between versions.
        nearby = [span for block in old_rest[max(0, i - 1) : i + 2] for span in block]
        yield _Piece(spans, tuple(nearby[:MAX_SPANS]), (("zstd", level),))


def _tensor_pieces(tensor: TensorSpan, old: TensorSpan | None) -> Iterator[_Piece]:
    width = WIDTHS.get(tensor.dtype, 1)
    codecs = [("zstd", 3), ("planes", width)]
    step = MAX_PART_BYTES
    if width == 1:
        codecs += [("residuals", bits) for bits in RESIDUAL_BITS]
    elif tensor.dtype == "float32" and tensor.shape and tensor.shape[0] > 0:
        row, left_over = divmod(tensor.length, tensor.shape[0])
        if not left_over and row % width == 0 and row <= MAX_PART_BYTES:
            codecs.append(("grid", row // width))
            step -= step % row
    for at in range(0, tensor.length, step):
        length = min(step, tensor.length - at)
        before = ((old.offset + at, length),) if old else ()
        yield _Piece(((tensor.offset + at, length),), before, tuple(codecs))


def _divide(file: ModelFile) -> tuple[list[TensorSpan], list[tuple[Span, ...]]]:
    """The tensors worth coding alone, and the other bytes in blocks. A wrong map costs size."""
    size, at = file.size(), 0
    tensors, gaps = [], []
    for tensor in sorted(file.tensors, key=lambda tensor: tensor.offset):
        whole = tensor.length % WIDTHS.get(tensor.dtype, 1) == 0
        if (
            whole
            and at <= tensor.offset
            and SMALLEST_TENSOR_BYTES <= tensor.length <= size - tensor.offset
        ):
            tensors.append(tensor)
            gaps.append((at, tensor.offset - at))
            at = tensor.offset + tensor.length
    return tensors, list(_blocks([*gaps, (at, size - at)]))


def _blocks(gaps: list[Span]) -> Iterator[tuple[Span, ...]]:
    block: list[Span] = []
    room = MAX_PART_BYTES
    for offset, length in gaps:
        while length:
            taken = min(length, room)
            block.append((offset, taken))
            offset, length, room = offset + taken, length - taken, room - taken
            if not room or len(block) == MAX_SPANS:
                yield tuple(block)
                block, room = [], MAX_PART_BYTES
    if block:
        yield tuple(block)
