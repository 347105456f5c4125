"""Builds with `fleet:` in a spec, which the builder cannot fetch by itself."""

import heapq
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

import edgefleet_builder
from edgefleet.cli.login import connect
from edgefleet.client import Client
from edgefleet.samples import cache
from edgefleet.samples.model import Model
from edgefleet_builder.comparison import releases
from edgefleet_builder.data.field import Pin
from edgefleet_builder.progress import Step
from edgefleet_builder.report import Report
from edgefleet_common.durable import AnyPath
from edgefleet_common.errors import InputError
from edgefleet_common.toml import suggestion
from edgefleet_ota.comparison import Comparison
from edgefleet_ota.sample_index import INDEX, TRAIN, Entry

_UNLABELLED = ("embedding", "tensor")  # These are scored against their source model.
MOST = {"calibration": 1000, "evaluation": 5000}  # Samples. They are chosen by their hashes.
FILTERS = (
    "device", "site", "class", "rule", "version", "state", "split", "min_score", "max_score",
    "since", "until", "before", "sha256",
)  # fmt: skip


def build(
    spec_path: AnyPath,
    targets: Iterable[str],
    out: AnyPath,
    *,
    previous: AnyPath | None = None,
    rebuild: bool = False,
    allow_pickle: bool = False,
    mlflow: str | None = None,
    progress: Callable[[Step], None] | None = None,
    ray: str | None = None,
    place: Mapping[str, Mapping[str, str]] | None = None,
    client: Client | None = None,
) -> Report:
    """Builds a release, as `edgefleet_builder.build` does.

    `fleet:` in the spec names samples on the server of `client`, or else of the saved login.
    """
    return edgefleet_builder.build(
        spec_path,
        targets,
        out,
        previous=previous,
        rebuild=rebuild,
        allow_pickle=allow_pickle,
        mlflow=mlflow,
        progress=progress,
        ray=ray,
        place=place,
        fetch=partial(_fetch, client, progress),
    )


def compare_releases(
    spec: AnyPath,
    release: AnyPath,
    earlier: Iterable[AnyPath],
    *,
    client: Client | None = None,
    **options: Any,
) -> list[Comparison]:
    """Compares `release`, the folder that was built from `spec`, with each earlier one.

    `options` are `allow_pickle`, `allow_code` and `progress`.
    """
    fetch = partial(_fetch, client, options.get("progress"))
    return releases.compare_releases(spec, release, earlier, fetch=fetch, **options)


def parse_filters(written: str) -> dict[str, str]:
    """Reads `fleet:site=north,rule=novel`. A value ends only where the next key begins."""
    text, filters = written.partition(":")[2].strip(" ,;&"), dict[str, str]()
    for pair in re.split(r"[,;& ]+(?=[\w-]+\s*=)", text) if text else ():
        given, _, value = (it.strip() for it in pair.partition("="))
        if (key := given.lower().replace("-", "_")) not in FILTERS:
            raise InputError(f"{written!r} has no filter {given!r}. {suggestion(key, FILTERS)}")
        if key in filters or not value:
            raise InputError(f'{written!r} needs one value for {key}, as in "fleet:site=north".')
        filters[key] = value
    return filters


def _fetch(
    client: Client | None,
    progress: Callable[[Step], None] | None,
    name: str,
    role: str,
    written: str,
    folder: Path,
) -> Pin:
    filters = parse_filters(written)
    sha256 = filters.pop("sha256", "").lower()
    if role == "evaluation" and filters.get("split") == TRAIN:
        raise InputError("A model is not judged on the train split. Remove split from evaluation.")
    if role == "calibration" and filters.get("split", TRAIN) != TRAIN:
        raise InputError("Calibration takes only the train split. Remove split from calibration.")

    def watch(done: int, total: int) -> None:
        if progress:
            progress(Step("samples", f"fetching the {role} data", done, total))

    model = Model.of(client or connect(), name)
    query: dict[str, Any] = {"class_name" if k == "class" else k: v for k, v in filters.items()}
    entries = map(model.with_whole_label, model.entries(export=True, **query))
    usable = (it for it in entries if _suits(model, it, role))
    found = cache.fetch(model, heapq.nsmallest(MOST[role], usable, lambda it: it.sha256), watch)
    if not found:
        lack = "in the train split" if role == "calibration" else "labelled and outside train"
        raise InputError(
            f"No sample of {name} that {written!r} names is {lack}, as {role} needs. "
            f"See `edgefleet sample list {name}`."
        )
    (folder / INDEX).write_bytes(msgspec.json.Encoder().encode_lines(found))
    filters["before"] = str(max(it.number for it in found) + 1)
    return Pin("fleet:" + ",".join(map("=".join, filters.items())), sha256)


def _suits(model: Model, entry: Entry, role: str) -> bool:
    if entry.state == "rejected" or (entry.split == TRAIN) != (role == "calibration"):
        return False
    return role == "calibration" or entry.label is not None or model.task_name in _UNLABELLED
