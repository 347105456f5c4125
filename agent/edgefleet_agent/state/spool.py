"""Telemetry that waits on disk for the server's receipt.

It is bounded. When it is full the oldest metrics go first, then the oldest events and counts, and
an event says how many went. Trouble with the disk never reaches the caller: records then wait in
memory.
"""

import logging
import secrets
import sqlite3
import threading
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from edgefleet_ota.counts import CameraReport
from edgefleet_ota.telemetry import Batch, Body, Event, Record

log = logging.getLogger(__name__)

MAX_RECORDS = 30_000  # About 20 MB: a week of one busy model at the default heartbeat.
MAX_IN_MEMORY = 1000
_SCHEMA = """
    PRAGMA synchronous = EXTRA;
    CREATE TABLE IF NOT EXISTS records (id, is_event, run, uptime, clock, body, checksum);
    CREATE TABLE IF NOT EXISTS losses (metrics, events);
"""
# What SQLite calls an operational error is otherwise the disk, a lock, or a lack of open files.
_SIGNS_OF_DAMAGE = ("column", "Could not decode", "unsupported file format", "already an index")

T = TypeVar("T")


class _Row(NamedTuple):
    id: str
    is_event: bool  # Or a report of counts of them.
    run: str  # Uptimes compare only within one run of the agent.
    uptime: float
    clock: float
    body: bytes
    checksum: int


