"""Finds which of FFmpeg's hardware decoders this board may have, by its device files."""

from contextlib import suppress
from pathlib import Path

_SIGNS = {"rkmpp": "dev/mpp_service", "cuvid": "dev/nvidia0", "qsv": "sys/module/i915"}


def board_decoders(root: Path = Path("/")) -> tuple[str, ...]:
    """The endings of their names, as in `h264_v4l2m2m`, best first."""
    found = [ending for ending, sign in _SIGNS.items() if (root / sign).exists()]
    with suppress(OSError):  # A Pi's is bcm2835-codec-decode, and an i.MX's vsi_v4l2dec.
        if any(b"dec" in it.read_bytes() for it in root.glob("sys/class/video4linux/*/name")):
            found.append("v4l2m2m")
    return tuple(found)
