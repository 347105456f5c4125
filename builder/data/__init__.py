"""Reads calibration and evaluation data, in each form in which people keep it."""

from pathlib import Path

from builder.data import arrays, coco, table, yolo
from builder.data.files import check_count, sample_files
from builder.data.samples import Dataset, file_sample
from builder.spec import Spec, locate
from device_targets.errors import InputError


def read_dataset(spec: Spec, folder: Path, role: str, scratch: Path) -> Dataset | None:
    """`role` is calibration or evaluation."""
    written = getattr(spec.data, role)
    if written is None:
        return None
    path = locate(written, folder, f"the {role} data")
    images = locate(spec.data.images, folder, "the images") if spec.data.images else None
    match "folder" if path.is_dir() else path.suffix.lower():
        case "folder" if spec.task == "detection":
            dataset = yolo.read_folder(path, role)
        case "folder":
            dataset = _read_folder(path, role)
        case ".yaml" | ".yml":
            dataset = yolo.read_yaml(path, role)
        case ".txt" if spec.task == "detection":
            dataset = yolo.read_list(path)
        case ".csv" | ".tsv" | ".txt":
            dataset = table.read_table(path, list(filter(None, (path.parent, images, folder))))
        case ".json":
            dataset = coco.read_coco(path, images)
        case ".npz" | ".npy":
            dataset = arrays.read_arrays(path, scratch / role)
        case _:
            raise InputError(
                f"{path} is not a form of data that can be read. "
                "Use a folder, or a .csv, COCO .json, YOLO .yaml or .npz file."
            )
    if not dataset.samples:
        raise InputError(f"The {role} data, {path}, holds no pictures or arrays.")
    check_count(len(dataset.samples), path)
    return dataset


def _read_folder(folder: Path, role: str) -> Dataset:
    """With several folders inside, each is a class."""
    files = sample_files(folder)
    classes = {file.relative_to(folder).parts[0] for file in files if file.parent != folder}
    if len(classes) < 2 or role == "calibration":
        return Dataset(folder, [file_sample(file) for file in files])
    if loose := [file for file in files if file.parent == folder]:
        raise InputError(f"{loose[0]} lies outside the class folders. Move it into one, or away.")
    return Dataset(folder, [file_sample(f, f.relative_to(folder).parts[0]) for f in files])
