"""Draws a camera's rules, tracks and counts on a frame."""

import io

from PIL import Image

from edgefleet_agent.cameras.pixels import as_rgb
from edgefleet_targets.drawing import Canvas, scaled_view
from edgefleet_targets.preprocess import Frame
from edgefleet_targets.tasks import OutputSpec
from edgefleet_targets.tracking.scene import Overlay

LONGEST_SIDE = 1280


def drawn(
    frame: Frame,
    overlay: Overlay,
    longest_side: int = LONGEST_SIDE,
    output: OutputSpec | None = None,
) -> Image.Image:
    image = Image.fromarray(as_rgb(frame, longest_side))
    width, height = image.size
    canvas = Canvas(image, scaled_view((frame.height, frame.width), (height, width)))
    canvas.predictions(overlay.predictions, output)
    for points in overlay.outlines:
        canvas.pen.line([(x * width, y * height) for x, y in points], "yellow", canvas.stroke)
    canvas.captions(overlay.captions)
    return image


def as_jpeg(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return file.getvalue()
