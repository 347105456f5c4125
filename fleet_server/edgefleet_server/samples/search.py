"""Finds samples, and says what is known of each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec
from pydantic import BaseModel, Field
from sqlmodel import col, func, select

from edgefleet_server.devices import inventory
from edgefleet_server.errors import UnknownError
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.samples import contents, labels
from edgefleet_server.samples.contents import Content, Found
from edgefleet_server.store.tables.samples import StoredSample

State = Literal["unlabelled", "labelled", "rejected", "from-device", "disputed"]
Split = Literal["train", "validation", "test"]
Answer = list[dict[str, Any]]


@dataclass(frozen=True)
class SampleFilter:
    device: str | None = None
    site: str | None = None
    class_name: str | None = None  # In its answer or its label.
    rule: str | None = None
    version: str | None = None
    state: State | None = None
    split: Split | None = None
    min_score: float | None = None
    max_score: float | None = None
    since: float | None = None
    until: float | None = None
    before: int | None = None  # A sample's number.
    ids: str | None = None  # With commas between them.

    def older_than(self, number: int | None) -> "SampleFilter":
        return replace(self, before=number)


class OtherView(BaseModel):
    version: str
    predictions: Answer


class SampleView(BaseModel):
    id: str
    number: int = Field(description="It rises as samples arrive. Give it as `before` to go on.")
    model: str
    device: str
    site: str
    camera: str | None
    time: float = Field(description="When the device took it.")
    version: str
    rule: str
    task: str
    input_kind: str
    suffix: str
    sha256: str
    size: int
    width: int | None = Field(description="Of an upright picture, in which boxes are measured.")
    height: int | None
    limits: list[str] = Field(description="What the device hid: regions, blur.")
    excerpt: str = Field(description="The start of a text, or why a picture cannot be read.")
    scene: str
    split: str
    score: float | None
    predictions: Answer
    other: OtherView | None = Field(description="What a release that disagreed said.")
    state: str = Field(description="unlabelled, labelled or rejected")
    label: Answer | None = Field(description="Empty where nothing is there.")
    label_source: str = Field(description="user, import, device or server")
    labelled_by: str
    label_tool: str
    labelled: float | None
    device_label: Answer | None
    disputed: bool = Field(description="The device has since given another label than a person's.")


def conditions(
    work: Work, model: str | None, wanted: SampleFilter, ids: Sequence[str] | None = None
) -> list[Any]:
    it, found = StoredSample, list[Any]([] if ids is None else [col(StoredSample.id).in_(ids)])
    device = wanted.device and inventory.find_even_if_revoked(work, wanted.device).id
    exact = {"model": model, "device": device} | {
        k: getattr(wanted, k) for k in ("site", "rule", "version", "split")
    }
    found += [getattr(it, key) == value for key, value in exact.items() if value is not None]
    if wanted.ids is not None:
        found.append(col(it.id).in_(wanted.ids.replace(",", " ").split()))
    if wanted.class_name is not None:
        found.append(col(it.classes).contains(labels.class_key(wanted.class_name)))
    if wanted.state:
        special = {"from-device": it.label_source == labels.DEVICE, "disputed": col(it.disputed)}
        found.append(special.get(wanted.state, it.state == wanted.state))
    for column, least, most in (
        (col(it.score), wanted.min_score, wanted.max_score),
        (col(it.taken), wanted.since, wanted.until),
    ):
        found += [] if least is None else [column >= least]
        found += [] if most is None else [column <= most]
    return found + ([] if wanted.before is None else [it.number < wanted.before])


def count(work: Work, model: str, wanted: SampleFilter) -> int:
    query = select(func.count()).select_from(StoredSample)
    return work.db.exec(query.where(*conditions(work, model, wanted))).one()


def page(work: Work, model: str, wanted: SampleFilter, offset: int, limit: int) -> list[SampleView]:
    """Lists samples, the last to arrive first."""
    newest = col(StoredSample.number).desc()
    query = select(StoredSample.number).where(*conditions(work, model, wanted)).order_by(newest)
    numbers = work.db.exec(query.offset(offset).limit(limit)).all()
    return views(work, contents.load(work, col(StoredSample.number).in_(numbers)))


def sites(work: Work, model: str, most: int) -> Sequence[str]:
    query = select(StoredSample.site).filter_by(model=model).distinct()
    return work.db.exec(query.order_by(StoredSample.site).limit(most)).all()


def latest_model(work: Work) -> str | None:
    newest = col(StoredSample.number).desc()
    return work.db.exec(select(StoredSample.model).order_by(newest).limit(1)).first()


def find(work: Work, model: str, sample_id: str) -> Found:
    found = next(iter(contents.load(work, StoredSample.id == sample_id)), None)
    if found is None or found[0].model != model:
        raise UnknownError(
            f"{model} has no sample {sample_id!r}. See `edgefleet sample list {model}`."
        )
    return found


def read_file(fleet: Fleet, name: str) -> bytes:
    try:
        return fleet.sample_files.read(name)
    except FileNotFoundError:
        raise UnknownError("That sample has no such file, or has just been deleted.") from None


def views(work: Work, found: Sequence[Found]) -> list[SampleView]:
    names = inventory.names_of(work, list({row.device for row, _ in found}))
    return [_view(row, content, names[row.device]) for row, content in found]


def _view(row: StoredSample, content: Content, device: str) -> SampleView:
    fields = {
        name: getattr(row if name in StoredSample.model_fields else content, name)
        for name in SampleView.model_fields
        if name != "time"
    }
    return SampleView(**msgspec.to_builtins(fields) | {"device": device, "time": row.taken})
