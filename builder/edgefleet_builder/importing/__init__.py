"""Turns the source that a spec names into a model that the builder can read.

an address or a path -> files on this machine -> the one model among them -> ONNX or TFLite
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from edgefleet_builder.data.files import read_document
from edgefleet_builder.data.labels import labels_in_text, names_in
from edgefleet_builder.importing.adapting import open_adapted
from edgefleet_builder.importing.config import (
    check_checkpoint,
    folder_with_config,
    is_whisper,
    read_config,
    writes_text,
)
from edgefleet_builder.importing.export import export
from edgefleet_builder.importing.kinds import READ_DIRECTLY, find_model
from edgefleet_builder.importing.remote import fetch, is_remote
from edgefleet_builder.progress import Progress
from edgefleet_builder.source import ModelConfig, Source, open_source
from edgefleet_builder.spec import locate
from edgefleet_common.errors import InputError


class Found(NamedTuple):
    kind: str
    path: Path
    root: Path | None  # The folder with its configuration.
    location: str
    revision: str | None

    @property
    def is_language_model(self) -> bool:
        return self.kind == "gguf" or (self.kind == "transformers" and writes_text(self.path))

    @property
    def is_transcriber(self) -> bool:
        return self.kind == "transformers" and is_whisper(self.path)


def find_source(written: str, folder: Path, progress: Progress) -> Found:
    """Fetches a source if need be, and finds the one model among its files."""
    written, revision = written.strip(), None
    root: Path | None
    if written.lower().startswith(("http://", "https://")):
        raise InputError(f"{written} is a link. Download it, or write hf://OWNER/REPO for the hub.")
    if is_remote(written):
        progress.say(f"fetching {written}")
        root, path, revision = fetch(written)
        location = written
    else:
        path = locate(written, folder, "the source model").absolute()
        root, location = path if path.is_dir() else folder_with_config(path), path.name
    return Found(*find_model(path), root, location, revision)


def import_source(
    written: str,
    folder: Path,
    progress: Progress,
    *,
    size: tuple[int, int] | None = None,
    allow_pickle: bool = False,
    raw: bool = False,
) -> Source:
    """Fetches, exports and opens a source. `size` is the picture's, if an exporter needs it.

    With `raw`, callers give the model's tensors themselves, so it keeps all of its inputs.
    """
    found = find_source(written, folder, progress)
    kind, path, root, location, revision = found
    if found.is_language_model:
        raise InputError(
            f'{location} is a language model. It runs alone, with task = "generation".'
        )
    if found.is_transcriber:
        raise InputError(f'{location} is Whisper. It runs alone, with task = "transcription".')
    config = read_config(root or (path if path.is_dir() else None), path)
    if kind == "transformers":
        check_checkpoint(path, location)
    if kind in READ_DIRECTLY:
        source = open_adapted(path, raw=raw) if kind == "onnx" else open_source(path)
    else:
        source = export(kind, path, size or config.input.get("size"), allow_pickle, progress)
        if (listed := source.path.with_name("labels.json")).is_file():
            config = replace(config, labels=config.labels or names_in(read_document(listed)))
    origin = msgspec.structs.replace(source.origin, location=location, revision=revision)
    config = _with_tflite_metadata(config, source) if kind == "tflite" else config
    return replace(source, origin=origin, config=_with_tokenizer(config, source))


def _with_tflite_metadata(config: ModelConfig, source: Source) -> ModelConfig:
    """Adds the labels and normalisation in the TFLite file to the configuration.

    TFLite's own libraries stretch a picture, and give a uint8 input the pixels as they are.
    """
    from edgefleet_builder.formats.tflite_metadata import read_metadata

    metadata = read_metadata(source.path)
    config = replace(config, sample_rate=metadata.sample_rate)
    if metadata.labels.strip() and not config.labels:
        where = f"The labels in {source.path.name}"
        config = replace(config, labels=labels_in_text(metadata.labels, where))
    if not metadata.mean or config.has_scaling:
        return config
    scaling: dict[str, object] = {"range": [0, 255]}
    if source.inputs[0].dtype != "uint8":
        scaling |= {"mean": list(metadata.mean), "std": list(metadata.std)}
    return replace(config, input={"resize": "stretch"} | config.input, scaling=scaling)


def _with_tokenizer(config: ModelConfig, source: Source) -> ModelConfig:
    """Prefers the tokenizer beside the model, where an exporter writes it as tokenizer.json."""
    beside = source.path.with_name("tokenizer.json")
    return replace(config, tokenizer=beside) if beside.is_file() else config
