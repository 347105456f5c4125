"""Finds the pictures of a data set with mask images, and each picture's own mask."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from edgefleet_builder.data import voc, yolo
from edgefleet_builder.data.files import PICTURES, read_document, sample_files
from edgefleet_builder.data.labels import read_labels
from edgefleet_builder.data.mask_images import with_masks
from edgefleet_builder.data.paths import FileFinder, best_split, choose_split, split_of
from edgefleet_builder.data.samples import Dataset, file_sample
from edgefleet_common.errors import InputError

_SPLIT = r"(?:(?:train|val|valid|test)[_-]?)?"
MASK_FOLDER = re.compile(
    _SPLIT + r"(?:(?:seg(?:mentation)?|semantic|binary)?[_-]?(?:mask|label|map)s?|annot(?:ation)?s?"
    r"|ann(?:_dir)?|gts?|gt(?:fine|coarse)|ground[_ -]?truths?|seg|segmentations?"
    r"|segmentationclass(?:aug|png|raw)?)(?:[_-](?:train|val|valid|test))?",
    re.IGNORECASE,
)
PICTURE_FOLDER = re.compile(
    _SPLIT + r"(?:im(?:age|g)s?|img_dir|jpegimages|leftimg8bit)(?:[_-](?:train|val|valid|test))?",
    re.IGNORECASE,
)
MASK_ENDING = re.compile(  # The first group is Cityscapes' form that needs no table.
    r"_gt(?:fine|coarse)_label(?:(train)ids|ids)$|[_.-](?:mask|seg|segmentation|label|gt|l)$",
    re.IGNORECASE,
)
PICTURE_ENDING = re.compile(r"_(?:leftimg8bit|image|img|sat)$", re.IGNORECASE)
MASK_START = re.compile(r"^(?:mask|seg|segmentation|label|gt)[_-]", re.IGNORECASE)
PICTURE_START = re.compile(r"^(?:image|img)[_-]", re.IGNORECASE)
OTHER_FOLDER = re.compile(r"segmentationobject.*|.*visuali[sz]ation", re.IGNORECASE)
OTHER_ENDING = re.compile(r"_gt(?:fine|coarse)_(?:color|instance\w*)$", re.IGNORECASE)
VOC_SETS = Path("ImageSets", "Segmentation")
DEPTH = 3  # Of a folder of pictures, below the root of its data set.


def read_masked(path: Path, role: str, offset: int, *, labelled: bool) -> Dataset | None:
    """Reads a folder, a YOLO `data.yaml` or VOC's list, or gives None if it has no mask images."""
    mapping: dict[int, object] = {}
    if path.suffix.lower() in yolo.YAML and path.is_file():
        data, table = yolo.read_yaml(path, role, labelled=False), read_document(path)
        names = read_labels(path) if "names" in table else []
        data = replace(data, class_names={str(number): it for number, it in enumerate(names)})
        mapping = (
            dict(table["label_mapping"]) if isinstance(table.get("label_mapping"), dict) else {}
        )
        pictures = [Path(it.name) for it in data.samples]
    elif path.is_dir() or path.absolute().parent.parts[-2:] == VOC_SETS.parts:
        pictures = _pictures(path, role)
        data = Dataset(path, list(map(file_sample, pictures)))
    else:
        return None
    if not (found := masks_of(pictures)):
        return None
    if not labelled:
        return data
    if next(iter(found.values())).parent.name.startswith("SegmentationClass"):
        data = Dataset(path, list(map(file_sample, found)))  # VOC has masks for only some.
    elif bare := [it for it in pictures if it not in found]:
        raise InputError(
            f"{len(bare)} of the {len(pictures)} pictures in {path} have no mask, such as "
            f"{bare[0]}. Give each a mask, even an empty one, or move them away."
        )
    return with_masks(data, list(found.values()), offset, mapping)


def from_table(data: Dataset, roots: Sequence[Path], offset: int) -> Dataset:
    """Reads the masks, if a table names one as each picture's label."""
    names = [it.label for it in data.samples if isinstance(it.label, str)]
    if not names or len(names) < len(data.samples) or not names[0].lower().endswith(PICTURES):
        return data
    finder = FileFinder([data.path.parent, *roots])
    return with_masks(data, [finder.find(it, str(data.path)) for it in names], offset)


def _pictures(path: Path, role: str) -> list[Path]:
    root = path if path.is_dir() else path.absolute().parents[2]
    files = _pictures_among(sample_files(root), root)
    tops = {it.parts[len(root.parts)] for it in files}
    if wanted := best_split((it for top in tops for it in _split_words(top)), role):
        files = [it for it in files if wanted in _split_words(it.parts[len(root.parts)])]
    inner, pictures = choose_split(root, files, role, has_classes=False)
    if not path.is_dir():
        return voc.listed_pictures(path, pictures)
    for sets in (it / VOC_SETS for it in (inner, inner.absolute().parent)):
        if split := best_split((it.stem for it in sets.glob("*.txt")), role):
            return voc.listed_pictures(sets / f"{split}.txt", pictures)
    return pictures