class Spool:
    def __init__(self, folder: Path, capacity: int = MAX_RECORDS) -> None:
        self._path = folder / "telemetry.db"
        self._capacity = capacity
        self._run = secrets.token_hex(4)
        self._waiting: deque[_Row] = deque()
        self._dropped: Counter[bool] = Counter()  # From memory, by whether they were events.
        self._from_memory: deque[list[str]] = deque(maxlen=16)  # The ids of such batches.
        self._lock = threading.RLock()
        self._sent_through = ""  # Received, though the disk may have refused to forget it.
        self._kept_through: str | msgspec.UnsetType = msgspec.UNSET  # If it has refused.
        self.has_records = True

    def add(self, body: Body) -> None:
        with self._lock:
            self._keep(self._row(body))
            self.has_records = True
            self._flush()

    def oldest(self, max_bytes: int) -> Batch:
        with self._lock:
            self._flush()
            self._transact(self._report_losses)
            stored = self._transact(partial(self._stored, max_bytes))
            self.has_records = stored is None or bool(stored or self._waiting)
            records = stored or []
            if not records and (records := list(self._fitting(iter(self._waiting), max_bytes))):
                self._from_memory.append([it.id for it in records])
            return Batch(tuple(records), kept_through=self._kept_through)

    def forget_through(self, record_id: str) -> None:
        with self._lock:
            batch = next((it for it in reversed(self._from_memory) if record_id in it), None)
            if batch is None:
                if self._transact(partial(self._delete_through, record_id)):
                    self._kept_through = msgspec.UNSET
                elif self._sent_through == record_id:
                    self._kept_through = record_id
                return
            # They may have reached the disk since, behind older ones that were never received.
            received = set(batch[: batch.index(record_id) + 1])
            self._waiting = deque(it for it in self._waiting if it.id not in received)
            query = "DELETE FROM records WHERE id = ?"
            self._transact(lambda it: it.executemany(query, [(name,) for name in received]))

    def _keep(self, row: _Row) -> None:
        self._waiting.append(row)
        if len(self._waiting) > MAX_IN_MEMORY:
            self._waiting.remove(lost := min(self._waiting, key=lambda it: it.is_event))
            self._dropped[lost.is_event] += 1

    def _flush(self) -> None:
        def insert(database: sqlite3.Connection) -> bool:
            database.executemany("INSERT INTO records VALUES (?,?,?,?,?,?,?)", self._waiting)
            self._make_room(database)
            return True

        if len(self._waiting) > 0 and self._transact(insert):
            self._waiting.clear()
            self._dropped.clear()

    def _stored(self, max_bytes: int, database: sqlite3.Connection) -> list[Record]:
        after = self._position(database, self._sent_through)
        rows = database.execute("SELECT * FROM records WHERE rowid > ?", (after,))
        return list(self._fitting((_Row(*row) for row in rows), max_bytes))

    def _delete_through(self, record_id: str, database: sqlite3.Connection) -> bool:
        if position := self._position(database, record_id):
            self._sent_through = record_id
            database.execute("DELETE FROM records WHERE rowid <= ?", (position,))
        return bool(position)

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T | None:
        """Run one transaction. None if it failed. The file is deleted only if surely damaged."""
        try:
            with closing(sqlite3.connect(self._path)) as database, database:
                database.executescript(_SCHEMA)
                return work(database)
        except (sqlite3.OperationalError, MemoryError) as error:
            if any(sign in str(error) for sign in _SIGNS_OF_DAMAGE):
                self._discard_damaged(error)
        except (sqlite3.DatabaseError, TypeError, UnicodeDecodeError) as error:
            self._discard_damaged(error)
        return None

    def _discard_damaged(self, error: Exception) -> None:
        with suppress(OSError):
            self._path.unlink()
            log.warning("The telemetry spool was damaged (%s), and starts again.", error)
            self._keep(self._row(Event("telemetry_lost", "The spool was damaged.")))

    def _make_room(self, database: sqlite3.Connection) -> None:
        excess = database.execute("SELECT count(*) FROM records").fetchone()[0] - self._capacity
        query = "SELECT rowid, is_event FROM records ORDER BY is_event, rowid LIMIT ?"
        oldest = database.execute(query, (excess,)).fetchall() if excess > 0 else []
        if lost := self._dropped + Counter(bool(is_event) for _, is_event in oldest):
            database.executemany("DELETE FROM records WHERE rowid = ?", [row[:1] for row in oldest])
            metrics, events = self._take_losses(database)
            losses = (metrics + lost[False], events + lost[True])
            database.execute("INSERT INTO losses VALUES (?, ?)", losses)

    def _report_losses(self, database: sqlite3.Connection) -> None:
        metrics, events = self._take_losses(database)
        if metrics or events:
            message = f"The spool was full: {metrics} metrics and {events} events were dropped."
            message += " Those include reports of counts." * bool(events)
            row = self._row(Event("telemetry_dropped", message))
            database.execute("INSERT INTO records VALUES (?,?,?,?,?,?,?)", row)

    @staticmethod
    def _take_losses(database: sqlite3.Connection) -> tuple[int, int]:
        losses: tuple[int, int] | None = database.execute("SELECT * FROM losses").fetchone()
        if losses:
            database.execute("DELETE FROM losses")
        return losses or (0, 0)

    @staticmethod
    def _position(database: sqlite3.Connection, record_id: str) -> int:
        found = database.execute("SELECT rowid FROM records WHERE id = ?", (record_id,)).fetchone()
        return int(found[0]) if found else 0

    def _row(self, body: Body) -> _Row:
        name, data = secrets.token_hex(8), msgspec.json.encode(body)
        now = time.monotonic(), time.time()
        is_event = isinstance(body, Event | CameraReport)
        return _Row(name, is_event, self._run, *now, data, _checksum(name, data))

    def _fitting(self, rows: Iterator[_Row], room: int) -> Iterator[Record]:
        for row in rows:
            if row.checksum != _checksum(row.id, row.body):
                continue
            room -= len(row.body) + 80
            if room < 0:
                return
            this_run = row.run == self._run
            age = time.monotonic() - row.uptime if this_run else time.time() - row.clock
            yield Record(
                row.id, round(min(max(0, age), 1e10), 1), msgspec.Raw(row.body), not this_run
            )


def _checksum(record_id: str, body: bytes) -> int:
    return zlib.crc32(ascii(record_id).encode() + body)
