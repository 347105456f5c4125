"""From what a spec names as its source to a model that the builder reads.

an address or a path -> files on this machine -> the one model among them -> ONNX or TFLite
"""

from dataclasses import replace
from pathlib import Path

import msgspec

from edgefleet_builder.data.labels import labels_in_text
from edgefleet_builder.importing.card import folder_with_card, read_card
from edgefleet_builder.importing.export import export
from edgefleet_builder.importing.kinds import AS_THEY_ARE, find_model
from edgefleet_builder.importing.remote import fetch, is_remote
from edgefleet_builder.progress import Progress
from edgefleet_builder.source import Card, Source, open_source
from edgefleet_builder.spec import locate
from edgefleet_common.errors import InputError


def import_source(
    written: str,
    folder: Path,
    progress: Progress,
    *,
    size: tuple[int, int] | None = None,
    allow_pickle: bool = False,
) -> Source:
    """`size` is a picture's, for an exporter that must be told."""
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
        root, location = path if path.is_dir() else folder_with_card(path), path.name
    kind, path = find_model(path)
    card = read_card(root or (path if path.is_dir() else None), path)
    if kind in AS_THEY_ARE:
        source = open_source(path)
    else:
        source = export(kind, path, size or card.input.get("size"), allow_pickle, progress)
    origin = msgspec.structs.replace(source.origin, location=location, revision=revision)
    card = _with_packed(card, source) if kind == "tflite" else card
    return replace(source, origin=origin, card=_with_tokenizer(card, source))


def _with_packed(card: Card, source: Source) -> Card:
    """TFLite's own libraries stretch a picture, and give a uint8 input the pixels as they are."""
    from edgefleet_builder.formats.tflite_metadata import read_metadata

    packed = read_metadata(source.path)
    if packed.labels.strip() and not card.labels:
        where = f"The labels in {source.path.name}"
        card = replace(card, labels=labels_in_text(packed.labels, where))
    if not packed.mean or card.states_pixels:
        return card
    scaling: dict[str, object] = {"range": [0, 255]}
    if source.inputs[0].dtype != "uint8":
        scaling |= {"mean": list(packed.mean), "std": list(packed.std)}
    return replace(card, input={"resize": "stretch"} | card.input, scaling=scaling)


def _with_tokenizer(card: Card, source: Source) -> Card:
    """One beside the model comes first: an exporter writes it there, whatever form it had."""
    beside = source.path.with_name("tokenizer.json")
    return replace(card, tokenizer=beside) if beside.is_file() else card
