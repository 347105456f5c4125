"""COCO's JSON for detection."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from edgefleet_builder.data.paths import FileFinder
from edgefleet_builder.data.samples import Box, Dataset, file_sample, picture_size
from edgefleet_common.errors import InputError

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
    name: str | int
    supercategory: Any = None


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation] = []
    categories: list[_Category] = []


def read_coco(path: Path, document: Any, roots: Sequence[Path]) -> Dataset:
    try:
        coco = msgspec.convert(document, _File, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not a COCO file: {error}.") from error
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
    subset, top = path.stem.partition("_")[2] or path.stem, path.absolute().parent.parent
    near = [top / "images" / subset, top / subset, top / "images"]
    own = path.absolute().parent.name.lower() == "annotations"
    finder = FileFinder([*roots, *(it / subset for it in roots), *(near if own else ())])
    samples = []
    for image in coco.images:
        file = finder.find(image.file_name.strip(), f"{path} (see `images` under [data])")
        boxes = _boxes(image, file, by_image[str(image.id)]) if coco.annotations else None
        samples.append(file_sample(file, boxes=boxes))
    if _has_group_category(coco):
        real, with_group = dict(list(names.items())[1:]), tuple(names.values())
        return Dataset(path, samples, real, (with_group,), digested_names=names)
    return Dataset(path, samples, names)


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
        x, y, w, h = annotation.bbox
        corners = (x / width, y / height, (x + w) / width, (y + h) / height)
        boxes.append(Box(str(annotation.category_id), corners, bool(annotation.iscrowd)))
    return tuple(boxes)
