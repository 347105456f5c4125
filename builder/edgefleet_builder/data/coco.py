"""COCO's JSON: boxes, with their polygons, masks and keypoints."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from edgefleet_builder.data.files import prelabel_error
from edgefleet_builder.data.keypoint_names import names_by_class
from edgefleet_builder.data.paths import FileFinder
from edgefleet_builder.data.samples import Box, Dataset, Size, file_sample, picture_size
from edgefleet_builder.data.shapes import RunLengths, Shape, Window, as_shares, is_same_view, pairs
from edgefleet_common.errors import InputError
from edgefleet_ota.sample_index import PRELABEL_MARK
from edgefleet_targets.tasks import masks

Id = int | str
Pixels = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]  # Which NaN is not.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class _Image(msgspec.Struct):
    id: Id
    file_name: str
    width: Pixels | None = None
    height: Pixels | None = None


class _Annotation(msgspec.Struct):
    image_id: Id
    category_id: int
    bbox: tuple[Pixels, ...] | None = None  # Some tools give only the outline or the keypoints.
    iscrowd: bool | float | None = False
    # These are checked apart, so that a fault in one stops only the tasks that need it.
    segmentation: Any = None
    keypoints: Any = None
    area: Any = None


class _RunLengths(msgspec.Struct):
    size: tuple[Count, Count]
    counts: str | tuple[Count, ...]


class _Category(msgspec.Struct):
    id: int
    name: str | int
    supercategory: Any = None
    keypoints: Any = None


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation] = []
    categories: list[_Category] = []
    info: Any = None


def read_coco(path: Path, document: Any, roots: Sequence[Path]) -> Dataset:
    try:
        coco = msgspec.convert(document, _File, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not a COCO file: {error}.") from error
    if isinstance(coco.info, dict) and PRELABEL_MARK in coco.info:
        raise prelabel_error(path)
    names = {str(c.id): str(c.name).strip() for c in sorted(coco.categories, key=lambda c: c.id)}
    if len(names) < len(coco.categories):
        raise InputError(f"{path} gives two categories the same id.")
    by_image = defaultdict(list)
    for annotation in coco.annotations:
        by_image[str(annotation.image_id)].append(annotation)
        if names and str(annotation.category_id) not in names:
            raise InputError(f"{path} does not list the category {annotation.category_id}.")
    listed = {str(image.id) for image in coco.images}
    if len(listed) < len(coco.images):
        raise InputError(f"{path} gives two images the same id.")
    if unlisted := sorted(by_image.keys() - listed):
        raise InputError(f"{path} has boxes for the image {unlisted[0]}, which it does not list.")
    # CVAT and COCO itself keep annotations/instances_NAME.json beside a folder of that name.
    subset = path.stem.replace("person_keypoints", "keypoints").partition("_")[2] or path.stem
    top = path.absolute().parent.parent
    near = [top / "images" / subset, top / subset, top / "images"]
    own = path.absolute().parent.name.lower() == "annotations"
    finder = FileFinder([*roots, *(it / subset for it in roots), *(near if own else ())])
    samples = []
    for image in coco.images:
        file = finder.find(image.file_name.strip(), f"{path} (see `images` under [data])")
        boxes = _boxes(image, file, by_image[str(image.id)]) if coco.annotations else None
        samples.append(file_sample(file, boxes=boxes))
    points = names_by_class({it.id: it.keypoints for it in coco.categories})
    data = Dataset(path, samples, names, keypoint_names=points)
    if _has_group_category(coco):
        real, with_group = dict(list(names.items())[1:]), tuple(names.values())
        return replace(data, class_names=real, other_orders=(with_group,), digested_names=names)
    return data


def _has_group_category(coco: _File) -> bool:
    """Whether the first category only stands for all the others, as Roboflow writes it."""
    if len(coco.categories) < 2:
        return False
    first, *others = sorted(coco.categories, key=lambda it: it.id)
    is_used = any(it.category_id == first.id for it in coco.annotations)
    return not is_used and all(it.supercategory == first.name for it in others)


def _boxes(image: _Image, file: Path, annotations: list[_Annotation]) -> tuple[Box, ...]:
    width, height = picture_size(file, image.width, image.height)
    boxes = []
    for annotation in annotations:
        shape, stated = _shape(annotation, (width, height)), annotation.bbox or ()
        corners = None if any(stated) else _around(shape)
        if corners is None:
            if len(stated) != 4:
                raise InputError(
                    f"An object in {file} has no bbox of x, y, width and height. Export it again."
                )
            x, y, w, h = stated
            corners = (x / width, y / height, (x + w) / width, (y + h) / height)
        boxes.append(Box(str(annotation.category_id), corners, bool(annotation.iscrowd), shape))
    return tuple(boxes)


def _around(shape: Shape) -> Window | None:
    points = [it for polygon in shape.polygons for it in polygon]
    if shape.runs:
        high, wide = shape.runs.size
        x1, y1, x2, y2 = masks.bounds(shape.runs.mask()) or (0, 0, 0, 0)
        points = [(x1 / wide, y1 / high), (x2 / wide, y2 / high)]
    if not (points := points or [it[:2] for it in shape.keypoints if it[2]]):
        return None
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def _shape(annotation: _Annotation, size: Size) -> Shape:
    """Reads what can be read of the segmentation and the keypoints."""
    is_area = isinstance(annotation.area, int | float) and 0 < annotation.area < 1e12
    shape = Shape(area=annotation.area / (size[0] * size[1]) if is_area else None)
    with contextlib.suppress(msgspec.ValidationError, ValueError):
        if isinstance(annotation.segmentation, dict):
            runs = msgspec.convert(annotation.segmentation, _RunLengths, strict=False)
            if min(runs.size) and is_same_view(runs.size, size[::-1]):
                shape = replace(shape, runs=RunLengths(runs.size, runs.counts))
        elif (given := annotation.segmentation) and isinstance(given, list):
            given = given if isinstance(given[0], list) else [given]
            flat = msgspec.convert(given, list[list[Pixels]], strict=False)
            polygons = tuple(as_shares(pairs(it), size) for it in flat if len(it) >= 6)
            shape = replace(shape, polygons=polygons)
    with contextlib.suppress(msgspec.ValidationError, ValueError):
        if annotation.keypoints:
            values = msgspec.convert(annotation.keypoints, list[Pixels], strict=False)
            triples = zip(values[::3], values[1::3], values[2::3], strict=True)
            points = tuple((x / size[0], y / size[1], flag) for x, y, flag in triples)
            shape = replace(shape, keypoints=points)
    return shape
