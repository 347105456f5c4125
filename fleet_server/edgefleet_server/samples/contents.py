"""Stores what is known of each sample under a key of its own, so that erasing the key erases it.

SQLite overwrites a row that is deleted, but not the copies that the row left as it moved between
pages. A key never moves: its table only grows at the end, and is overwritten in place. It works
only together with a key in the server's folder, so the database alone shows nothing.
"""

import hmac
import secrets
from collections.abc import Sequence
from typing import Any

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from sqlmodel import col, delete, select, update

from edgefleet_ota.samples import OtherAnswer
from edgefleet_server.fleet import Work
from edgefleet_server.store.keys import wrong_database_key
from edgefleet_server.store.tables.samples import SampleKey, SealedSample, StoredSample
from edgefleet_targets.tasks import Prediction

KEY_BYTES, NONCE_BYTES = 16, 12

_OF_ITS_ROW = [col(it.number) == col(StoredSample.number) for it in (SampleKey, SealedSample)]


class Content(msgspec.Struct, kw_only=True):
    sha256: str
    size: int
    suffix: str
    task: str
    input_kind: str
    camera: str | None
    limits: tuple[str, ...]
    width: int | None  # Of a picture that could be read.
    height: int | None
    thumbnail_size: int
    excerpt: str
    predictions: tuple[Prediction, ...]
    other: OtherAnswer | None
    revision: int = 0
    label: tuple[Prediction, ...] | None = None
    labelled_by: str = ""
    label_tool: str = ""
    labelled: float | None = None
    # The latest from the device's application, which is also the label until a person gives one.
    device_label: tuple[Prediction, ...] | None = None
    device_labelled_by: str = ""


Found = tuple[StoredSample, Content]


def add(work: Work, row: StoredSample, content: Content, fingerprint: bytes | None) -> None:
    work.db.add(row)
    work.db.flush()
    work.db.add(SampleKey(number=row.number, key=(key := secrets.token_bytes(KEY_BYTES))))
    work.db.add(
        SealedSample(
            number=row.number,
            sha256=content.sha256,
            fingerprint=fingerprint and seal(work, key, fingerprint),
            content=seal(work, key, msgspec.json.encode(content)),
        )
    )


def save(work: Work, row: StoredSample, content: Content) -> None:
    key = work.db.get_one(SampleKey, row.number).key
    sealed = seal(work, key, msgspec.json.encode(content))
    work.db.exec(update(SealedSample).filter_by(number=row.number).values(content=sealed))


def load(work: Work, *conditions: Any) -> list[Found]:
    """Reads the samples that meet the conditions, the last to arrive first."""
    query = select(StoredSample, SampleKey.key, SealedSample.content)
    query = query.where(*_OF_ITS_ROW, *conditions).order_by(col(StoredSample.number).desc())
    return [
        (row, msgspec.json.decode(_open(work, key, sealed), type=Content))
        for row, key, sealed in work.db.exec(query)
    ]


def fingerprints(work: Work, *conditions: Any, most: int) -> list[tuple[int, str, bytes]]:
    """Reads the number, scene and fingerprint of pictures, the first to arrive first."""
    query = select(StoredSample.number, StoredSample.scene, SampleKey.key, SealedSample.fingerprint)
    query = query.where(*_OF_ITS_ROW, col(SealedSample.fingerprint).is_not(None), *conditions)
    rows = work.db.exec(query.order_by(col(StoredSample.number)).limit(most))
    return [(number, scene, _open(work, key, it)) for number, scene, key, it in rows if it]


def erase(work: Work, numbers: Sequence[int]) -> None:
    keys = update(SampleKey).where(col(SampleKey.number).in_(numbers))
    work.db.exec(keys.values(key=bytes(KEY_BYTES)))
    for table in (SealedSample, StoredSample):
        work.db.exec(delete(table).where(col(table.number).in_(numbers)))


def seal(work: Work, key: bytes, data: bytes) -> bytes:
    nonce = secrets.token_bytes(NONCE_BYTES)
    return nonce + _cipher(work, key).encrypt(nonce, data, None)


def _open(work: Work, key: bytes, sealed: bytes) -> bytes:
    try:
        return _cipher(work, key).decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], None)
    except InvalidTag:
        raise wrong_database_key("a sample") from None


def _cipher(work: Work, key: bytes) -> AESGCM:
    return AESGCM(hmac.digest(work.keys.for_database, key, "sha256"))
