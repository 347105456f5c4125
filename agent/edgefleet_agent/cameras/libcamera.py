"""Reads a Raspberry Pi's Camera Module, through Raspberry Pi's own `rpicam-vid`.

Its V4L2 node gives only the sensor's raw data. The frames come as JPEG, which states its own size,
whereas raw rows are padded by an amount that depends on the board.
"""

import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

SCHEME = "libcamera://"
PROGRAM = "rpicam-vid"
NODES = Path("/sys/class/video4linux")
_DEFAULTS = {"video_size": "640x480", "framerate": "30"}  # Named as FFmpeg's are for V4L2.


def frames(source: str, options: Mapping[str, str]) -> Iterator[Any]:
    """Yields decoded frames. An OSError's `strerror` says why there are no more."""
    import av

    arguments = _arguments(source, options)
    if not shutil.which(PROGRAM):
        raise OSError(0, f"{PROGRAM} is not installed. Install the package rpicam-apps-lite")
    # It must not hold the camera after this process is killed.
    command = ["setpriv", "--pdeathsig", "KILL", PROGRAM, *arguments]
    pipe, quickly = subprocess.PIPE, {"probesize": "32", "analyzeduration": "1"}
    with subprocess.Popen(command, 0, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe) as child:
        assert child.stdout
        assert child.stderr
        try:
            with av.open(child.stdout, "r", "mjpeg", quickly) as container:
                yield from container.decode(video=0)
        except av.FFmpegError:
            pass  # What the program said is the better reason.
        finally:
            child.kill()
        said = child.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
    raise OSError(0, f"{PROGRAM} stopped: {said.removeprefix('ERROR:').strip(' *.')[:200]}")


def advice(source: str) -> str:
    """What to add when `source` fails, if it is the V4L2 node of a Pi's camera port."""
    try:
        name = (NODES / Path(source).resolve().name / "name").read_text()
    except (OSError, ValueError):
        return ""
    is_port = name.startswith(("rp1-cfe", "unicam"))
    return f' For a Camera Module, set source = "{SCHEME}0".' * is_port


def _arguments(source: str, options: Mapping[str, str]) -> list[str]:
    chosen = _DEFAULTS | dict(options)
    camera = re.fullmatch(r"[0-9]", source.removeprefix(SCHEME))
    size = re.fullmatch(r"([0-9]{2,4})x([0-9]{2,4})", chosen["video_size"])
    rate = re.fullmatch(r"[0-9]{1,3}(\.[0-9]+)?", chosen["framerate"])
    if not (camera and size and rate) or chosen.keys() != _DEFAULTS.keys():
        rule = "Its only options are video_size, as 1280x720, and framerate"
        raise OSError(0, f"Name a Camera Module by its number, as {SCHEME}0. {rule}")
    return [
        *("--camera", camera[0], "--width", size[1], "--height", size[2], "--framerate", rate[0]),
        *("--codec", "mjpeg", "--quality", "90", "--timeout", "0", "--verbose", "0"),
        *("--nopreview", "--flush", "--output", "-"),
    ]
