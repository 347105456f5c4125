"""Opens an ONNX file, or a rewritten copy where its inputs or outputs are not a pipeline's."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from edgefleet_builder.cache_folder import cache_folder, prune
from edgefleet_builder.formats import file_format
from edgefleet_builder.graph import picture_inputs
from edgefleet_builder.graph.portable import load_with_weights
from edgefleet_builder.source import MAX_BYTES, Source, open_source
from edgefleet_ota.formats import digest_of, digest_of_file
from edgefleet_ota.manifest import Origin

Rewrite = Callable[[onnx.ModelProto], None]


def open_adapted(path: Path, *, raw: bool) -> Source:
    rewrite = _rewrite_for(path, raw=raw)
    if rewrite is None:
        return open_source(path)
    file_format(path).describe(path)  # It refuses weights that lie outside the model's folder.
    rewrite(model := load_with_weights(path))
    content = model.SerializeToString()
    entry = cache_folder() / "exports" / digest_of(content)
    entry.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=entry, delete=False) as file:
        file.write(content)
    copy = Path(file.name).replace(entry / "model.onnx")
    prune(entry.parent)
    origin = Origin(location=path.name, kind="onnx", sha256=digest_of_file(path))
    return replace(open_source(copy), origin=origin)


def _rewrite_for(path: Path, *, raw: bool) -> Rewrite | None:
    if path.stat().st_size > MAX_BYTES:
        return None
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:  # Opening it says so.
        return None
    if not raw and picture_inputs.has_side_inputs(model):
        return picture_inputs.fill_side_inputs
    return None
