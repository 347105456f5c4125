"""The forms in which an export gives its labels: class folders, a table, COCO and YOLO."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from edgefleet.samples.model import Model
from edgefleet_common.errors import InputError
from edgefleet_ota.formats import digest_of
from edgefleet_ota.sample_index import SPLIT_FOLDERS, UNLABELLED, Entry, read_index
from edgefleet_targets.tasks import Prediction, Predictions, masks

YOLO_FILE = "data.yaml"
MAX_NAME_BYTES = 120
_PLAIN = re.compile(r"[^\W_]([\w .,()'+-]*[\w)+])?")
_RESERVED = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)  # On Windows.

Labelled = Callable[[], Iterable[tuple[Entry, Predictions]]]  # It can be read again.


class Layout:
    """Says where each sample goes, and then writes the labels."""

    def __init__(self, model: Model, form: str | None) -> None:
        self._model, self.form = model, _form_for(model, form)
        self.classes: dict[str, int] = {}  # The model's keep their numbers, and new ones follow.
        self.names = list(model.task.labels)
        for number, name in enumerate(self.names):
            self.classes.setdefault(name, number)
        self._folders: dict[str, str] = {}
        self._taken: set[str] = set()

    @property
    def renamed(self) -> dict[str, str]:
        return {folder: name for name, folder in self._folders.items() if folder != name}

    def place(self, entry: Entry) -> str:
        name = entry.id + (".txt" if entry.input_kind == "text" else entry.suffix)
        for item in entry.predictions if entry.label is None else entry.label:
            if item.label not in self.classes:
                self.classes[item.label] = len(self.names)
                self.names.append(item.label)
        split = SPLIT_FOLDERS[entry.split]
        if entry.label is None:
            return f"{UNLABELLED}/{split}/{name}"
        if self.form == "folders":
            return f"{split}/{self._folder_of(entry.label[0].label)}/{name}"
        return f"{split}/images/{name}" if self.form == "yolo" else f"{split}/{name}"

    def write(self, folder: Path) -> None:
        splits = {key: name for key, name in SPLIT_FOLDERS.items() if (folder / name).is_dir()}
        for split, name in splits.items():

            def labelled(split: str = split) -> Iterator[tuple[Entry, Predictions]]:
                ours = (it for it in read_index(folder) if it.split == split)
                return ((it, it.label) for it in ours if it.label is not None)

            if self.form == "coco":
                write_coco(folder / name / "_annotations.coco.json", labelled, self)
            elif self.form == "yolo":
                self._write_yolo(folder / name / "labels", labelled)
            elif self.form == "table":
                _write_table(folder / name / "metadata.jsonl", labelled)
        if self.form == "yolo":
            self._write_yaml(folder, splits.values())

    def _folder_of(self, name: str) -> str:
        """A class's name comes from a device, so it may be a path, or clash with another."""
        if name not in self._folders:
            is_plain = _PLAIN.fullmatch(name) and not _RESERVED.fullmatch(name)
            key = unicodedata.normalize("NFKC", name).casefold()
            if is_plain and len(name.encode()) <= MAX_NAME_BYTES and key not in self._taken:
                self._folders[name] = name
                self._taken.add(key)
            else:
                words = "-".join(re.findall(r"[A-Za-z0-9]+", name))[:40]
                self._folders[name] = f"{words or 'class'}~{digest_of(name.encode())[:8]}"
        return self._folders[name]

    def _write_yolo(self, folder: Path, labelled: Labelled) -> None:
        folder.mkdir(exist_ok=True)
        for entry, label in labelled():
            lines = (f"{self.classes[it.label]} {self._yolo_values(it, entry)}\n" for it in label)
            (folder / f"{entry.id}.txt").write_text("".join(lines))

    def _yolo_values(self, item: Prediction, entry: Entry) -> str:
        width, height = entry.width or 1, entry.height or 1
        x1, y1, x2, y2 = box_of(item)
        points = [((x1 + x2) / 2, (y1 + y2) / 2), (x2 - x1, y2 - y1)]
        points = list(item.corners or ()) if self._model.place == "corners" else points
        values = [it for x, y in points for it in (x / width, y / height)]
        for x, y, score in item.keypoints or () if self._model.place == "keypoints" else ():
            values += [x / width, y / height, 2] if score > 0 else [0, 0, 0]
        return " ".join(f"{round(it, 6):g}" for it in values)

    def _write_yaml(self, folder: Path, splits: Iterable[str]) -> None:
        lines = [f"{it}: {it}/images" for it in splits]
        if points := keypoint_count(it.label or () for it in read_index(folder)):
            lines.append(f"kpt_shape: [{points}, 3]")
        lines += ["names:", *(f"  {n}: {_as_yaml(it)}" for n, it in enumerate(self.names))]
        (folder / YOLO_FILE).write_text("\n".join(lines) + "\n", "utf-8")


