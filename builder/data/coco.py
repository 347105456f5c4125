"""COCO's JSON for detection."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

import msgspec

from builder.data.files import read_document
from builder.data.samples import Box, Dataset, file_sample, read_sample_file
from builder.data.table import find_file
from device_targets.errors import InputError
from device_targets.preprocess.files import decode_picture

Id = int | str
Pixels = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]  # Which NaN is not.


class _Image(msgspec.Struct):
    id: Id
    file_name: str
    width: Pixels | None = None
    height: Pixels | None = None


class _Annotation(msgspec.Struct):
    image_id: Id
    category_id: int
    bbox: tuple[Pixels, Pixels, Pixels, Pixels]
    iscrowd: bool | float | None = False


class _Category(msgspec.Struct):
    id: int
    name: str


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation] = []
    categories: list[_Category] = []


def read_coco(path: Path, images: Path | None) -> Dataset:
    try:
        coco = msgspec.convert(read_document(path), _File, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not a COCO file: {error}.") from error
    names = {str(c.id): c.name.strip() for c in sorted(coco.categories, key=lambda c: c.id)}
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
    roots = [*filter(None, [images]), path.parent / "images", path.parent]
    samples = []
    for image in coco.images:
        file = find_file(image.file_name.strip(), roots, f"{path} (see `images` under [data])")
        boxes = _boxes(image, file, by_image[str(image.id)]) if coco.annotations else None
        samples.append(file_sample(file, boxes=boxes))
    return Dataset(path, samples, names)


def _boxes(image: _Image, file: Path, annotations: list[_Annotation]) -> tuple[Box, ...]:
    height, width = image.height, image.width
    if not height or not width:
        try:
            height, width = decode_picture(read_sample_file(file)).shape[:2]
        except InputError as error:
            raise InputError(f"{file}: {error}") from error
    boxes = []
    for annotation in annotations:
        x, y, w, h = annotation.bbox
        corners = (x / width, y / height, (x + w) / width, (y + h) / height)
        boxes.append(Box(str(annotation.category_id), corners, bool(annotation.iscrowd)))
    return tuple(boxes)
