"""Reads mask images, in which a pixel's number or colour is its class.

Each class of a mask becomes one annotation with run lengths, so that classes are matched and
counted as any others are. Pixels that do not count become a crowd.
"""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from edgefleet_builder.data.samples import Box, Dataset, Sample, read_sample_file
from edgefleet_builder.data.shapes import WHOLE, RunLengths, Shape, is_same_view
from edgefleet_common.errors import InputError
from edgefleet_common.text_files import read_text
from edgefleet_targets.preprocess.files import FORMATS
from edgefleet_targets.preprocess.frames import check_size
from edgefleet_targets.tasks import Mask
from edgefleet_targets.tasks.segmentation.runs import ClassRuns

IGNORED = (255, 65535)
COLOUR = 1 << 24  # Added to a colour's 24 bits, to tell it from a class's number.
VOC_BORDER = COLOUR + 0xE0E0C0
MOST_VALUES, LOOKED_AT = 1024, 16
LEGENDS = ("labelmap.txt", "label_colors.txt", "class_dict.csv", "_classes.csv")
CITYSCAPES = {  # The classes that models are trained on, by their ids in `labelIds`.
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole",
    19: "traffic light", 20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky",
    24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 31: "train", 32: "motorcycle",
    33: "bicycle",
}  # fmt: skip
_RGB = r"(?P<r>\d{1,3})[, \t]+(?P<g>\d{1,3})[, \t]+(?P<b>\d{1,3})"
LEGEND_LINES = (
    rf"(?P<name>[^#:][^:]*):{_RGB}(:.*)?",
    rf"{_RGB}[, \t]+(?P<name>\D.*)",
    rf"(?P<name>[^#,]+), *{_RGB}",
    r"(?P<number>\d{1,5}), *(?P<name>[^,]+)",
)
VOID = re.compile(r"void|ignored?|_*ignore_*", re.IGNORECASE)


@dataclass(frozen=True)
class _Legend:
    """What a file of the data set says that each number or colour means."""

    names: dict[int, str] = field(default_factory=dict)
    path: Path | None = None


