"""Finds a model's kind from the names of its files."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from edgefleet_common.errors import InputError

READ_DIRECTLY = ("onnx", "tflite")
BY_SUFFIX = {
    ".onnx": "onnx",
    ".tflite": "tflite",
    ".gguf": "gguf",
    ".pt2": "pytorch",
    ".keras": "keras",
    ".h5": "keras",
    ".jax": "jax",
    ".pt": "ultralytics",
}
# With these files, the model is the whole folder.
BY_NAME = {
    "model.safetensors": "transformers",
    "model.safetensors.index.json": "transformers",
    "saved_model.pb": "savedmodel",
}
FILES_OF = {  # Patterns for the parts of those that are folders.
    "transformers": ("*.safetensors", "*.json", "vocab.txt", "merges.txt", "*.model", "*.jinja"),
    "savedmodel": ("saved_model.pb", "variables/*", "assets/*"),
}
MAX_DEPTH = 4
SHOWN = 8
ADVICE = (
    "Give a .onnx, .tflite, .gguf, .pt2, .keras, .h5, .jax or Ultralytics .pt file, or a folder "
    "that holds a SavedModel or a Transformers checkpoint in safetensors."
)


def find_model(path: Path) -> tuple[str, Path]:
    """Returns the model's kind, and its file or folder."""
    if path.is_dir():
        path /= choose_file(names_in_folder(path), str(path))
    if path.name in BY_NAME:
        return BY_NAME[path.name], path.parent
    if path.suffix.lower() not in BY_SUFFIX:
        raise InputError(f"{path.name} is not a kind of model that can be read. {ADVICE}")
    return BY_SUFFIX[path.suffix.lower()], path


def names_in_folder(folder: Path) -> list[str]:
    """Lists the files in a folder and below it, the shallowest first."""
    levels = (sorted(folder.glob("/".join(["[!.]*"] * n))) for n in range(1, MAX_DEPTH + 1))
    return [str(it.relative_to(folder)) for level in levels for it in level if it.is_file()]


def choose_file(names: Sequence[str], where: str) -> str:
    """Chooses the model among a folder's files.

    A checkpoint comes before the exports that often lie beside it, and `model.onnx` before others.
    """
    paths = list(map(PurePosixPath, names))
    for found in (
        _shallowest([it for it in paths if it.name in BY_NAME]),
        _shallowest([it for it in paths if it.name == "model.onnx"]),
        [it for it in paths if it.suffix.lower() in BY_SUFFIX],
    ):
        if len(found) > 1:
            listed = ", ".join(map(str, found[:SHOWN]))
            raise InputError(f"{where} holds several models, such as {listed}. Name one.")
        if found:
            return str(found[0])
    raise InputError(f"{where} holds no model that can be read. {ADVICE}")


def _shallowest(paths: list[PurePosixPath]) -> list[PurePosixPath]:
    least = min((len(it.parts) for it in paths), default=0)
    return [it for it in paths if len(it.parts) == least]
