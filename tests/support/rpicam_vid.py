"""Stands in for rpicam-vid, with its options and defaults. Its one camera sees red."""

import argparse
import io
import os
import sys
import time
from pathlib import Path

from PIL import Image


def install(folder):
    """Returns a PATH on which this is found."""
    (program := folder / "rpicam-vid").write_text(
        f"#!{sys.executable}\n{Path(__file__).read_text()}"
    )
    program.chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def main():
    parser = argparse.ArgumentParser()
    numbers = {"camera": 0, "width": 640, "height": 480, "quality": 50, "verbose": 1}
    for name, usual in (numbers | {"timeout": 5000, "framerate": 30.0, "codec": "h264"}).items():
        parser.add_argument(f"--{name}", type=type(usual), default=usual)
    parser.add_argument("--output")
    for name in ("nopreview", "flush"):
        parser.add_argument(f"--{name}", action="store_true")
    given = parser.parse_args()
    if given.camera != 0:
        sys.exit("ERROR: *** selected camera is not available ***")
    assert (given.codec, given.output, given.timeout) == ("mjpeg", "-", 0)
    frame = io.BytesIO()
    Image.new("RGB", (given.width, given.height), (220, 20, 20)).save(frame, "JPEG")
    while True:
        try:
            os.write(1, frame.getvalue())
        except BrokenPipeError:
            time.sleep(60)  # As one that has stalled: it holds the camera until it is killed.
        time.sleep(1 / given.framerate)


if __name__ == "__main__":
    main()
