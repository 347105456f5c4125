"""Reads calibration and evaluation data, in each form in which people keep it."""

from pathlib import Path

from builder.data import arrays, coco, table, texts, yolo
from builder.data.files import check_count, sample_files
from builder.data.samples import Dataset, file_sample
from builder.spec import Spec, locate
from builder.tasks import build_task
from device_targets.errors import InputError


def read_dataset(
    spec: Spec, folder: Path, role: str, scratch: Path, *, text: bool = False
) -> Dataset | None:
    """`role` is calibration or evaluation."""
    written = getattr(spec.data, role)
    if written is None:
        return None
    path = locate(written, folder, f"the {role} data")
    truth = build_task(spec.task).truth
    if text:
        return texts.read_texts(path, labelled=role == "evaluation" and bool(truth))
    dataset = _read_form(spec, path, folder, role, scratch)
    if not dataset.samples:
        raise InputError(f"The {role} data, {path}, holds no pictures or arrays.")
    check_count(len(dataset.samples), path)
    return dataset


def _read_form(spec: Spec, path: Path, folder: Path, role: str, scratch: Path) -> Dataset:
    images = locate(spec.data.images, folder, "the images") if spec.data.images else None
    boxed = build_task(spec.task).truth == "boxes"
    match "folder" if path.is_dir() else path.suffix.lower():
        case "folder" if boxed:
            return yolo.read_folder(path, role)
        case "folder":
            return _read_folder(path, role)
        case ".yaml" | ".yml":
            return yolo.read_yaml(path, role)
        case ".txt" if boxed:
            return yolo.read_list(path)
        case ".csv" | ".tsv" | ".txt":
            return table.read_table(path, list(filter(None, (path.parent, images, folder))))
        case ".json":
            return coco.read_coco(path, images)
        case ".npz" | ".npy":
            return arrays.read_arrays(path, scratch / role)
        case _:
            raise InputError(
                f"{path} is not a form of data that can be read. "
                "Use a folder, or a .csv, COCO .json, YOLO .yaml or .npz file."
            )


def _read_folder(folder: Path, role: str) -> Dataset:
    """With several folders inside, each is a class."""
    files = sample_files(folder)
    classes = {file.relative_to(folder).parts[0] for file in files if file.parent != folder}
    if len(classes) < 2 or role == "calibration":
        return Dataset(folder, [file_sample(file) for file in files])
    if loose := [file for file in files if file.parent == folder]:
        raise InputError(f"{loose[0]} lies outside the class folders. Move it into one, or away.")
    return Dataset(folder, [file_sample(f, f.relative_to(folder).parts[0]) for f in files])
