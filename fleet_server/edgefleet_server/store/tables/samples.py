"""Samples from the field. Their inputs and thumbnails are files: see `sample_files`."""

from sqlmodel import Field, Index

from edgefleet_ota.samples import OtherAnswer
from edgefleet_server.store.columns import Table, document, large
from edgefleet_targets.tasks import Prediction


class StoredSample(Table, table=True):
    """What samples are found by. The rows are narrow, because any filter may read them all."""

    __table_args__ = (
        Index("ix_sample_order", "model", "number"),
        Index("ix_sample_origin", "device", "own_id", unique=True),
        Index("ix_sample_kinds", "model", "site", "rule", "version", "state"),
        {"sqlite_autoincrement": True},  # So that a number is never used again.
    )

    number: int = Field(default=None, primary_key=True)
    id: str = Field(unique=True)  # The device's own, unless another device had used it.
    model: str
    device: str = Field(foreign_key="device.id")
    own_id: str
    site: str
    version: str
    rule: str
    taken: float
    received: float = Field(index=True)
    score: float | None
    classes: str = ""  # Those of its answer and its label, each between newlines.
    scene: str
    split: str
    state: str = ""
    label_source: str = ""
    disputed: bool = False  # Its device has since given another label than a person's.
    charge: int = large(default=0, index=True)  # Bytes, against the quota.

    @property
    def file(self) -> str:
        return f"{self.device}-{self.own_id}"

    @property
    def thumbnail(self) -> str:
        return f"{self.file}.jpg"


class SampleContent(Table, table=True):
    number: int = Field(default=None, primary_key=True, foreign_key="storedsample.number")
    fingerprint: bytes | None  # This and the next two are of a picture that could be read.
    width: int | None
    height: int | None
    sha256: str = Field(index=True)
    size: int
    thumbnail_size: int
    suffix: str
    task: str
    input_kind: str
    camera: str | None
    limits: tuple[str, ...] = document(tuple[str, ...])
    excerpt: str
    revision: int = large(default=0)
    predictions: tuple[Prediction, ...] = document(tuple[Prediction, ...])
    other: OtherAnswer | None = document(OtherAnswer)
    label: tuple[Prediction, ...] | None = document(tuple[Prediction, ...], default=None)
    labelled_by: str = ""
    label_tool: str = ""
    labelled: float | None = None
    # The latest from the device's application, which is also the label until a person gives one.
    device_label: tuple[Prediction, ...] | None = document(tuple[Prediction, ...], default=None)
    device_labelled_by: str = ""


class ErasedSample(Table, table=True):
    """All that is kept of a deleted sample, so that it is not taken again."""

    device: str = Field(primary_key=True, foreign_key="device.id")
    own_id: str = Field(primary_key=True)


class LastUpload(Table, table=True):
    """The last sample that a device sent whole, in case it did not hear the reply."""

    device: str = Field(primary_key=True, foreign_key="device.id")
    sha256: str


class SampleReceipt(Table, table=True):
    """A sample that came after a field report. Bundles tell its device so."""

    device: str = Field(primary_key=True, foreign_key="device.id")
    own_id: str = Field(primary_key=True)
    revision: int = large()
    at: float
