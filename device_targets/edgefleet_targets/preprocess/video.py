"""Turns a frame that PyAV decoded as its file says that it should be shown."""

import struct
from typing import Any

from edgefleet_targets.preprocess.frames import Pixels

_UPRIGHT = (False, 1, 1)


def is_upright(decoded: Any) -> bool:
    return _turn(decoded) == _UPRIGHT


def upright_rgb(decoded: Any) -> Pixels:
    pixels, (swap, down, across) = decoded.to_ndarray(format="rgb24"), _turn(decoded)
    turned: Pixels = (pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across]
    return turned


def _turn(decoded: Any) -> tuple[bool, int, int]:
    """Whether showing a frame swaps its axes, and then the steps down and across it.

    A display matrix shows the point (x, y) at (ax + cy, bx + dy). Odd angles are rounded.
    """
    matrix = decoded.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return _UPRIGHT
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    swap = abs(b) > abs(a)
    down, across = (b, c) if swap else (d, a)
    return swap, -1 if down < 0 else 1, -1 if across < 0 else 1
