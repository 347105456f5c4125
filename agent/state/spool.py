"""Telemetry that waits on disk for the server's receipt.

It is bounded. When it is full the oldest metrics go first, then the oldest events, and an event
says how many went. Trouble with the disk never reaches the caller: records then wait in memory.
"""

import logging
import secrets
import sqlite3
import threading
import time
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from ota.telemetry import Batch, Body, Event, Record

log = logging.getLogger(__name__)

MAX_RECORDS = 30_000  # About 20 MB: a week of one busy model at the default heartbeat.
MAX_IN_MEMORY = 1000
_SCHEMA = """
    PRAGMA synchronous = EXTRA;
    CREATE TABLE IF NOT EXISTS records (id, is_event, run, uptime, clock, body, checksum);
    CREATE TABLE IF NOT EXISTS losses (metrics, events);
"""


class _Row(NamedTuple):
    id: str
    is_event: bool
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
        self._waiting: deque[_Row] = deque(maxlen=MAX_IN_MEMORY)
        self._lock = threading.RLock()
        self._sent_through = ""  # Received, though the disk may have refused to forget it.
        self.has_records = True

    def add(self, body: Body) -> None:
        with self._lock:
            self._waiting.append(self._row(body))
            self.has_records = True
            with self._database() as database:
                database.executemany("INSERT INTO records VALUES (?,?,?,?,?,?,?)", self._waiting)
                self._make_room(database)
                database.commit()
                self._waiting.clear()

    def oldest(self, max_bytes: int) -> Batch:
        with self._lock:
            with self._database() as database:
                self._report_losses(database)
            records: list[Record] = []
            with self._database() as database:
                after = self._position(database, self._sent_through)
                rows = database.execute("SELECT * FROM records WHERE rowid > ?", (after,))
                records = list(self._fitting((_Row(*row) for row in rows), max_bytes))
            records = records or list(self._fitting(iter(self._waiting), max_bytes))
            self.has_records = bool(records)
            return Batch(tuple(records))

    def forget_through(self, record_id: str) -> None:
        with self._lock:
            while any(row.id == record_id for row in self._waiting):
                self._waiting.popleft()
            with self._database() as database:
                if position := self._position(database, record_id):
                    self._sent_through = record_id
                    database.execute("DELETE FROM records WHERE rowid <= ?", (position,))

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        """One transaction. If the disk fails it, the rest of the block is skipped."""
        try:
            database = sqlite3.connect(self._path)
        except sqlite3.Error:
            database = sqlite3.connect("file::memory:?mode=ro", uri=True)
        try:
            with closing(database), database:
                with suppress(
                    sqlite3.Error
                ):  # The block's first statement then fails the same way.
                    database.executescript(_SCHEMA)
                yield database
        except (sqlite3.Error, TypeError, UnicodeDecodeError) as error:
            if not any(
                word in str(error) for word in ("full", "readonly", "I/O", "unable", "lock")
            ):
                self._start_again(error)

    def _start_again(self, error: Exception) -> None:
        with suppress(OSError):
            self._path.unlink()
            log.warning("The telemetry spool was damaged (%s), and starts again.", error)
            self._waiting.append(self._row(Event("telemetry_lost", "The spool was damaged.")))

    def _make_room(self, database: sqlite3.Connection) -> None:
        excess = database.execute("SELECT count(*) FROM records").fetchone()[0] - self._capacity
        if excess > 0:
            query = "SELECT rowid, is_event FROM records ORDER BY is_event, rowid LIMIT ?"
            doomed = database.execute(query, (excess,)).fetchall()
            database.executemany("DELETE FROM records WHERE rowid = ?", [row[:1] for row in doomed])
            events = sum(is_event for _, is_event in doomed)
            metrics, earlier = self._take_losses(database)
            losses = (metrics + excess - events, earlier + events)
            database.execute("INSERT INTO losses VALUES (?, ?)", losses)

    def _report_losses(self, database: sqlite3.Connection) -> None:
        metrics, events = self._take_losses(database)
        if metrics or events:
            message = f"The spool was full: {metrics} metrics and {events} events were dropped."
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
        return _Row(name, isinstance(body, Event), self._run, *now, data, _checksum(name, data))

    def _fitting(self, rows: Iterator[_Row], room: int) -> Iterator[Record]:
        for row in rows:
            if row.checksum != _checksum(row.id, row.body):
                continue
            room -= len(row.body) + 80
            if room < 0:
                return
            this_run = row.run == self._run
            age = time.monotonic() - row.uptime if this_run else time.time() - row.clock
            yield Record(row.id, round(min(max(0, age), 1e10), 1), msgspec.Raw(row.body))


def _checksum(record_id: str, body: bytes) -> int:
    return zlib.crc32(ascii(record_id).encode() + body)