def _split_words(folder: str) -> list[str]:
    """The split in a folder's name such as `val_images`."""
    return re.split("[_-]", folder) if PICTURE_FOLDER.fullmatch(folder) else []


def _pictures_among(files: Sequence[Path], root: Path) -> list[Path]:
    """Leaves out the masks, and their like. A folder that holds nothing else has none."""
    stems = {(it.parent, PICTURE_ENDING.sub("", it.stem)) for it in files}

    def is_picture(file: Path) -> bool:
        folders, base = file.parent.parts[len(root.parts) :], MASK_ENDING.sub("", file.stem)
        if any(MASK_FOLDER.fullmatch(it) or OTHER_FOLDER.fullmatch(it) for it in folders):
            return False
        return base == file.stem or (file.parent, base) not in stems

    return list(filter(is_picture, files)) or list(files)


def masks_of(pictures: Sequence[Path]) -> dict[Path, Path]:
    """Finds the masks beside the pictures, or in a folder such as `masks` near theirs."""
    own = {it.absolute() for it in pictures}
    by_name: defaultdict[str, list[Path]] = defaultdict(list)
    for file in _candidates({it.parent for it in own}, PICTURES):
        if file not in own and not OTHER_ENDING.search(file.stem):
            stem = Path(file.stem).stem if file.stem.lower().endswith(PICTURES) else file.stem
            for name in {stem, MASK_ENDING.sub("", stem), MASK_START.sub("", stem)}:
                by_name[name].append(file)
    found = {}
    for picture in pictures:
        names = {picture.stem, PICTURE_ENDING.sub("", picture.stem)}
        files = {file for name in names for file in by_name.get(name, ())}
        files = files or {*by_name.get(PICTURE_START.sub("", picture.stem), ())}
        if mask := _nearest(picture.absolute(), files):
            found[picture] = mask
    return found


def refuse_unmatched(data: Dataset) -> None:
    """Stops at masks near pictures that were taken to have no labels."""
    own = {Path(it.name).absolute() for it in data.samples}
    if data.labelled or not all(it.is_file() for it in own):
        return
    others = _candidates({it.parent for it in own}, (*PICTURES, ".npy")) - own
    if own and (near := [it for it in others if _may_share_split(min(own), it)]):
        raise InputError(
            f"{min(near)} seems to be a mask, but none fits a picture of {data.path}. Save each "
            "as a PNG file with its picture's name, or list the pairs in a table."
        )


def _candidates(folders: set[Path], suffixes: tuple[str, ...]) -> set[Path]:
    files = {
        it
        for folder in folders
        for it in folder.iterdir()
        if it.suffix.lower() in suffixes and MASK_ENDING.search(it.stem)
    }
    named = {
        it
        for folder in folders
        for it in (folder, *folder.parents[: DEPTH - 1])
        if PICTURE_FOLDER.fullmatch(it.name) or split_of(it.name)
    }
    places = {it for root in {*folders, *(it.parent for it in named)} for it in root.iterdir()}
    tops = (it for it in places if MASK_FOLDER.fullmatch(it.name) and it.is_dir())
    return files | {file for top in tops for file in sample_files(top, suffixes)}


def _nearest(picture: Path, files: set[Path]) -> Path | None:
    """Of masks with one name, that which shares the picture's split and most of its folders."""

    def rank(file: Path) -> tuple[int, bool, bool]:
        ending = MASK_ENDING.search(file.stem)
        is_plain = bool(ending and ending[1]) or file.parent.name == "SegmentationClass"
        shared = len({*file.parts[:-1]} & {*picture.parts[:-1]})
        return shared, is_plain, file.suffix.lower() == ".png"

    fitting = [it for it in sorted(files) if _may_share_split(picture, it)]
    best = sorted(fitting, key=rank, reverse=True)
    if len(best) > 1 and rank(best[0]) == rank(best[1]):
        raise InputError(f"Both {best[0]} and {best[1]} may be the mask of {picture}. Move one.")
    return next(iter(best), None)


def _may_share_split(picture: Path, mask: Path) -> bool:
    def split(path: Path) -> str | None:
        words = (it for name in path.parts[-2 : -2 - DEPTH : -1] for it in re.split("[_-]", name))
        return next(filter(None, (split_of(it.removesuffix("annot")) for it in words)), None)

    return len({split(picture), split(mask)} - {None}) < 2
