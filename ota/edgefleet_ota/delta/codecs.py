"""Ways to code new bytes given old ones. Each is lossless on any input; some are just shorter.

`encode(new, old, unit)` gives a payload, and `decode(payload, old, unit, size)` undoes it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

# Residuals are noise: matches only get in the way of zstd's entropy coder, so look for few.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17, write_checksum=0
)
_AS_GAPS = 1
RESIDUAL_BITS = (_AS_GAPS, 2, 4, 8)
_GRID_STEPS = np.float32(127)


class Codec(NamedTuple):
    encode: Callable[[bytes, bytes, int], bytes]
    decode: Callable[[bytes, bytes, int, int], bytes]


def _join(*sections: bytes) -> bytes:
    return b"".join(len(section).to_bytes(4, "big") + section for section in sections)


def _split(payload: bytes, count: int) -> list[bytes]:
    sections, at = [], 0
    for _ in range(count):
        end = at + 4 + int.from_bytes(payload[at : at + 4], "big")
        sections.append(payload[at + 4 : end])
        at = end
    return sections


def _dictionary(old: bytes) -> zstandard.ZstdCompressionDict | None:
    return zstandard.ZstdCompressionDict(old, zstandard.DICT_TYPE_RAWCONTENT) if old else None


def _compress(values: NDArray[Any]) -> bytes:
    return zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY).compress(values.tobytes())


def _decompress(frame: bytes, limit: int, old: bytes = b"") -> bytes:
    if not 0 <= zstandard.frame_content_size(frame) <= limit:
        raise ValueError("a frame is larger than its part")
    return zstandard.ZstdDecompressor(_dictionary(old)).decompress(frame)


def _bytes(data: bytes) -> Bytes:
    return np.frombuffer(data, np.uint8)


def _encode_zstd(new: bytes, old: bytes, level: int) -> bytes:
    """zstd with the old bytes as its dictionary. The unit is the level."""
    return zstandard.ZstdCompressor(level, _dictionary(old)).compress(new)


def _encode_residuals(new: bytes, old: bytes, bits: int) -> bytes:
    """8-bit weights minus the old ones, packed `bits` apiece, with an escape for the rest.

    Packing lets Huffman coding spend less than a bit on a weight that did not move. Where few
    move, the gaps between those cost less still; a `bits` of 1 asks for that.
    """
    moved = (_bytes(new) - _bytes(old)).view(np.int8)
    if bits == _AS_GAPS:
        return _encode_gaps(moved.view(np.uint8))
    folded = ((moved << 1) ^ (moved >> 7)).view(np.uint8)  # 0, -1, 1, -2 ... to 0, 1, 2, 3 ...
    escape, per_byte = 2**bits - 1, 8 // bits
    codes = np.pad(np.minimum(folded, escape), (0, -len(new) % per_byte))
    packed = sum(codes[i::per_byte] << (i * bits) for i in range(per_byte))
    return _join(_compress(np.asarray(packed, np.uint8)), _compress(folded[folded >= escape]))


def _decode_residuals(payload: bytes, old: bytes, bits: int, size: int) -> bytes:
    if bits not in RESIDUAL_BITS:
        raise ValueError("residuals have 1, 2, 4 or 8 bits")
    if bits == _AS_GAPS:
        return bytes((_decode_gaps(payload, size) + _bytes(old)).data)
    packed, escaped = (_bytes(_decompress(frame, size)) for frame in _split(payload, 2))
    escape = 2**bits - 1
    folded = np.column_stack([(packed >> at) & escape for at in range(0, 8, bits)]).ravel()[:size]
    folded[folded == escape] = escaped
    return bytes((((folded >> 1) ^ ((folded & 1) * np.uint8(255))) + _bytes(old)).data)


def _encode_gaps(moved: Bytes) -> bytes:
    """A byte below 255 skips that many weights and takes the next change. 255 only skips."""
    where = np.flatnonzero(moved)
    skips, rest = np.divmod(np.diff(where, prepend=-1) - 1, 255)
    gaps = np.full(len(where) + skips.sum(), 255, np.uint8)
    gaps[np.cumsum(skips + 1) - 1] = rest
    return _join(_compress(gaps), _compress(moved[where]))


def _decode_gaps(payload: bytes, size: int) -> Bytes:
    gaps, changes = (_bytes(_decompress(frame, size)) for frame in _split(payload, 2))
    ends = np.cumsum(gaps + (gaps < 255), dtype=np.int32)[gaps < 255]
    if len(ends) != len(changes) or ends.max(initial=0) > size:
        raise ValueError("the gaps do not match the changes")
    moved = np.zeros(size, np.uint8)
    moved[ends - 1] = changes
    return moved


def _encode_planes(new: bytes, old: bytes, width: int) -> bytes:
    """Wider elements, with byte i of each coded together: signs and exponents seldom change."""
    changed = _bytes(new) ^ _bytes(old) if old else _bytes(new)
    return _join(*map(_compress, changed.reshape(-1, width).T))


def _decode_planes(payload: bytes, old: bytes, width: int, size: int) -> bytes:
    if width > 8:
        raise ValueError("elements have at most 8 bytes")
    planes = [_bytes(_decompress(frame, size // width)) for frame in _split(payload, width)]
    changed = np.column_stack(planes).ravel()
    return bytes((changed ^ _bytes(old) if old else changed).data)


def _rows(data: bytes, length: int) -> NDArray[np.float32]:
    return np.frombuffer(data, "<f4").reshape(-1, length)


def _plain_scales(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(np.abs(rows).max(axis=1, keepdims=True) / _GRID_STEPS, np.float32)


def _steps(rows: NDArray[np.float32], scales: NDArray[np.float32]) -> NDArray[np.int8]:
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.rint(rows / scales)).clip(-128, 127), np.int8)


def _old_steps(old: bytes, length: int, size: int) -> bytes:
    """Both ends work this out from the old file, with the same correctly rounded arithmetic."""
    if not old:
        return bytes(size // 4)
    rows = _rows(old, length)
    with np.errstate(all="ignore"):
        return _steps(rows, _plain_scales(rows)).tobytes()


def _on_grid(steps: bytes, scales: bytes, length: int) -> bytes:
    with np.errstate(all="ignore"):
        rows = np.frombuffer(steps, np.int8).reshape(-1, length).astype("<f4") * _rows(scales, 1)
    return bytes(np.nan_to_num(rows, copy=False).data)  # Processors disagree on a NaN's bits.


def _find_scales(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """For each row, whichever likely scale puts the most weights exactly on its grid."""
    with np.errstate(all="ignore"):
        plain = _plain_scales(rows)
        smallest = np.where(rows == 0, np.inf, np.abs(rows)).min(axis=1, keepdims=True)
        near = [np.nextafter(plain, np.float32(end)) for end in (0, np.inf)]
        likely = np.nan_to_num(np.stack([plain, smallest, *near]).astype(np.float32))
        exact = np.stack([(_steps(rows, scales) * scales == rows).sum(axis=1) for scales in likely])
    return np.asarray(likely[exact.argmax(axis=0), np.arange(len(rows))], "<f4")


def _encode_grid(new: bytes, old: bytes, length: int) -> bytes:
    """float32 weights that lie on an INT8 grid, with a scale for each row of `length`.

    TensorRT wants its weights so. They travel as steps, scales, and corrections if any are off it.
    """
    rows = _rows(new, length)
    scales = _find_scales(rows)
    steps, before = _steps(rows, scales).tobytes(), _old_steps(old, length, len(new))
    coded = {bits: _encode_residuals(steps, before, bits) for bits in RESIDUAL_BITS}
    bits = min(coded, key=lambda bits: len(coded[bits]))
    corrections = _encode_planes(new, _on_grid(steps, scales.tobytes(), length), 4)
    return _join(bytes([bits]), coded[bits], scales.tobytes(), corrections)


def _decode_grid(payload: bytes, old: bytes, length: int, size: int) -> bytes:
    bits, coded, scales, corrections = _split(payload, 4)
    if len(scales) * length != size:
        raise ValueError("the scales do not match the rows")
    steps = _decode_residuals(coded, _old_steps(old, length, size), sum(bits), size // 4)
    return _decode_planes(corrections, _on_grid(steps, scales, length), 4, size)


CODECS = {
    "copy": Codec(lambda new, old, unit: b"", lambda payload, old, unit, size: old),
    "zstd": Codec(_encode_zstd, lambda payload, old, unit, size: _decompress(payload, size, old)),
    "residuals": Codec(_encode_residuals, _decode_residuals),
    "planes": Codec(_encode_planes, _decode_planes),
    "grid": Codec(_encode_grid, _decode_grid),
}
