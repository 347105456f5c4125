"""Samples from the field. Their inputs and thumbnails are files: see `sample_files`."""

from sqlmodel import Field, Index

from edgefleet_server.store.columns import Table, large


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
    classes: str = ""  # Of its answers and its label, as `labels.class_key` gives them.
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


class SealedSample(Table, table=True):
    """The rest of a sample, under its key. See `samples.contents`."""

    number: int = Field(primary_key=True, foreign_key="storedsample.number")
    sha256: str = Field(index=True)
    fingerprint: bytes | None
    content: bytes


class SampleKey(Table, table=True):
    """No row may be deleted or change its size, as SQLite would then move the others."""

    number: int = Field(primary_key=True)
    key: bytes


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
