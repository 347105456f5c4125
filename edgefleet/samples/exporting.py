"""Writes a model's samples into a folder, for training, for labelling and for `[data]`.

A repeat brings the folder up to date. It downloads only what is missing, and drops what was erased.
"""

import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from edgefleet.client import Client
from edgefleet.client.http import Document
from edgefleet.samples.cache import write_whole
from edgefleet.samples.layouts import YOLO_FILE, Layout
from edgefleet.samples.model import ErasedError, Model
from edgefleet.samples.prelabels import Prelabels
from edgefleet_common.durable import AnyPath, write_durably
from edgefleet_common.errors import InputError
from edgefleet_ota.formats import digest_of_file
from edgefleet_ota.sample_index import (
    INDEX,
    PRELABELS,
    SAMPLE_FILE,
    SPLIT_FOLDERS,
    SUMMARY,
    UNLABELLED,
    Entry,
    Summary,
    layout_of,
    read_summary,
    walk,
)

SET_ASIDE = ".earlier"


class _Text(msgspec.Struct):
    text: str


def export_samples(
    client: Client,
    model: str,
    out: AnyPath,
    *,
    form: str | None = None,
    progress: Callable[[int], None] = lambda done: None,
    **wanted: Any,
) -> Document:
    """Exports the samples that `wanted` names, as for `Client.each_sample`.

    `form` is folders, table, coco or yolo. By default it is the first that suits the task.
    """
    folder, source = Path(out), Model.of(client, model)
    layout, counts = Layout(source, form), Counter[str]()
    _check_folder(folder, model)
    client.samples(model, most=1, **wanted)  # So that a refusal leaves the folder as it is.
    write_durably(folder / SUMMARY, msgspec.json.encode(Summary(model=model)))
    _set_aside(folder)
    with (folder / INDEX).open("wb") as index:
        for listed in map(source.with_whole_label, source.entries(export=True, **wanted)):
            if listed.state == "rejected" and wanted.get("state") != "rejected":
                continue
            entry = replace(listed, file=layout.place(listed))
            with suppress(ErasedError):
                counts["downloaded"] += _bring(source, entry, folder)
                index.write(msgspec.json.encode(entry) + b"\n")
                counts.update(["samples", UNLABELLED if entry.label is None else entry.split])
                counts.update(hidden=bool(entry.limits), partly_labelled=bool(entry.present))
                progress(counts["samples"])
    shutil.rmtree(folder / SET_ASIDE)
    layout.write(folder)
    Prelabels(source, layout, folder).write()
    summary = Summary(model=model, layout=layout_of(folder), folders=layout.renamed)
    write_durably(folder / SUMMARY, msgspec.json.encode(summary))
    keys = ("samples", *SPLIT_FOLDERS, UNLABELLED, "partly_labelled", "hidden", "downloaded")
    return {"model": model, "folder": str(folder), "format": layout.form} | {
        key: int(counts[key]) for key in keys
    }


def _check_folder(folder: Path, model: str) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a new folder.")
    summary = read_summary(folder)
    is_empty = all(it.name.startswith(".") for it in folder.iterdir())
    if not is_empty and (summary is None or summary.model != model):
        raise InputError(
            f"{folder} holds something else than an export of {model}. Give a new folder."
        )
    if not is_empty and summary and summary.layout not in (None, layout_of(folder)):
        raise InputError(
            f"{folder} has been edited since its export, and that would be lost. Keep its labels "
            f"with `edgefleet sample import {model} {folder}`, and export to a new folder."
        )


def _set_aside(folder: Path) -> None:
    """Moves an earlier export's samples to one place, from which those still wanted are taken."""
    (aside := folder / SET_ASIDE).mkdir(exist_ok=True)
    for top in (*SPLIT_FOLDERS.values(), UNLABELLED, PRELABELS):
        for path in walk(folder / top):
            if SAMPLE_FILE.fullmatch(path.name):
                path.replace(aside / path.name)
        if (folder / top).exists():
            shutil.rmtree(folder / top)
    (folder / YOLO_FILE).unlink(missing_ok=True)


def _bring(model: Model, entry: Entry, folder: Path) -> bool:
    """Puts a sample's file in its place, and says whether it had to be downloaded."""
    path = folder / entry.file
    earlier = folder / SET_ASIDE / path.name
    if earlier.is_file() and digest_of_file(earlier) == entry.sha256:
        path.parent.mkdir(parents=True, exist_ok=True)
        earlier.replace(path)
        return False
    data = model.download(entry)
    if entry.input_kind == "text":
        with suppress(msgspec.MsgspecError, UnicodeError):
            data = msgspec.json.decode(data, type=_Text).text.encode()
    write_whole(path, data)
    return True
