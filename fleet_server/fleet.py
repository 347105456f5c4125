"""One fleet's stores and keys, and the transaction that every operation takes."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from opentelemetry.trace import NoOpTracer, Tracer
from sqlmodel import Session

from fleet_server.settings import FOLDER, Settings
from fleet_server.store.blobs import Blobs
from fleet_server.store.bucket_blobs import BucketBlobs
from fleet_server.store.database import Database, locate
from fleet_server.trust.keys import Keys

Clock = Callable[[], float]


@dataclass
class Work:
    """One transaction, at one moment."""

    db: Session
    keys: Keys
    blobs: Blobs
    now: float
    tracer: Tracer
    listening_since: float
    subject: str = ""  # For the audit log, where the request does not name it.
    to_notify: set[str] = field(default_factory=set)  # Devices with news, told after the commit.


class Fleet:
    def __init__(self, folder: Path, settings: Settings, clock: Clock = time.time) -> None:
        self.folder = folder
        self.clock = clock
        self.keys = Keys(folder / "keys")
        self.blobs = open_blobs(folder, settings)
        self.database = Database(locate(folder, settings.database))
        self.tracer: Tracer = NoOpTracer()
        self.listening_since = clock()  # To devices, without a break.
        self.notify: Callable[[Iterable[str]], None] = lambda devices: None

    @contextmanager
    def read(self) -> Iterator[Work]:
        with self.database.read() as session:
            yield Work(
                session, self.keys, self.blobs, self.clock(), self.tracer, self.listening_since
            )

    @contextmanager
    def write(self) -> Iterator[Work]:
        with self.database.write() as session:
            yield (
                work := Work(
                    session, self.keys, self.blobs, self.clock(), self.tracer, self.listening_since
                )
            )
        if work.to_notify:
            self.notify(work.to_notify)

    def close(self) -> None:
        self.database.close()
        self.blobs.close()


def open_blobs(folder: Path, settings: Settings) -> Blobs:
    if settings.storage == FOLDER:
        return Blobs(folder / "files")
    from fleet_server.store.bucket import Bucket  # An extra.

    return BucketBlobs(folder / "files", Bucket(settings.storage, settings.s3_endpoint))
