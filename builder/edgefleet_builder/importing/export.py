"""Runs a framework's exporter, and keeps the result only if it answers as the framework does."""

import json
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.cache_folder import cache_folder, prune
from edgefleet_builder.errors import RefusedError
from edgefleet_builder.importing.frameworks import EXPORTERS, INSTALLS, environment, framework_of
from edgefleet_builder.importing.kinds import FILES_OF
from edgefleet_builder.progress import Progress
from edgefleet_builder.source import Source, open_source
from edgefleet_builder.tool_environment import run_tool
from edgefleet_common.errors import InputError, ModelError
from edgefleet_ota.formats import digest_of, digest_of_file
from edgefleet_ota.manifest import Origin
from edgefleet_targets.tensors import Tensors, relative_error

MAX_RELATIVE_ERROR = 1e-3


def export(
    kind: str, path: Path, size: tuple[int, int] | None, allow_pickle: bool, progress: Progress
) -> Source:
    if kind == "ultralytics" and not allow_pickle:
        raise InputError(
            f"{path.name} is a pickle, and loading one runs its code. If it is an Ultralytics "
            "checkpoint that you trust, add --allow-pickle. Save any other PyTorch model with "
            "torch.export.save, as a .pt2 file."
        )
    digest, framework = _digest(path, FILES_OF.get(kind, ())), framework_of(kind, path)
    options = {"size": size and list(size), "allow_pickle": allow_pickle}
    key = (kind, digest, options, INSTALLS[framework], _digest(EXPORTERS, ["*.py"]))
    entry = cache_folder() / "exports" / digest_of(json.dumps(key).encode())
    if not entry.exists():
        progress.say(f"exporting to ONNX (the first time installs {framework})")
        _run(kind, environment(framework), {"source": str(path), **options}, entry)
    entry.touch()
    prune(entry.parent)
    source = open_source(entry / "model.onnx")
    try:  # Also for one from the cache, which may have been damaged there.
        check_export(source, entry)
    except InputError:
        shutil.rmtree(entry)
        raise
    tools = json.loads((entry / "tools.json").read_bytes())
    origin = Origin(location=path.name, kind=kind, sha256=digest, exporter=tools)
    return replace(source, origin=origin, checkpoint=path)


def check_export(source: Source, folder: Path) -> None:
    """Checks that the export gives the outputs that the exporter recorded from the framework."""
    advice = "Export the model to ONNX yourself, check it, and give that file."
    examples = sorted(folder.glob("probe*.npz"))
    if not examples:
        raise InputError(f"The framework's own outputs are missing. {advice}")
    for example in map(np.load, examples):
        if len(example) != len(source.inputs) + len(source.outputs):
            raise InputError(f"The export has other inputs or outputs than the model. {advice}")
        given = {info.name: example[f"input{i}"] for i, info in enumerate(source.inputs)}
        try:
            outputs = source.runtime.infer(given)
        except ModelError as error:
            raise InputError(f"The export does not run. {error} {advice}") from error
        if list(outputs) == ["logits", "pred_boxes"]:
            outputs = _in_same_order(outputs, example["output1"])
        for index, (name, value) in enumerate(outputs.items()):
            wanted = example[f"output{index}"]
            off = relative_error(wanted, value) if wanted.shape == value.shape else 1.0
            if not off <= MAX_RELATIVE_ERROR:
                raise InputError(
                    f"The export changes the output {name!r} by {off:.1%}. Is the model in "
                    f"training mode? {advice}"
                )


def _in_same_order(outputs: Tensors, boxes: NDArray[Any]) -> Tensors:
    """Orders a DETR's queries as `boxes` are. Some rank theirs, and rounding breaks a near tie."""
    if (own := outputs["pred_boxes"]).shape != boxes.shape:
        return outputs
    apart = np.abs(boxes[:, :, None] - own[:, None]).sum(axis=3)
    nearest = (apart - 1e-4 * np.eye(boxes.shape[1])).argmin(axis=2)  # Each prefers its own place.
    return {name: np.take_along_axis(it, nearest[..., None], 1) for name, it in outputs.items()}


def _run(kind: str, python: Path, request: dict[str, object], entry: Path) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=cache_folder()) as name:
        shutil.copytree(EXPORTERS, Path(name, "exporters"))
        (made := Path(name, "made")).mkdir()
        command = [str(python), "-Esm", "exporters", kind, json.dumps(request)]
        try:
            run_tool(command, f"Cannot export {Path(str(request['source'])).name}", Path(name))
        except RefusedError as error:
            raise InputError(str(error)) from error
        if not entry.exists():  # Another build may have been quicker.
            made.rename(entry)


def _digest(path: Path, patterns: Iterable[str]) -> str:
    """Returns the digest of a file, or of a folder's files that match the patterns."""
    if path.is_file():
        return digest_of_file(path)
    files = sorted({it for pattern in patterns for it in path.glob(pattern) if it.is_file()})
    lines = (f"{digest_of_file(it)}  {it.relative_to(path)}\n" for it in files)
    return digest_of("".join(lines).encode())
