"""A .npz file with one row for each sample: `inputs`, or an array for each input, and `labels`."""

import shutil
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.data.files import check_count
from edgefleet_builder.data.samples import Dataset, Label, Sample, as_label
from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_targets.inputs.arrays import Arrays

MAX_GIB = 16
TARGETS = ("y", "Y", "target", "targets")


def read_arrays(path: Path, scratch: Path, *, values: bool = False) -> Dataset:
    """With `values`, the labels are quantities, and may be named as scikit-learn's users do."""
    try:
        files = {"inputs": path} if path.suffix.lower() == ".npy" else _unpack(path, scratch)
        if values and len(files) > 1 and "labels" not in files:
            files = {"labels" if name in TARGETS else name: it for name, it in files.items()}
        counts = {name: len(_open(file)) for name, file in files.items()}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{path} is damaged, or holds more than arrays: {error}") from error
    if len(set(counts.values())) != 1 or not counts.keys() - {"labels"}:
        raise InputError(
            f"{path} should hold `inputs`, and `labels` if you have them, with a row for each "
            f"sample. Its arrays have the rows {counts}."
        )
    count = max(counts.values())
    check_count(count, path)
    labels: list[Label | None] = [None] * count
    if "labels" in files and values:
        labels = [as_label(row.ravel().tolist()) for row in np.array(_open(files.pop("labels")))]
    elif "labels" in files:
        labels = _labels(_open(files.pop("labels")), path)
    return Dataset(
        path, [Sample(f"{path}#{i}", partial(_row, files, i), labels[i]) for i in range(count)]
    )


def _unpack(path: Path, scratch: Path) -> dict[str, Path]:
    """Unpacks an archive's array, because NumPy can map only a plain file into memory."""
    scratch.mkdir(parents=True, exist_ok=True)
    files = {}
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_GIB * 2**30:
            raise TooLargeError(f"{path} unpacks to more than {MAX_GIB} GiB. Use fewer samples.")
        for number, name in enumerate(archive.namelist()):
            file = files[name.removesuffix(".npy")] = scratch / f"{number}.npy"
            with archive.open(name) as packed, file.open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
    return files


def _open(file: Path) -> NDArray[Any]:
    array: NDArray[Any] = np.load(file, mmap_mode="r")
    return array


def _row(files: dict[str, Path], index: int) -> Arrays:
    # Mapped anew each time, so that pages once read do not stay in memory.
    row = {name: np.array(_open(file)[index]) for name, file in files.items()}
    return row if len(row) > 1 else row.popitem()[1]


def _labels(array: NDArray[Any], path: Path) -> list[Label | None]:
    if array.ndim == 2 and array.shape[1] > 1 and array.dtype.kind in "biuf":
        if np.isin(array, (0, 1)).all():  # One-hot, or multi-hot.
            return [as_label(np.flatnonzero(row).tolist()) for row in array]
        if ((array == array.max(axis=1, keepdims=True)).sum(axis=1) != 1).any():
            raise InputError(f"The labels in {path} should be rows of 0 and 1, or class numbers.")
        array = array.argmax(axis=1)
    if array.size != len(array):
        raise InputError(f"The labels in {path} should be one class for each sample.")
    if array.dtype.kind == "b":
        array = array.astype(int)
    if array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8", "replace")
    return [str(label) for label in array.astype(str).ravel()]
