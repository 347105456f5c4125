"""Draws a camera's rules, boxes and counts on a frame."""

import io

from PIL import Image, ImageDraw

from edgefleet_agent.cameras.pixels import as_rgb
from edgefleet_targets.preprocess import Frame
from edgefleet_targets.tracking.scene import Overlay

LONGEST_SIDE = 1280


def drawn(frame: Frame, overlay: Overlay, longest_side: int = LONGEST_SIDE) -> Image.Image:
    image = Image.fromarray(as_rgb(frame, longest_side))
    (width, height), pen = image.size, ImageDraw.Draw(image)
    letters, scale = max(12, height // 30), width / frame.width

    def write(x: float, y: float, text: str, colour: str) -> None:
        pen.text((x, y), text, colour, font_size=letters, stroke_width=2, stroke_fill="black")

    for points in overlay.outlines:
        pen.line([(x * width, y * height) for x, y in points], "yellow", letters // 6)
    for box, name in overlay.boxes:
        left, top, right, bottom = (it * scale for it in box)
        pen.rectangle((left, top, max(left, right), max(top, bottom)), None, "cyan", letters // 6)
        write(left + 4, top + 2, name, "cyan")
    for row, caption in enumerate(overlay.captions):
        write(8, height - 1.3 * letters * (len(overlay.captions) - row) - 4, caption, "yellow")
    return image


def as_jpeg(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return file.getvalue()
