"""The XML that CVAT exports as "CVAT for images"."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from edgefleet_builder.data.files import prelabel_error
from edgefleet_builder.data.paths import PREFERRED, FileFinder, best_split
from edgefleet_builder.data.samples import (
    Box,
    Dataset,
    Size,
    as_label,
    file_sample,
    picture_size,
    rotated,
)
from edgefleet_builder.data.shapes import RunLengths, Shape, ShapeKind
from edgefleet_common.errors import InputError
from edgefleet_ota.sample_index import PRELABEL_MARK, SAMPLE_FILE
from edgefleet_targets.preprocess.frames import MAX_PIXELS
from edgefleet_targets.tasks import masks

SHAPES: dict[str, ShapeKind | None] = {
    "box": "corners",
    "polygon": "mask",
    "ellipse": "mask",
    "mask": None,
}
ELLIPSE_POINTS = 72


def read_cvat(path: Path, root: Element, roots: Sequence[Path], role: str) -> Dataset:
    images = root.findall("image")
    if root.tag != "annotations" or not images:
        raise InputError(
            f'{path} lists no pictures. Export it from CVAT as "CVAT for images" or, if it is '
            "Pascal VOC, name the data set's folder."
        )
    if root.find(f"meta/{PRELABEL_MARK}") is not None:
        raise prelabel_error(path)
    if role in PREFERRED and (split := best_split({it.get("subset", "") for it in images}, role)):
        images = [it for it in images if it.get("subset") == split]
    if role == "evaluation":
        _refuse_predictions(path, images)
    kinds = {child.tag for image in images for child in image}
    if role != "calibration" and kinds and not kinds & {"tag", *SHAPES}:
        raise InputError(f"{path} holds only {min(kinds)}. Label with tags, boxes or polygons.")
    subsets = {it.get("subset", "") for it in images}
    finders = {name: FileFinder([*(it / name for it in roots), *roots]) for name in subsets}
    samples = []
    for image in images:
        name = image.get("name", "")
        file = finders[image.get("subset", "")].find(name, f"{path} (see `images` under [data])")
        try:
            tags = as_label(it.attrib["label"] for it in image.findall("tag"))
            boxes = _boxes(image, file) if kinds.intersection(SHAPES) else None
        except (KeyError, ValueError) as error:
            raise InputError(f"{path} has a faulty shape for {name!r}: {error}.") from error
        samples.append(file_sample(file, tags if "tag" in kinds else None, boxes))
    names = [(it.text or "").strip() for it in root.findall("meta/*/labels/label/name")]
    return Dataset(path, samples, {name: name for name in names})


def is_untouched(image: Element) -> bool:
    """Whether nobody drew or changed any of a picture's shapes."""
    return {shape.get("source") for shape in image} <= {"auto", "file"}


def _refuse_predictions(path: Path, images: Sequence[Element]) -> None:
    for image in images:
        name = image.get("name", "")
        if len(image) and is_untouched(image) and SAMPLE_FILE.fullmatch(name.rpartition("/")[2]):
            raise InputError(
                f"Nobody changed the labels of {name} in {path}, so they may be the "
                "model's own predictions. Give samples from the field to `edgefleet sample "
                "import`, and then export them again. For other pictures, use CVAT's COCO export."
            )


def _boxes(image: Element, file: Path) -> tuple[Box, ...]:
    size = picture_size(file, float(image.get("width") or 0), float(image.get("height") or 0))
    shapes = (it for it in image if it.tag in SHAPES and it.get("outside") != "1")
    return tuple(_box(it, size) for it in shapes)


def _box(shape: Element, size: Size) -> Box:
    box = Box.around(
        shape.attrib["label"].strip(), _outline(shape), size, outlines=SHAPES[shape.tag]
    )
    return replace(box, shape=Shape(runs=_runs(shape, size))) if shape.get("rle") else box


def _runs(shape: Element, size: Size) -> RunLengths | None:
    """CVAT's runs go along the rows of the mask's own box. None if they do not fill it."""
    x, y, width, height = (
        int(float(shape.attrib[it])) for it in ("left", "top", "width", "height")
    )
    runs, whole = [int(it) for it in shape.attrib["rle"].split(",")], (int(size[1]), int(size[0]))
    fits = 0 <= x < x + width <= whole[1] and 0 <= y < y + height <= whole[0]
    if not fits or min(runs) < 0 or sum(runs) != width * height or math.prod(whole) > MAX_PIXELS:
        return None
    pixels = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
    return RunLengths(whole, masks.placed(masks.from_pixels(pixels), x, y, whole).counts)


def _outline(shape: Element) -> Sequence[Sequence[float]]:
    def numbers(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    turn = float(shape.get("rotation") or 0)
    match shape.tag:
        case "box":
            x1, y1, x2, y2 = numbers("xtl", "ytl", "xbr", "ybr")
            corners = [(x1, y1), (x2, y1), (x2, y2), (x1, y2)]
            return rotated(corners, ((x1 + x2) / 2, (y1 + y2) / 2), turn)
        case "ellipse":
            x, y, a, b = numbers("cx", "cy", "rx", "ry")
            angles = (math.tau * step / ELLIPSE_POINTS for step in range(ELLIPSE_POINTS))
            return rotated(
                [(x + a * math.cos(t), y + b * math.sin(t)) for t in angles], (x, y), turn
            )
        case "mask":
            x, y, w, h = numbers("left", "top", "width", "height")
            return [(x, y), (x + w, y + h)]
        case _:
            return [[*map(float, it.split(","))] for it in shape.attrib["points"].split(";")]
