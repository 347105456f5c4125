"""Opens an ONNX file, or a rewritten copy where its inputs or outputs are not a pipeline's."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from edgefleet_builder.cache_folder import cache_folder, prune
from edgefleet_builder.formats import file_format
from edgefleet_builder.graph import classical, picture_inputs
from edgefleet_builder.graph.portable import load_with_weights
from edgefleet_builder.graph.rewrites import to_fp32
from edgefleet_builder.source import MAX_BYTES, Source, open_source
from edgefleet_common.errors import InputError
from edgefleet_ota.formats import digest_of, digest_of_file
from edgefleet_ota.manifest import Origin

Rewrite = Callable[[onnx.ModelProto], None]


def open_adapted(path: Path, *, raw: bool) -> Source:
    graph = _without_weights(path)
    rewrites: list[Rewrite] = []
    if graph and not raw and picture_inputs.has_side_inputs(graph):
        rewrites.append(picture_inputs.fill_side_inputs)
    if graph and classical.has_label_outputs(graph):
        rewrites.append(classical.keep_only_scores)
    try:
        return _open_rewritten(path, rewrites)
    except InputError:
        if not (graph and classical.has_doubles(graph)):
            raise
    # skl2onnx writes trees and SVMs for doubles, which ONNX Runtime has only for floats.
    return _open_rewritten(path, [*rewrites, lambda it: to_fp32(it.graph, onnx.TensorProto.DOUBLE)])


def _open_rewritten(path: Path, rewrites: Sequence[Rewrite]) -> Source:
    if not rewrites:
        return open_source(path)
    file_format(path).describe(path)  # It refuses weights that lie outside the model's folder.
    model = load_with_weights(path)
    for rewrite in rewrites:
        rewrite(model)
    content = model.SerializeToString()
    entry = cache_folder() / "exports" / digest_of(content)
    entry.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=entry, delete=False) as file:
        file.write(content)
    copy = Path(file.name).replace(entry / "model.onnx")
    prune(entry.parent)
    origin = Origin(location=path.name, kind="onnx", sha256=digest_of_file(path))
    return replace(open_source(copy), origin=origin)


def _without_weights(path: Path) -> onnx.ModelProto | None:
    if path.stat().st_size > MAX_BYTES:
        return None
    try:
        return onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:  # Opening it says so.
        return None
