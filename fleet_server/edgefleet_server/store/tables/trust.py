"""The signed metadata, the certificate authorities, and restores from a backup."""

from sqlmodel import Field

from edgefleet_server.store.columns import Table


class SignedMetadata(Table, table=True):
    role: str = Field(primary_key=True)
    version: int = Field(primary_key=True)
    text: str


class Authority(Table, table=True):
    fingerprint: str = Field(primary_key=True)
    certificate: str
    predecessor: str | None = None
    endorsement: str | None = None  # The same name and key, certified by the predecessor.


class Restoration(Table, table=True):
    at: float = Field(primary_key=True)
    root_version: int