def write_coco(path: Path, labelled: Labelled, layout: Layout, **info: Any) -> None:
    """Its ids count from 1, as CVAT needs."""
    points = [str(it + 1) for it in range(keypoint_count(label for _, label in labelled()))]
    skeleton = {"keypoints": points, "skeleton": []} if points else {}
    categories = ({"id": n, "name": it, **skeleton} for n, it in enumerate(layout.names, 1))
    images = (
        {"id": n, "file_name": Path(it.file).name, "width": it.width, "height": it.height}
        | ({"hidden": it.limits} if it.limits else {})
        for n, (it, _) in enumerate(labelled(), 1)
    )
    items = ((n, it) for n, (_, label) in enumerate(labelled(), 1) for it in label)
    annotations = (
        {"id": n, "image_id": image, "category_id": layout.classes[it.label] + 1, **_coco_shape(it)}
        for n, (image, it) in enumerate(items, 1)
    )
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"info": {json.dumps(info)}, "licenses": []')
        for key, rows in (
            ("categories", categories),
            ("images", images),
            ("annotations", annotations),
        ):
            file.write(f',\n"{key}": ')
            write_list(file, rows)
        file.write("}\n")


def write_list(file: TextIO, rows: Iterable[object]) -> None:
    file.write("[")
    file.writelines(f"{',' * bool(at)}\n{json.dumps(it)}" for at, it in enumerate(rows))
    file.write("\n]")


def keypoint_count(labels: Iterable[Predictions]) -> int:
    return max((len(it.keypoints or ()) for label in labels for it in label), default=0)


def box_of(item: Prediction) -> tuple[float, float, float, float]:
    if item.box or item.mask is None:
        return item.box or (0, 0, 0, 0)
    return masks.bounds(item.mask) or (0, 0, 0, 0)


def _coco_shape(item: Prediction) -> dict[str, object]:
    x1, y1, x2, y2 = box_of(item)
    shape: dict[str, object] = {
        "bbox": [round(it, 2) for it in (x1, y1, x2 - x1, y2 - y1)],
        "area": masks.area(item.mask) if item.mask else round((x2 - x1) * (y2 - y1), 2),
        "iscrowd": 0,
        "segmentation": [[it for point in item.corners for it in point]] if item.corners else [],
    }
    if item.mask:
        shape["segmentation"] = {"size": item.mask.size, "counts": item.mask.counts}
    if item.keypoints:
        points = [(x, y, 2) if score > 0 else (0, 0, 0) for x, y, score in item.keypoints]
        shape["keypoints"] = [it for point in points for it in point]
        shape["num_keypoints"] = sum(it[2] > 0 for it in points)
    return shape


def _write_table(path: Path, labelled: Labelled) -> None:
    with path.open("w", encoding="utf-8") as file:
        for entry, label in labelled():
            values = label[0].values if label else None
            row = {
                "file_name": Path(entry.file).name,
                "label": values or [it.label for it in label],
            }
            file.write(json.dumps(row) + "\n")


def _as_yaml(name: str) -> str:
    escaped = (it if it.isprintable() and it not in '"\\' else f"\\U{ord(it):08x}" for it in name)
    return f'"{"".join(escaped)}"'


def _form_for(model: Model, asked: str | None) -> str:
    suited = ["folders", "table"] if model.task.is_one_class else ["table"]
    if model.place:
        suited = ["coco"] if model.place == "mask" else ["coco", "yolo"]
    form = (asked or suited[0]).strip().lower()
    if form == "yolo" and "folders" in suited:  # That is how YOLO takes classes.
        return "folders"
    if form not in suited:
        raise InputError(
            f"The labels of {model.name} cannot be written as {asked!r}. Use {' or '.join(suited)}."
        )
    return form
