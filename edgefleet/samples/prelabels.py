"""Writes the predictions for unlabelled samples, as Label Studio and CVAT import them.

Each file says that it holds predictions, so that none is ever read as labels.
"""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from msgspec.structs import replace

from edgefleet.samples.layouts import Layout, box_of, write_coco, write_list
from edgefleet.samples.model import Model
from edgefleet_ota.sample_index import PRELABEL_MARK, PRELABELS, Entry, read_index
from edgefleet_targets.tasks import Prediction, Predictions, masks

_STUDIO_INPUTS = {"pictures": "Image", "sound": "Audio", "text": "Text"}
_STUDIO_CONTROLS = {None: "Choices", "box": "RectangleLabels", "corners": "RectangleLabels"}
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class Prelabels:
    def __init__(self, model: Model, layout: Layout, folder: Path) -> None:
        self._model, self._layout, self._top = model, layout, folder
        self._folder = folder / PRELABELS

    def write(self) -> None:
        model = self._model
        if not model.task.has_classes or model.input_kind not in _STUDIO_INPUTS:
            return
        if next(self._unlabelled(), None) is None:
            return
        self._folder.mkdir()
        if model.place in _STUDIO_CONTROLS:
            self._write_studio()
        if model.input_kind != "pictures":
            return
        if model.place == "keypoints":
            path = self._folder / "cvat-keypoints.json"
            write_coco(path, self._unlabelled, self._layout, **{PRELABEL_MARK: True})
        else:
            self._write_cvat()
            labels = [{"name": _text(it), "attributes": []} for it in self._layout.classes]
            (self._folder / "cvat-labels.json").write_text(json.dumps(labels, indent=1))

    def _unlabelled(self) -> Iterator[tuple[Entry, Predictions]]:
        for entry in read_index(self._top):
            if entry.label is None:
                yield entry, self._model.prelabel(entry)

    def _write_studio(self) -> None:
        model = self._model
        kind, control = _STUDIO_INPUTS[model.input_kind], _STUDIO_CONTROLS[model.place]
        view, name = Element("View"), kind.lower()
        SubElement(view, kind, name=name, value=f"${name}")
        choice = (
            {} if model.place else {"choice": "single" if model.task.is_one_class else "multiple"}
        )
        options = SubElement(view, control, choice, name="label", toName=name)
        for label in self._layout.classes:
            SubElement(options, "Label" if model.place else "Choice", value=_text(label))
        (self._folder / "label-studio.xml").write_text(tostring(view, "unicode"), "utf-8")
        with (self._folder / "label-studio.json").open("w", encoding="utf-8") as file:
            write_list(file, (self._studio_task(name, *it) for it in self._unlabelled()))

    def _studio_task(self, name: str, entry: Entry, found: Predictions) -> dict[str, Any]:
        data = {name: f"/data/local-files/?d={entry.file}"}
        if name == "text":
            data = {
                name: (self._top / entry.file).read_text("utf-8", "replace"),
                "sample": entry.id,
            }
        results: list[dict[str, Any]] = [
            _studio_box(entry, it) for it in found if self._model.place
        ]
        if found and not self._model.place:
            results = [{"type": "choices", "value": {"choices": [it.label for it in found]}}]
        prediction = {
            "model_version": f"{self._model.name}:{entry.version}",
            "score": min((it.score for it in found), default=0),
            "result": [
                {"id": f"r{at}", "from_name": "label", "to_name": name, **it}
                for at, it in enumerate(results)
            ],
        }
        return {"data": data, "predictions": [prediction]}

    def _write_cvat(self) -> None:
        with (self._folder / "cvat.xml").open("w", encoding="utf-8") as file:
            file.write('<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n')
            file.write(f"<version>1.1</version>\n<meta><{PRELABEL_MARK}/></meta>\n")
            for number, (entry, found) in enumerate(self._unlabelled()):
                size = {"width": str(entry.width), "height": str(entry.height)}
                image = Element("image", size, id=str(number), name=Path(entry.file).name)
                for item in found:
                    if shape := _cvat_shape(item, entry, self._model.place):
                        values = {key: str(it) for key, it in shape[1].items()}
                        SubElement(image, shape[0], values, label=_text(item.label), source="auto")
                file.write(tostring(image, "unicode") + "\n")
            file.write("</annotations>\n")


def _turned(item: Prediction) -> tuple[complex, complex, float]:
    """A box's first corner, its width and height, and its clockwise turn about that corner."""
    if not item.corners or len(item.corners) != 4:
        x1, y1, x2, y2 = box_of(item)
        return complex(x1, y1), complex(x2 - x1, y2 - y1), 0
    first, second, _, last = (complex(*it) for it in item.corners)
    along, down = second - first, last - first
    if (along.conjugate() * down).imag < 0:
        along, down = down, along
    return first, complex(abs(along), abs(down)), math.atan2(along.imag, along.real) % math.tau


def _studio_box(entry: Entry, item: Prediction) -> dict[str, Any]:
    (corner, size, turn), across, down = _turned(item), entry.width or 1, entry.height or 1
    value = {
        "x": 100 * corner.real / across,
        "y": 100 * corner.imag / down,
        "width": 100 * size.real / across,
        "height": 100 * size.imag / down,
        "rotation": math.degrees(turn),
        "rectanglelabels": [item.label],
    }
    whole = {"original_width": across, "original_height": down, "image_rotation": 0}
    return {"type": "rectanglelabels", **whole, "score": item.score, "value": value}


def _cvat_shape(
    item: Prediction, entry: Entry, place: str | None
) -> tuple[str, dict[str, object]] | None:
    if place is None:
        return "tag", {}
    if place == "mask":
        return _cvat_mask(item, entry)
    corner, size, turn = _turned(item)
    centre = corner + size / 2 * complex(math.cos(turn), math.sin(turn))  # CVAT turns about it.
    low, high = centre - size / 2, centre + size / 2
    sides = {"xtl": low.real, "ytl": low.imag, "xbr": high.real, "ybr": high.imag}
    sides["rotation"] = math.degrees(turn)
    return "box", {key: round(it, 2) for key, it in sides.items()} | {"occluded": 0, "z_order": 0}


def _cvat_mask(item: Prediction, entry: Entry) -> tuple[str, dict[str, object]] | None:
    """CVAT's runs go along the rows of the mask's own box."""
    mask = item.mask
    if mask is None or mask.size != (entry.height, entry.width):
        return None
    left, top, right, bottom = map(int, box_of(replace(item, box=None)))
    pixels = masks.sampled(mask, np.arange(top, bottom), np.arange(left, right)).ravel()
    changes = np.flatnonzero(np.diff(pixels, prepend=False))
    runs = np.diff(changes, prepend=0, append=len(pixels))
    box = {"left": left, "top": top, "width": right - left, "height": bottom - top}
    return "mask", {"rle": ", ".join(map(str, runs)), **box, "occluded": 0, "z_order": 0}


def _text(name: str) -> str:
    return _NOT_XML.sub("\N{REPLACEMENT CHARACTER}", name)
