"""Label Studio's own exports: JSON, JSON-MIN and CSV."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgefleet_builder.data.files import is_sample, plain_heading
from edgefleet_builder.data.paths import FileFinder
from edgefleet_builder.data.samples import Box, Dataset, Label, as_label, file_sample, rotated
from edgefleet_common.errors import InputError

BOOKKEEPING = {
    *("id", "annotator", "annotationid", "createdat", "updatedat", "leadtime", "agreement"),
    "history",
}
USUAL_CONTROLS = ("choice", "choices", "label", "labels", "class", "sentiment")
SHAPES = ("rectanglelabels", "polygonlabels", "labels")

Fields = dict[str, Any]


@dataclass(frozen=True)
class Task:
    where: str
    data: Fields
    label: Label | None = None
    boxes: tuple[Box, ...] | None = None


def is_export(header: Sequence[str]) -> bool:
    return {"annotationid", "annotator"} <= set(map(plain_heading, header))


def records_in(header: list[str], rows: Iterable[tuple[int, list[str]]]) -> list[Fields]:
    """Turns the CSV export's rows into records of JSON-MIN. Its cells hold JSON."""

    def value(cell: str) -> Any:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell) if cell.startswith(("[{", '{"', '["')) else cell
        return cell

    return [dict(zip(header, map(value, cells), strict=False)) for _, cells in rows]


def read_pictures(path: Path, document: Any, roots: Sequence[Path], *, labelled: bool) -> Dataset:
    finder, samples = FileFinder(roots), []
    for task in read_tasks(path, document, labelled=labelled):
        if (name := next(filter(_is_picture, task.data.values()), None)) is None:
            raise InputError(f"{task.where} names no picture.")
        file = finder.find(name, f"{task.where} (see `images` under [data])")
        samples.append(file_sample(file, task.label, task.boxes))
    return Dataset(path, samples)


def read_tasks(
    path: Path, document: Any, *, labelled: bool, inputs: Sequence[str] = ()
) -> list[Task]:
    """Reads the tasks that somebody has annotated, or all if nobody has.

    `inputs` are the keys that hold no label.
    """
    if not isinstance(document, list) or not all(isinstance(it, dict) for it in document):
        raise InputError(f"{path} is not an export of Label Studio, which is a list of tasks.")
    tasks, annotated = {}, {}
    for number, record in enumerate(document, 1):
        where, key = f"{path}, task {record.get('id', number)}", str(record.get("id", f"#{number}"))
        is_whole = isinstance(record.get("data"), dict)
        data = record["data"] if is_whole else record
        tasks[key] = Task(where, data)
        try:
            values = None
            if labelled:
                values = _whole_values(record) if is_whole else _brief_values(record, inputs, where)
            if values is not None:
                annotated[key] = _task(where, data, values)
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(f"{where} is not as Label Studio writes it: {error!r}.") from error
    return list((annotated or tasks).values())


def _whole_values(task: Fields) -> list[Fields] | None:
    """Returns the values of the annotation marked as the ground truth, or else of the last."""
    made = task.get("annotations") or task.get("completions") or []
    if not (kept := [it for it in made if not it.get("was_cancelled")]):
        return None
    chosen = max(reversed(kept), key=lambda it: bool(it.get("ground_truth")))
    results = [it for it in chosen["result"] if "value" in it]
    regions: dict[object, Fields] = {}  # A shape and its label may be two results with one id.
    for place, it in enumerate(results):
        regions.setdefault(it.get("id", place), {}).update(it, **it["value"])
    return list(regions.values())


def _brief_values(record: Fields, inputs: Sequence[str], where: str) -> list[Fields] | None:
    """Returns the answers from JSON-MIN, which puts them beside a task's data."""
    others = {
        plain_heading(key): value
        for key, value in record.items()
        if plain_heading(key) not in {*BOOKKEEPING, *inputs}
        and value not in ("", None)
        and not _is_picture(value)
    }
    if not others:
        return [] if record.get("annotation_id") else None
    if shapes := [it for it in others.values() if isinstance(it, list) and _are_regions(it)]:
        return [region for regions in shapes for region in regions]
    usual = [others[key] for key in USUAL_CONTROLS if key in others]
    if not usual and len(others) > 1:
        raise InputError(
            f"{where} has several fields that could be its label: {', '.join(others)}. "
            "Export the project as JSON, or call the right one 'label'."
        )
    value = (usual or [*others.values()])[0]
    if isinstance(value, dict):
        return [value]
    return [{"choices": value if isinstance(value, list) else [value]}]


def _are_regions(values: list[Any]) -> bool:
    return bool(values) and all(isinstance(it, dict) for it in values)


def _task(where: str, data: Fields, values: list[Fields]) -> Task:
    shapes = [it for it in values if "points" in it or {"x", "width", "height"} <= it.keys()]
    choices = [name for it in values if it not in shapes for name in it.get("choices", ())]
    if values and not shapes and not any("choices" in it for it in values):
        raise InputError(
            f"{where} holds neither choices, rectangles nor polygons, but {', '.join(values[0])}. "
            "Export a project with those."
        )
    boxes = tuple(box for shape in shapes for box in _boxes(shape))
    return Task(where, data, as_label(choices), boxes)


def _boxes(shape: Fields) -> Iterator[Box]:
    """Reads boxes. Coordinates are percentages, and a rectangle turns about its top left corner."""
    width, height = shape.get("original_width") or 100, shape.get("original_height") or 100
    points, turn = shape.get("points"), 0
    if points is None:
        x, y, w, h = (float(shape[key]) for key in ("x", "y", "width", "height"))
        points, turn = [(x, y), (x + w, y), (x + w, y + h), (x, y + h)], shape.get("rotation") or 0
    pixels = [(x * width / 100, y * height / 100) for x, y in points]
    for name in shape[next((key for key in SHAPES if key in shape), SHAPES[0])]:
        yield Box.around(
            str(name).strip(),
            rotated(pixels, pixels[0], turn),
            (width, height),
            outlines="corners" if shape.get("points") is None else "mask",
        )


def _is_picture(value: Any) -> bool:
    return isinstance(value, str) and (is_sample(value) or is_sample(value.partition("?")[0]))