def with_masks(
    data: Dataset, files: Sequence[Path], offset: int, mapping: Mapping[int, object] | None = None
) -> Dataset:
    """Labels each sample with its file. A class that `offset` takes below 0 does not count.

    `mapping` is that of Ultralytics: for some values, another class or a word for none.
    """
    legend = _legend(files[0])
    is_soft = _are_soft(files[:: -(-len(files) // LOOKED_AT)])
    parts = [_parts(file, legend, is_soft=is_soft) for file in files]
    where = {value: file for file, found in zip(files, parts, strict=True) for value in found}
    classes, names = _classes(where, legend)
    if mapping:
        mapped = {it: mapping.get(it, classes.get(it)) for it in where}
        classes = {it: n for it, n in mapped.items() if isinstance(n, int) and n not in IGNORED}
        names = []
    if offset < 0 and not names:
        classes = {value: it for value, it in classes.items() if it > 0}
    if not classes:
        raise InputError(f"No pixel of {files[0]} or of the other masks has a class.")
    samples = []
    for sample, file, found in zip(data.samples, files, parts, strict=True):
        _check_shape(sample, file, next(iter(found.values())).size)
        boxes = tuple(
            Box(
                str(classes.get(value, min(classes.values()))),
                WHOLE,
                value not in classes,
                Shape(runs=RunLengths(mask.size, mask.counts)),
            )
            for value, mask in found.items()
        )
        samples.append(replace(sample, label=None, boxes=boxes))
    named = {str(number): name for number, name in enumerate(names)} or data.class_names
    return replace(data, samples=samples, class_names=named, annotation=files[0])


def _parts(file: Path, legend: _Legend, *, is_soft: bool) -> dict[int, Mask]:
    values = _values(file, legend)
    runs = ClassRuns.of_pixels((values > 127) * 255 if is_soft else values)
    found = np.unique(runs.classes).tolist()
    if len(found) > MOST_VALUES or (file.suffix.lower() in (".jpg", ".jpeg") and not is_soft):
        raise InputError(
            f"{file} is blurred or compressed, so its colours are not classes. Save masks as PNG, "
            "and resize them only by the nearest pixel."
        )
    return {value: runs.mask(value) for value in found}


def _values(file: Path, legend: _Legend) -> NDArray[Any]:
    """Each pixel's number or, where it has none or the legend names it, COLOUR and its colour."""
    try:
        with Image.open(io.BytesIO(read_sample_file(file)), formats=FORMATS) as image:
            check_size(image.height, image.width)
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode == "1":
                return np.asarray(image.convert("L"))
            is_numbered = image.mode in ("L", "P") or image.mode.startswith("I")
            if is_numbered and max(legend.names, default=0) < COLOUR:
                return np.asarray(image).clip(0, COLOUR - 1 if image.mode[0] == "I" else 255)
            pixels = np.asarray(image.convert("RGBA"), np.int32)
            shown, alpha = pixels[..., :3] * (pixels[..., 3:] > 0), pixels[..., 3]
            if not (is_numbered or shown.any() or alpha.all()):  # Black on nothing.
                return alpha
            red, green, blue = np.moveaxis(shown, 2, 0)
            colours = COLOUR + (red << 16) + (green << 8) + blue
            if is_numbered and not {*np.unique(colours).tolist()} <= {*legend.names}:
                return np.asarray(image)
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        raise InputError(f"Cannot read the mask {file}: {error}".rstrip(".") + ".") from error
    is_grey = ((red == green) & (red == blue)).all()
    is_named = max(legend.names, default=0) >= COLOUR and {*np.unique(colours)} <= {*legend.names}
    return np.asarray(colours & 255 if is_grey and not is_named else colours)


def _are_soft(files: Sequence[Path]) -> bool:
    """Whether the masks are black and white, with the greys that JPEG or resizing leaves."""
    counts = np.zeros(257)
    for file in files:
        counts += np.bincount(_values(file, _Legend()).clip(0, 256).ravel(), minlength=257)
    is_jpeg = files[0].suffix.lower() in (".jpg", ".jpeg")
    is_smeared = counts[240:255].any() or (is_jpeg and counts[255])
    return bool(is_smeared and counts[32:224].sum() + counts[256] < 0.1 * counts.sum())


def _classes(where: Mapping[int, Path], legend: _Legend) -> tuple[dict[int, int], list[str]]:
    """The class of each value that counts, and the classes' names if the data has any."""
    values, first = sorted(where), next(iter(where.values()))
    if first.stem.lower().endswith("_labelids"):
        return {it: n for n, it in enumerate(CITYSCAPES)}, list(CITYSCAPES.values())
    listed = [value for value, name in legend.names.items() if not VOID.fullmatch(name)]
    names, known = [legend.names[it] for it in listed], {it: n for n, it in enumerate(listed)}
    if listed and listed[0] >= COLOUR:  # Such a legend also numbers its classes.
        known |= {n: n for n, it in enumerate(listed) if it >= COLOUR}
    elif not listed:
        known = _usual_classes(values)
    for value in values:
        if value not in (*known, *legend.names, *IGNORED, VOC_BORDER):
            what = f"the class {value}"
            if value >= COLOUR:
                what = f"the colour {value >> 16 & 255},{value >> 8 & 255},{value & 255}"
            advice = f"{legend.path} does not name. Add it there."
            if legend.path is None:
                advice = "has no name. Put a labelmap.txt beside the masks' folder, with a line "
                advice += "such as road:128,64,128 for each class."
            raise InputError(f"{where[value]} has {what}, which {advice}")
    if len(names) == 2 and {*values} == {0, 255}:
        known[255] = 1
    return {it: known[it] for it in values if it in known}, names


def _usual_classes(values: Sequence[int]) -> dict[int, int]:
    """Numbers stand for themselves, and colours are Pascal VOC's. Or black and one other."""
    palette = {COLOUR + _voc_colour(number): number for number in range(255)}
    known = {it: it for it in values if it < COLOUR and it not in IGNORED} | palette
    others = [it for it in values if it not in (0, COLOUR)]
    if len(others) == 1 and others[0] not in (*known, VOC_BORDER):
        known[others[0]] = 1
    return known


def _voc_colour(number: int) -> int:
    """The number's bits are dealt to red, green and blue in turn, from the highest down."""
    return sum((number >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))


def _legend(mask: Path) -> _Legend:
    for path in (folder / name for folder in mask.absolute().parents[:3] for name in LEGENDS):
        names = {}
        for line in read_text(path).splitlines() if path.is_file() else ():
            found = (re.fullmatch(it, line.strip()) for it in LEGEND_LINES)
            if keys := next((it.groupdict() for it in found if it), None):
                value = keys.get("number") or COLOUR + sum(
                    int(keys[it]) << shift for it, shift in zip("rgb", (16, 8, 0), strict=True)
                )
                names[int(value)] = keys["name"].strip()
        if names:
            return _Legend(names, path)
    return _Legend()


def _check_shape(sample: Sample, file: Path, size: tuple[int, int]) -> None:
    """A mask may be smaller than its picture, but must show the same view."""
    try:
        with Image.open(sample.name, formats=FORMATS) as image:
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            height, width = image.size if is_turned else image.size[::-1]
    except Exception:  # noqa: BLE001 - It is named when it is read.
        return
    if not is_same_view(size, (height, width)):
        raise InputError(
            f"{file} is {size[1]}x{size[0]}, and its picture is {width}x{height} when upright. "
            "A mask must have the shape of the upright picture."
        )
