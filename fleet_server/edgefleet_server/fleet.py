"""One fleet's stores and keys, and the transaction that every operation takes."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

from opentelemetry.trace import NoOpTracer, Tracer
from sqlmodel import Session, col, select

from edgefleet_server.domain.sketches import Sketches
from edgefleet_server.domain.timeline import Timeline
from edgefleet_server.settings import FOLDER, Settings
from edgefleet_server.store import blobs, sample_files
from edgefleet_server.store.blobs import Blobs
from edgefleet_server.store.bucket_blobs import BucketBlobs
from edgefleet_server.store.bulk import insert_into, slices
from edgefleet_server.store.columns import Table
from edgefleet_server.store.database import Database, locate
from edgefleet_server.store.keys import Keys
from edgefleet_server.store.rows import Rows
from edgefleet_server.store.sample_files import BucketSampleFiles, SampleFiles
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.timekeeper import Clock, Timekeeper
from edgefleet_server.vault import PLAIN, Vault

T = TypeVar("T")
SETTLING_SECONDS = 120  # In which devices come back after the server has been away.


@dataclass
class Work:
    """A unit of work: one transaction, with one reading of the time."""

    db: Session
    keys: Keys
    blobs: Blobs
    time: Timeline
    tracer: Tracer
    listening_since: float  # To devices, with no break and no jump of the clock.
    subject: str = ""  # For the audit log, where the request does not name it.
    begins_sweep: bool = False  # It leaves a sweep of online devices, to go on after the commit.
    to_notify: set[str] = field(default_factory=set)  # Devices with news, told after the commit.
    remembered: dict[Any, Any] = field(default_factory=dict)
    # Rows that are stored together just before the commit, unless they are there already.
    to_insert: dict[type[Table], list[dict[str, Any]]] = field(default_factory=dict)

    @cached_property
    def now(self) -> float:
        """The time for dates, and for what can be undone. For anything else, see `Timeline`."""
        return self.time.now

    @property
    def is_settling(self) -> bool:
        """Whether devices may still be reconnecting, after the server itself was away."""
        return self.now - self.listening_since < SETTLING_SECONDS

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.db)

    def look_up(self, table: type[T], key: Hashable) -> T | None:
        """Reads a row once in this transaction, which must neither add nor delete it."""
        if (table, key) not in self.remembered:
            self.remembered[table, key] = self.db.get(table, key)
        return cast("T | None", self.remembered[table, key])


def once(read: Callable[[Work], T]) -> Callable[[Work], T]:
    """Caches a function's result for each transaction.

    Whatever changes the result must clear `Work.remembered`.
    """

    @wraps(read)
    def remembering(work: Work) -> T:
        if read not in work.remembered:
            work.remembered[read] = read(work)
        return cast("T", work.remembered[read])

    return remembering


class Fleet:
    """One fleet's database, files, keys and clock."""

    def __init__(
        self, folder: Path, settings: Settings, clock: Clock = time.time, vault: Vault = PLAIN
    ) -> None:
        self.folder, self.settings, self.vault = folder, settings, vault
        self.timekeeper = Timekeeper(clock)
        self.keys = Keys(folder / "keys", vault)
        self.blobs = open_blobs(folder, settings, vault)
        self.sample_files = open_sample_files(folder, settings, vault)
        self.sketches: dict[str, Sketches] = defaultdict(Sketches)  # Of samples, by model.
        self.database = Database(locate(folder, settings.database))
        self.tracer: Tracer = NoOpTracer()
        self.sweep_begun = threading.Event()
        self._listening_from = 0.0  # In running time.
        self.notify: Callable[[Iterable[str]], None] = lambda devices: None

    def open(self) -> None:
        """Migrates the database, and continues from the time that it has saved."""
        self.database.migrate()
        self.sample_files.create()
        with self.database.read() as session:
            self.timekeeper.load(session)
        self.restart_listening()

    def clock(self) -> float:
        return self.timekeeper.read().now

    def listening_since(self, line: Timeline) -> float:
        return max(line.now - (line.ran - self._listening_from), line.steady_since)

    def restart_listening(self) -> None:
        """Notes that devices could not be heard until now, so their silence means nothing."""
        self._listening_from = self.timekeeper.read().ran

    @contextmanager
    def read(self) -> Iterator[Work]:
        with self.database.read() as session:
            yield self._work(session)

    @contextmanager
    def write(self, devices: Collection[str] | None = None) -> Iterator[Work]:
        """Opens a transaction that writes.

        With `devices`, it keeps to their rows, and other replicas can write meanwhile.
        """
        with self.database.write(beside_others=devices is not None) as session:
            for some in () if self.database.is_file else slices(sorted(devices or ())):
                query = select(Device.id).where(col(Device.id).in_(some)).order_by(Device.id)
                session.exec(query.with_for_update(key_share=True))
            yield (work := self._work(session))
            for table, rows in work.to_insert.items():
                session.flush()  # They may refer to rows that are new too.
                session.connection().execute(
                    insert_into(session, table).on_conflict_do_nothing(), rows
                )
        if work.begins_sweep:
            self.sweep_begun.set()
        if work.to_notify:
            self.notify(work.to_notify)

    def check_database(self) -> None:
        """Raises StoreError if the database does not answer."""
        with self.database.read() as session:
            session.exec(select(1))

    def close(self) -> None:
        self.database.close()
        self.blobs.close()
        self.sample_files.close()

    def _work(self, session: Session) -> Work:
        line = self.timekeeper.read()
        return Work(session, self.keys, self.blobs, line, self.tracer, self.listening_since(line))


def open_blobs(folder: Path, settings: Settings, vault: Vault) -> Blobs:
    if settings.storage == FOLDER:
        return Blobs(folder / blobs.FOLDER, vault)
    from edgefleet_server.store.bucket import Bucket  # An extra.

    return BucketBlobs(folder / blobs.FOLDER, vault, Bucket(settings.storage, settings.s3_endpoint))


def open_sample_files(folder: Path, settings: Settings, vault: Vault) -> SampleFiles:
    if settings.storage == FOLDER:
        return SampleFiles(folder / sample_files.FOLDER, vault)
    from edgefleet_server.store.bucket import Bucket  # An extra.

    bucket = Bucket(f"{settings.storage.rstrip('/')}/{sample_files.FOLDER}", settings.s3_endpoint)
    return BucketSampleFiles(folder / sample_files.FOLDER, vault, bucket)
